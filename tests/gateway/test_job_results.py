"""`--results`: jobs' outputs in a bucket, against moto."""

import threading
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from quadtone.api.config import ConfigError, load_config
from quadtone.api.object_store import Bucket, StoreError
from quadtone.gateway.jobs import results
from quadtone.gateway.jobs.results import check_results
from support import fake_stage
from support.buckets import SECRET, serve_bucket
from support.http import serving_http
from support.killable import killed_afterwards
from support.receiver import receiving
from support.serving import failure, on_loop, serving, until

LARGE = {"width": 368, "height": 368, "steps": 1}  # an output of 0.39 MiB


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(results, "LONGEST_RETRY_SECONDS", 0.05)
    with serve_bucket(monkeypatch) as store:
        yield store


def is_uploading(job):
    return job.status().progress.stage == "upload"


def assert_written_once(store, jobs, prefix=""):
    expected = {}
    for job in jobs:
        for index, output in enumerate(job.result().outputs):
            expected[f"{prefix}{job.id}/{index}.png"] = output.data
    assert {key: store.read(key) for key in store.keys()} == expected  # noqa: SIM118
    assert dict(store.puts) == dict.fromkeys(expected, 1)


def test_a_completed_job_is_in_the_bucket_and_gives_signed_links(store, tmp_path):
    settings = {"results": f"{store.url}/team/out/", "link_lifetime": 120}
    with (
        receiving(tmp_path) as receiver,
        serving(callbacks=receiver.config, **settings) as (_, client, _),
    ):
        client.generate("not a job")
        job = client.submit("a", count=2, callback_url=f"{receiver.url}/hooks")
        assert_written_once(store, [job], "team/out/")
        status = job.status()
        assert status.results == f"{store.url}/team/out/{job.id}"
        assert store.content_type(f"team/out/{job.id}/0.png") == "image/png"
        [call] = until(lambda: receiver.calls)
        links = [output.url for output in status.outputs]
        links += [output["url"] for output in call.verified()["data"]["outputs"]]
        fetched = [httpx2.get(link, trust_env=False).content for link in links]
        assert fetched == [output.data for output in job.result().outputs] * 2
        query = parse_qs(urlsplit(links[0]).query)
        assert (query["X-Amz-Expires"], "X-Amz-Signature" in query) == (["120"], True)

        job.delete()
        assert len(store.keys()) == 2


@pytest.mark.parametrize("passes", [True, False])
def test_a_callback_waits_for_its_links_only_if_they_may_come(store, tmp_path, monkeypatch, passes):
    def fail(*_):
        raise StoreError("cannot sign", outage=passes)

    signed_url = Bucket.signed_url
    monkeypatch.setattr(Bucket, "signed_url", fail)
    monkeypatch.setattr("quadtone.gateway.jobs.callbacks.FIRST_RETRY_SECONDS", 0.01)
    with (
        receiving(tmp_path) as receiver,
        serving(callbacks=receiver.config, results=store.url) as (_, client, _),
    ):
        job = client.submit("a", callback_url=f"{receiver.url}/hooks")
        until(lambda: job.status().callback.tries)
        monkeypatch.setattr(Bucket, "signed_url", signed_url)
        [call] = until(lambda: receiver.calls)
    assert ("url" in call.verified()["data"]["outputs"][0]) == passes


def test_a_video_has_its_link(store):
    with serving_http(info=fake_stage.VIDEO_INFO, results=store.url) as service:
        id = service.openai.videos.create(prompt="a").id
        data = service.grpc.job(id).result().data
        response = httpx2.get(service.openai.videos.retrieve(id).url, trust_env=False)
        assert (response.content, response.headers["content-type"]) == (data, "video/mp4")


@pytest.mark.parametrize("fault", ["outage", "denied"])
def test_jobs_wait_out_a_fault_of_the_store(store, fault):
    with serving(results=store.url) as (_, client, _):
        setattr(store, fault, True)
        jobs = [client.submit("a", count=2) for _ in range(results.UPLOADS_AT_ONCE + 2)]
        until(lambda: all(map(is_uploading, jobs)) and client.info().notices)
        assert {job.status().state for job in jobs} == {"running"}
        assert jobs[0].output(1).data
        assert client.generate("not held up").data
        notices = " ".join(client.info().notices)
        assert ("cannot be written" in notices, SECRET in notices) == (True, False)
        assert jobs.pop().cancel().state == "cancelled"

        setattr(store, fault, False)
        assert_written_once(store, jobs)
        assert not client.info().notices


def test_an_outage_fails_no_job_for_want_of_room(store):
    with serving(results=store.url, job_storage_mib=1, start=False) as (service, client, _):
        store.outage = True
        small = client.submit("a", **LARGE)
        large = client.submit("b", count=3, **LARGE)
        for stage in ("encode", "denoise", "decode"):
            service.add(stage)
        until(lambda: service.publish() == 3)
        until(lambda: is_uploading(small) and large.status().progress.stage == "storage")
        store.outage = False
        small.result()
        small.delete()
        assert len(large.result().outputs) == 3


def test_a_job_that_fails_during_an_outage_stops_waiting_for_the_store(store):
    with serving(results=store.url, job_storage_mib=1, start=False) as (service, client, _):
        store.outage = True
        job = client.submit("a", count=5, **LARGE)
        task = service.server.jobs._runner.live[job.id].task
        for stage in ("encode", "denoise", "decode"):
            service.add(stage)
        until(lambda: service.publish() == 3)
        until(lambda: job.status().state == "failed")
        until(task.done)
        assert job.status().outputs
        assert not client.info().notices


def test_a_kill_between_a_write_and_its_record_writes_nothing_twice(store, tmp_path):
    was_written = threading.Event()
    was_killed = threading.Event()

    def hold_the_answer(method, key):
        if method == "PUT" and key.endswith("/1.png"):
            was_written.set()
            was_killed.wait(120)

    store.after_request = hold_the_answer
    settings = {"results": store.url, "state_dir": tmp_path}
    with killed_afterwards(**settings) as client:
        job = client.submit("a", count=3)
        assert was_written.wait(120)
        until(lambda: is_uploading(job))
    was_killed.set()
    with serving(start=False, **settings) as (_, client, _):  # it needs no worker any more
        assert_written_once(store, [client.job(job.id)])


@pytest.mark.parametrize("new_prefix", ["new/", None])
def test_a_waiting_job_follows_the_next_servers_setting(store, tmp_path, new_prefix):
    def fail_from_the_second(method, key):
        store.outage = key.startswith("old/") and not key.endswith("/0.png")

    store.before_request = fail_from_the_second
    with serving(results=f"{store.url}/old", state_dir=tmp_path) as (service, client, _):
        job = client.submit("a", count=2)
        until(lambda: is_uploading(job) and client.info().notices)
        assert on_loop(service.server.drain(120)) == [job.id]
    store.before_request = lambda method, key: None
    store.outage = False
    url = new_prefix and f"{store.url}/{new_prefix}"
    with serving(results=url, state_dir=tmp_path) as (_, client, _):
        assert len(client.job(job.id).result().outputs) == 2
        links = [output.url for output in client.job(job.id).status().outputs]
    if new_prefix:
        assert {f"new/{job.id}/0.png", f"new/{job.id}/1.png"} <= store.keys()
        assert all("/new/" in link for link in links)
    else:
        assert links == ["", ""]


def test_a_damaged_output_is_not_uploaded(store, tmp_path):
    store.outage = True
    with serving(results=store.url, state_dir=tmp_path) as (_, client, _):
        job = client.submit("a")
        until(lambda: is_uploading(job))
        (tmp_path / "jobs" / job.id / "0.png").write_bytes(b"cut")
        until(lambda: job.status().state == "failed")
        assert "is damaged" in failure(job.result)[1]
    assert store.keys() == set()


def test_a_bad_bucket_stops_the_start_but_an_outage_does_not(store, caplog):
    for url, cause in (("s3://no-such-bucket", "does not exist"), ("/data", "must start with")):
        with pytest.raises(ConfigError, match=f"--results: .*{cause}"):
            check_results(load_config(results=url))
    store.outage = True
    check_results(load_config(results=store.url))
    assert "Jobs will wait" in caplog.text
