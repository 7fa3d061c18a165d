"""The keys, adapters and jobs that 26f6aa0 stored still open.

Its waiting jobs run as they were accepted.
"""

import io
import json
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest
import safetensors.numpy
from grpc import StatusCode
from PIL import Image

from quadtone.api.config import ConfigError
from quadtone.api.messages import plain
from quadtone.gateway.jobs import store
from quadtone.gateway.jobs.store import JobStore
from quadtone.gateway.keys import Caller, Keys
from support.serving import LocalService, failure


@contextmanager
def served(pipeline, state_dir, token=None, **settings):
    """A client of a server that has this state folder. The samples are old, so no job expires."""
    settings |= {"state_dir": state_dir, "job_retention": 1e12, "warm_up": False}
    service = LocalService(info=pipeline.model.info, engine=pipeline.stages.get, **settings)
    with service, service.client(token=token) as client:
        yield client


def as_shop(pipeline, samples, **settings):
    return served(
        pipeline, samples / "state", "shop-sample-key", keys_file=samples / "keys.yaml", **settings
    )


def stored_jobs(samples):
    return json.loads((samples / "jobs.json").read_text())


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)), dtype=int)


def version_and_bytes(folder):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
        [version] = database.execute("PRAGMA user_version").fetchone()
        return version, dict(database.execute("SELECT id, bytes FROM jobs"))


def test_the_keys_mean_what_they_meant(samples):
    keys = Keys(samples / "keys.yaml")
    assert keys.find("ops-sample-key") == Caller("ops", admin=True)
    assert keys.find("shop-sample-key") == Caller(
        "shop", max_queued=20, priority="normal", loras=frozenset({"ink"})
    )


def test_every_record_result_and_adapter_is_there(dense_demo, samples):
    jobs = stored_jobs(samples)
    finished = jobs["finished"]["id"]
    files = [path.read_bytes() for path in sorted((samples / "state/jobs" / finished).iterdir())]
    index = json.loads((samples / "state/loras/index.json").read_text())
    with as_shop(dense_demo, samples, start=False) as client:
        listed = [plain(job) for job in reversed(client.jobs())]
        for then, now in zip(jobs.values(), listed, strict=True):
            for output in now["outputs"]:
                assert output.pop("model") == ""  # the release did not record it
            assert now["request"].pop("video") == now["request"].pop("audio") == []  # newer options
            assert now["request"].pop("embed_prompt", False) == ("ended_at" not in then)
            assert {name: now[name] for name in then} == then
        assert [output.data for output in client.job(finished).result().outputs] == files
        assert {lora.name: lora.version for lora in client.loras()} == index["loras"]
    assert len(files) == 2
    assert version_and_bytes(samples / "state")[0] == 5


def test_an_idempotency_key_finds_its_job(dense_demo, samples):
    prompt = "a red circle on black"
    pictures = {"image": samples / "photo.png", "mask": samples / "square-mask.png"}
    with as_shop(dense_demo, samples, start=False) as client:
        again = {
            "finished": client.submit(
                prompt, idempotency_key="finished", seed=1, steps=4, count=2, use_lora="ink:0.5"
            ),
            "bare": client.submit("a blue square on white", idempotency_key="bare"),
            "stretched-mask": client.submit(
                prompt, idempotency_key="stretched-mask", seed=5, steps=4, **pictures
            ),
        }
        assert (
            failure(client.submit, "another prompt", idempotency_key="bare")[0]
            == StatusCode.ALREADY_EXISTS
        )
    for name, job in again.items():
        assert job.id == stored_jobs(samples)[name]["id"]


def test_waiting_jobs_give_the_releases_pictures(dense_demo, samples):
    jobs = stored_jobs(samples)
    with as_shop(dense_demo, samples) as client:
        differences = {}
        for path in (samples / "results").iterdir():
            result = client.job(jobs[path.stem]["id"]).result()
            notes = json.loads(Image.open(io.BytesIO(result.data)).info["quadtone"])
            assert notes["prompt"] == json.loads(Image.open(path).info["quadtone"])["prompt"]
            now = pixels(result.data)
            then = pixels(path.read_bytes())
            assert now.shape == then.shape
            differences[path.stem] = abs(now - then)
        with_new_adapter = client.generate(
            "a red circle on black", seed=2, steps=4, use_lora="ink:2"
        )
    for name in ("bare", "long-prompt", "replaced-lora"):
        assert differences[name].max() <= 1
    assert (
        abs(
            pixels(with_new_adapter.data)
            - pixels((samples / "results/replaced-lora.png").read_bytes())
        ).max()
        > 8
    )
    # Outside its mask a repaint is the caller's picture, which the release did not ensure. So this
    # compares a region that is inside both masks.
    for name in ("repaint", "stretched-mask"):
        assert differences[name][14:38, 48:68].max() <= 1


@pytest.mark.slow
def test_a_waiting_job_takes_none_of_its_models_new_defaults(tiny_pipeline, samples):
    folder = samples / tiny_pipeline.model.name
    with served(tiny_pipeline, folder / "state") as client:
        [job] = client.jobs()
        now = safetensors.numpy.load(client.job(job.id).result().data)
        bare = safetensors.numpy.load(
            client.generate("a grey heron", seed=3, format="safetensors").data
        )
    then = safetensors.numpy.load_file(folder / "result.safetensors")["frames"].astype(int)
    assert abs(now["frames"] - then).max() <= 1
    assert abs(bare["frames"] - then).max() > 4


def test_a_migration_that_stops_halfway_is_finished_by_the_next_start(samples, monkeypatch):
    state = samples / "state"
    job_id = stored_jobs(samples)["stretched-mask"]["id"]
    request = state / "jobs" / job_id / "request.pb"
    size_before = request.stat().st_size
    _, bytes_before = version_and_bytes(state)
    write = store.write_durably

    def write_and_fail(path, data):
        write(path, data)
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(store, "write_durably", write_and_fail)
        with pytest.raises(ConfigError, match="Input/output error"):
            JobStore(state)
    assert version_and_bytes(state) == (1, bytes_before)

    JobStore(state).close()
    growth = request.stat().st_size - size_before
    assert growth != 0
    assert version_and_bytes(state) == (5, bytes_before | {job_id: bytes_before[job_id] + growth})


def test_a_damaged_request_costs_only_its_own_job(dense_demo, samples):
    jobs = stored_jobs(samples)
    for name in ("repaint", "stretched-mask"):
        (samples / "state/jobs" / jobs[name]["id"] / "request.pb").write_bytes(b"\xff")
    (samples / "state/jobs" / jobs["bare"]["id"] / "request.pb").unlink()
    with as_shop(dense_demo, samples) as client:
        for name, fault in {"bare": "cannot be read", "repaint": "is damaged"}.items():
            assert f"its stored request {fault}" in failure(client.job(jobs[name]["id"]).result)[1]
        assert client.job(jobs["long-prompt"]["id"]).result().data
