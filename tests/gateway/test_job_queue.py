"""Jobs through the real gateway and client, around stages that have no model."""

import errno
import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from grpc import StatusCode
from typer.testing import CliRunner

from quadtone.api.config import ConfigError
from quadtone.api.pictures import blank_picture
from quadtone.cli.main import app
from quadtone.client import AsyncClient
from quadtone.gateway.credentials import Credentials
from quadtone.gateway.jobs.store import JobStore
from quadtone.gateway.keys import Caller
from support.fake_stage import INFO, FakeStage
from support.serving import Gated, failure, fake_model, on_loop, serving, until


@pytest.fixture(scope="module")
def shared():
    with serving() as (service, client, _):
        yield service, client


def stored(folder):
    return {
        path.name: sorted(file.name for file in path.iterdir())
        for path in (folder / "jobs").iterdir()
    }


def test_a_job_outlives_its_client_and_gives_generates_bytes(shared):
    service, client = shared
    options = {"count": 3, "first_frame": blank_picture(11), "use_lora": "ink:0.5"}
    with service.client() as other:
        id = other.submit("a heron", **options).id
    status, result = client.job(id).status(), client.job(id).result(timeout=60)
    assert not status.request.HasField("first_frame")
    expected = client.generate("a heron", seed=status.request.seed, **options)
    assert [one.data for one in result.outputs] == [one.data for one in expected.outputs]
    assert {one.request_id for one in result.outputs} == {id}
    assert client.job(id).cancel().state == "completed"


def test_the_async_client_has_the_same(shared):
    async def run():
        async with AsyncClient(shared[0].address) as client:
            job = await client.submit("a", seed=4)
            result = await client.job(job.id).result()
            return (
                result.data,
                (await job.status()).state,
                (await job.cancel()).id == (await client.jobs())[0].id,
            )

    assert on_loop(run()) == (shared[1].generate("a", seed=4).data, "completed", True)


def test_an_idempotency_key_gives_one_job_and_refuses_another_request(shared):
    client = shared[1]
    with ThreadPoolExecutor(8) as pool:
        ids = set(
            pool.map(lambda _: client.submit("a", idempotency_key="order'; --17").id, range(8))
        )
    assert len(ids) == 1
    assert (
        failure(client.submit, "b", idempotency_key="order'; --17")[0] == StatusCode.ALREADY_EXISTS
    )
    assert failure(client.submit, "b", idempotency_key="k" * 256)[0] == StatusCode.INVALID_ARGUMENT
    assert client.submit("a").id != client.submit("a").id


def test_a_bad_request_makes_no_job_and_a_failed_job_says_why(shared):
    client = shared[1]
    latest = client.submit("nan denoise")
    assert failure(client.submit, "a", width=33)[0] == StatusCode.INVALID_ARGUMENT
    assert client.jobs()[0].id == latest.id
    assert failure(latest.result) == (
        StatusCode.INTERNAL,
        "denoise: the latents hold NaN or infinity after step 2 of 4",
    )
    assert failure(client.job("../jobs").status)[0] == StatusCode.NOT_FOUND


def test_pages_list_each_job_once(shared):
    client = shared[1]
    ids = [client.submit("a").id for _ in range(5)][::-1]
    assert [job.id for job in client.jobs(2) + client.jobs(3, after=ids[1])] == ids
    assert failure(client.jobs, 0)[0] == StatusCode.INVALID_ARGUMENT


def test_a_job_belongs_to_the_key_that_made_it(shared, monkeypatch):
    monkeypatch.setattr(Credentials, "identify", lambda _, header: Caller(header))
    with shared[0].client(token="ann") as ann, shared[0].client(token="bob") as bob:
        job = ann.submit("a", idempotency_key="same")
        for call in (bob.job(job.id).status, bob.job(job.id).result, bob.job(job.id).cancel):
            assert failure(call)[0] == StatusCode.NOT_FOUND
        own = bob.submit("a", idempotency_key="same")
        assert ([one.id for one in ann.jobs()], [one.id for one in bob.jobs()]) == (
            [job.id],
            [own.id],
        )


def test_watching_cancelling_and_the_limit_on_jobs():
    with serving(engine=Gated, max_jobs=6) as (service, client, pool):
        [denoise], events, previews = service.engines("denoise"), [], []
        jobs = [client.submit("wait denoise", previews=2) for _ in range(6)]
        assert failure(client.submit, "a")[0] == StatusCode.RESOURCE_EXHAUSTED
        assert denoise.waiting.wait(60)
        assert (jobs[0].status().state, jobs[5].status().state, client.info().jobs) == (
            "running",
            "queued",
            6,
        )
        assert jobs[5].status().progress.queue_position == 5
        assert failure(jobs[0].result, 0.1)[0] == StatusCode.DEADLINE_EXCEEDED
        waiting = pool.submit(failure, jobs[4].result)
        assert [jobs[index].cancel().state for index in (0, 4)] == ["cancelled"] * 2
        assert waiting.result() == (StatusCode.CANCELLED, "the job was cancelled")
        watched = pool.submit(jobs[5].result, on_progress=events.append, on_preview=previews.append)
        until(lambda: service.server.jobs._runner.live[jobs[5].id]._watchers)
        denoise.gate.set()
        assert watched.result().data
        assert ("denoise 4/4" in map(str, events), [one.step for one in previews]) == (True, [1, 2])
        until(lambda: service.held() == 0 and not client.info().jobs)
        assert (
            len(service.engines("decode")[0].prompts) == 1 + 4 * 3
        )  # the warm-up, and two previews and a result each


def test_the_next_server_finishes_what_is_left_and_repeats_no_output(shared, tmp_path):
    class Halts(Gated):
        def begin(self, request, inputs, *hooks):
            assert (self.name, request.seed) != ("denoise", 11) or self.gate.wait(120)
            return super().begin(request, inputs, *hooks)

    with serving(engine=Halts, state_dir=tmp_path) as (_, client, _):
        ids = [client.submit("a", seed=10, count=3).id]
        until(lambda: client.job(ids[0]).status().outputs)
        with pytest.raises(ConfigError, match="another server is using"):
            JobStore(tmp_path)
    with serving(state_dir=tmp_path, start=False) as (_, client, _):
        ids.append(client.submit("b", first_frame=blank_picture(11), idempotency_key="k").id)
        seed = client.job(ids[1]).status().request.seed
    (tmp_path / "jobs/job_left_by_a_kill").mkdir()
    with serving(state_dir=tmp_path) as (service, client, _):
        assert client.submit("b", first_frame=blank_picture(11), idempotency_key="k").id == ids[1]
        expected = (
            shared[1].generate("a", seed=10, count=3),
            shared[1].generate("b", seed=seed, first_frame=blank_picture(11)),
        )
        for id, result in zip(ids, expected, strict=True):
            assert [one.data for one in client.job(id).result().outputs] == [
                one.data for one in result.outputs
            ]
        assert sorted(service.engines("decode")[0].prompts) == ["a", "a", "b", "warm-up"]
    assert stored(tmp_path) == {ids[0]: ["0.png", "1.png", "2.png"], ids[1]: ["0.png"]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "other"}, "is no longer served"),
        ({"size_step": 64}, "width is 32"),
        ({"loras": ()}, "use_lora names 'ink'"),
    ],
)
def test_a_job_is_not_run_by_a_model_that_it_does_not_suit(tmp_path, change, cause):
    with serving(state_dir=tmp_path, start=False) as (_, client, _):
        id = client.submit("a", use_lora="ink").id
    info = replace(INFO, **change)
    models = [fake_model(info.name, info=info)]
    with serving(state_dir=tmp_path, models=models, warm_up=False) as (_, client, _):
        assert cause in failure(client.job(id).result)[1]


def test_a_job_keeps_its_settings_when_defaults_change_or_are_added(shared, tmp_path):
    options = {"seed": 1, "first_frame": blank_picture(11)}
    with serving(state_dir=tmp_path, start=False) as (_, client, _):
        id = client.submit("a", **options).id
    defaults = {
        "steps": 2,
        "width": 64,
        "height": 48,
        "guidance": 7.0,
        "flow_shift": 12.0,
        "negative_prompt": "blur",
    }
    with serving(state_dir=tmp_path, info=replace(INFO, defaults=defaults)) as (_, client, _):
        data = client.job(id).result().data
        assert data != client.generate("a", **options).data
    assert data == shared[1].generate("a", **options).data


def test_a_full_disk_refuses_new_jobs_and_loses_no_old_one(tmp_path, monkeypatch, caplog):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    full = StatusCode.RESOURCE_EXHAUSTED, "the disk that holds the server's jobs is full"
    with serving(engine=Gated, state_dir=tmp_path) as (service, client, _):
        data, running = (
            (done := client.submit("a")).result().data,
            client.submit("wait denoise", seed=1),
        )
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
            assert failure(client.submit, "b") == full
        database = service.server.jobs._store._db
        database.execute("PRAGMA max_page_count = 1")
        assert failure(client.submit, "b" * 30_000) == full
        database.execute("PRAGMA max_page_count = 100000")
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", no_room)
            assert failure(client.submit, "b") == full
            service.engines("denoise")[0].gate.set()
            until(lambda: f"{running.id}: waiting" in caplog.text)
            assert (done.result().data, running.status().state) == (data, "running")
        assert running.result().data == client.generate("wait denoise", seed=1).data
        assert stored(tmp_path) == {done.id: ["0.png"], running.id: ["0.png"]}


def test_a_folder_of_other_files_and_a_store_of_a_later_version_are_refused(tmp_path):
    (tmp_path / "jobs/mine").mkdir(parents=True)
    with pytest.raises(ConfigError, match="no jobs of this store"):
        JobStore(tmp_path)
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(ConfigError, match="format version 99; upgrade"):
        JobStore(tmp_path)


def test_the_commands(shared, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--server", shared[0].address])

    id = run("generate", "a\x1b[2J\nheron", "--seed", 5, "--detach").stdout.strip()
    assert json.loads(run("job", "get", id, "-o", tmp_path / "a.png", "--json").stdout)["seed"] == 5
    expected = shared[1].generate("a\x1b[2J\nheron", seed=5, embed_prompt=True)
    assert (tmp_path / "a.png").read_bytes() == expected.data
    assert run("job", "list").stdout.splitlines()[0].split()[::3] == [id, "completed"]
    assert "a\\x1b[2J\\nheron" in run("job", "list").stdout
    assert json.loads(run("job", "list", "--json").stdout)["jobs"][0]["request"]["seed"] == 5
    assert (run("job", "cancel", id).exit_code, run("job", "cancel", "none").exit_code) == (0, 2)
    assert CliRunner().invoke(app, ["generate", "a", "--detach"]).exit_code == 2
    assert run("generate", "a", "--previews", 1, "-o", tmp_path / "b.webp").exit_code == 0
    assert {path.name for path in tmp_path.iterdir()} == {"a.png", "b.webp", "b.preview.jpg"}


def test_a_drain_finishes_the_jobs_that_run_and_keeps_the_rest(tmp_path):
    with serving(engine=Gated, state_dir=tmp_path) as (service, client, pool):
        prompts = ["wait denoise", "a", "a", "wait decode", "a"]
        jobs = [client.submit(prompt) for prompt in prompts]
        until(lambda: len(service.server.service.quotas.active) == 4)
        drained = pool.submit(on_loop, service.server.drain(120))
        service.wait_for_drain()
        until(lambda: client.info().draining)
        service.engines("denoise")[0].gate.set()
        assert all(job.result(60).data for job in jobs[:3])
        assert not drained.done()
        service.engines("decode")[0].gate.set()
        drained.result()
    assert stored(tmp_path)[jobs[3].id] == ["0.png"]
    assert stored(tmp_path)[jobs[4].id] == ["request.pb"]


def test_many_keys_jobs_that_have_begun_do_not_fill_the_queue_of_plain_requests(monkeypatch):
    monkeypatch.setattr(Credentials, "identify", lambda _, header: Caller(header))
    steps = threading.Semaphore(0)

    class Rationed(FakeStage):
        def step(self, state, on_block):
            assert steps.acquire(timeout=120)
            return super().step(state, on_block)

    with serving(engine=Rationed, max_queue=1, warm_up=False) as (service, client, pool):
        try:
            for key in range(6):
                with service.client(token=f"key{key}") as owner:
                    owner.submit("a", steps=1, count=20)
            steps.release(12)  # enough outputs for every key to have had a turn
            until(lambda: len(service.server.service.quotas.active) == 6)
            plain = pool.submit(client.generate, "a", steps=1)
            until(lambda: plain.done() or len(service.server.service.quotas.active) == 7)
        finally:
            steps.release(1000)
        assert plain.result().data
