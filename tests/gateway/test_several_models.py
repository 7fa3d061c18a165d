"""Several models behind one gateway, on real stage ports with fake engines."""

import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import replace

import grpc

from quadtone.gateway.scheduling import load_failures
from support.fake_stage import INFO, VIDEO_INFO
from support.serving import Gated, failure, fake_model, on_loop, serving, until

A = fake_model("a", aliases=("first",))
B = fake_model("b")
VIDEO = fake_model("video", info=VIDEO_INFO)


def states(client):
    return {model.name: model.state for model in client.info().models}


def denoisers_of(service, model_id):
    return [engine for stage, id, engine in service.loads if (stage, id) == ("denoise", model_id)]


def made_alone(model, prompt="p"):
    with serving(models=[model], warm_up=False) as (_, client, _):
        return client.generate(prompt, seed=1).data


class LoadGate:
    """Holds each load of one model's denoiser until the test opens it."""

    def __init__(self, service, model_id):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self._model_id = model_id
        service.on_load = self._wait

    def _wait(self, stage, spec):
        if (stage, spec.model_id) == ("denoise", self._model_id):
            self.reached.set()
            assert self.opened.wait(120)


def test_models_on_one_denoiser_give_their_own_bytes_and_are_read_once():
    expected = {model.name: made_alone(model) for model in (A, B, VIDEO)}
    assert len(set(expected.values())) == 3
    with serving(models=[A, B, VIDEO]) as (service, client, pool):
        names = ["a", "b", "video"] * 6
        results = pool.map(lambda name: client.generate("p", seed=1, model=name), names)
        assert [result.data for result in results] == [expected[name] for name in names]
        stages = sorted(stage for stage, _, _ in service.loads)
        assert stages == ["decode", "denoise", "denoise", "denoise", "encode"]
        assert sorted(states(client).values()) == ["cached", "cached", "loaded"]

        for name in ("", "first", "gpt-image-1"):
            assert client.generate("p", seed=1, model=name or None).data == expected["a"]
        code, message = failure(client.generate, "p", model="/models/b")
        assert code == grpc.StatusCode.NOT_FOUND
        assert "choose from a, b, video" in message
        assert "frames" in failure(client.generate, "p", model="a", frames=9)[1]


def test_a_request_says_that_its_model_is_loading_and_holds_up_no_other():
    with serving(models=[A, B], replicas=1) as (service, client, _):
        service.add("denoise")
        until(lambda: service.publish() == 4)
        gate = LoadGate(service, "video")
        service.configure(A, B, VIDEO)
        assert gate.reached.wait(60)
        assert "warming up" in " ".join(client.info().notices)
        assert client.generate("p", model="a").data
        gate.opened.set()
        until(lambda: "video" in states(client))

    with serving(models=[A, B]) as (service, client, _):
        gate = LoadGate(service, "b")
        job = client.submit("p", model="b")
        assert gate.reached.wait(60)
        until(lambda: job.status().progress.stage == "loading")
        assert states(client)["b"] == "loading"
        gate.opened.set()
        assert job.result().data


def test_a_replica_that_is_lost_during_a_switch_loses_no_request():
    expected = made_alone(B)
    with serving(models=[A, B]) as (service, client, pool):
        gate = LoadGate(service, "b")
        result = pool.submit(client.generate, "p", seed=1, model="b")
        assert gate.reached.wait(60)
        service.remove(service.addresses("denoise")[0])
        gate.opened.set()
        service.add("denoise")
        assert result.result().data == expected


def test_a_request_that_is_cancelled_during_its_load_leaves_the_model_loaded():
    with serving(models=[A, B]) as (service, client, _):
        gate = LoadGate(service, "b")
        job = client.submit("p", model="b")
        assert gate.reached.wait(60)
        job.cancel()
        gate.opened.set()
        until(lambda: states(client) == {"a": "cached", "b": "loaded"})
        client.generate("p", model="b")
        assert len(denoisers_of(service, "b")) == 1


def test_a_model_that_cannot_load_fails_alone_and_is_tried_again_later(monkeypatch):
    monkeypatch.setattr(load_failures, "FIRST_RETRY_SECONDS", 3600)
    tries = []

    def fail(stage, spec):
        if spec.model_id == "b":
            tries.append(stage)
            raise ValueError("its file is cut short")

    with serving(models=[A, B]) as (service, client, _):
        service.on_load = fail
        job = client.submit("p", model="b")
        until(lambda: states(client)["b"] == "failed")
        [row] = [model for model in client.info().models if model.name == "b"]
        assert row.error == "model b could not load: denoise: its file is cut short"
        assert client.generate("p", model="a").data
        assert tries == ["denoise"]

        service.on_load = lambda stage, spec: None
        failures = service.server.service.models.named[1].load_failures.by_stage
        failures["denoise"] = replace(failures["denoise"], retry_after=0)
        assert job.result().data
        assert states(client)["b"] == "loaded"


def test_an_idle_model_is_unloaded_only_if_it_is_on_demand():
    on_demand = fake_model("b", min_replicas=0)
    with serving(models=[A, on_demand], shrink_after=0.01) as (service, client, _):
        assert states(client) == {"a": "loaded", "b": "unloaded"}
        client.generate("p", model="b")
        until(lambda: states(client) == {"a": "cached", "b": "unloaded"})
        assert [engine.place for engine in denoisers_of(service, "b")] == ["closed"]
        assert client.generate("p", model="b").data


def test_a_model_gets_back_the_replica_that_is_kept_for_it():
    kept = fake_model("b", min_replicas=1)
    with serving(models=[A, kept], replicas=2) as (service, client, _):
        assert states(client) == {"a": "loaded", "b": "loaded"}
        service.configure(A, kept, fake_model("video", info=VIDEO_INFO, min_replicas=1))
        until(lambda: states(client) == {"a": "cached", "b": "loaded", "video": "loaded"})


def test_accepted_work_finishes_on_the_weights_that_it_was_accepted_for():
    newer = fake_model("b", id="b2", pool="other")
    old_bytes = made_alone(B)
    new_bytes = made_alone(replace(newer, pools=B.pools))
    with serving(models=[A, B]) as (service, client, pool):
        gate = LoadGate(service, "b")
        request = pool.submit(client.generate, "p", seed=1, model="b")
        assert gate.reached.wait(60)
        job = client.submit("p", seed=1, model="b")

        service.configure(A, newer)
        until(lambda: on_loop(demand(service)).get("other") == 1)
        service.add("denoise", pool="other")
        until(lambda: newer in service.server.service.models.catalog.models)
        assert [model.id for model in on_loop(service.server.check()).retired] == ["b"]
        assert client.generate("p", seed=1, model="b").data == new_bytes != old_bytes

        gate.opened.set()
        assert request.result().data == job.result().data == old_bytes
        until(lambda: denoisers_of(service, "b")[0].place == "closed")
        assert on_loop(service.server.check()).retired == ()


def test_no_request_fails_while_a_model_is_added_replaced_and_removed():
    versions = [fake_model("b", id=id) for id in ("b1", "b2")]
    expected = made_alone(A)
    expected_of_b = [made_alone(version) for version in versions]
    is_over = threading.Event()

    def load(client):
        results = [client.generate("p", seed=1).data]
        while not is_over.is_set():
            results.append(client.generate("p", seed=1).data)
        return set(results)

    with serving(models=[A]) as (service, client, pool):
        callers = [pool.submit(load, client) for _ in range(3)]
        try:
            for version, data in zip(versions, expected_of_b, strict=True):
                service.configure(A, version)
                until(lambda: version in service.server.service.models.catalog.models)  # noqa: B023
                assert client.generate("p", seed=1, model="b").data == data
            last = client.submit("p", seed=1, model="b", count=4)
            service.configure(A)
            until(lambda: "b" not in states(client))
            assert last.result().outputs[0].data == expected_of_b[1]
        finally:
            is_over.set()
        assert [caller.result() for caller in callers] == [{expected}] * 3


def test_a_change_with_one_bad_model_changes_nothing_and_is_shown():
    with serving(models=[A, B]) as (service, client, _):
        service.configure(VIDEO, fake_model("b", id="b2", source="bad denoise"))
        [notice] = until(lambda: [text for text in client.info().notices if "not applied" in text])
        assert "model b" in notice
        assert "scripted to be bad" in notice
        assert list(states(client)) == ["a", "b"]
        assert client.generate("p", model="b").data
        until(lambda: denoisers_of(service, "video")[0].place == "closed")

        service.configure(A, B)
        assert not client.info().notices


def test_an_added_adapter_belongs_to_one_model(tmp_path):
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    state = tmp_path / "state"
    with serving(models=[A, B], state_dir=state) as (_, client, _):
        client.add_lora("style", file, model="b")
        expected = client.generate("p", seed=1, model="b", use_lora="style").data
        assert "use_lora" in failure(client.generate, "p", model="a", use_lora="style")[1]
    with serving(models=[B, A], state_dir=state) as (_, client, _):
        assert [list(model.loras) for model in client.info().models] == [["ink", "style"], ["ink"]]
        assert client.generate("p", seed=1, use_lora="style").data == expected


def test_a_state_folder_from_before_there_were_several_models_is_served(tmp_path):
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    state = tmp_path / "state"
    with serving(state_dir=state) as (service, client, _):
        version = client.add_lora("style", file).lora.version
        service.remove(service.addresses("encode")[0])
        id = client.submit("p", seed=1, use_lora="style").id
    index = {"format_version": 1, "loras": {"style": version}}
    (state / "loras/index.json").write_text(json.dumps(index))
    with closing(sqlite3.connect(state / "jobs.sqlite")) as database, database:
        database.execute("UPDATE jobs SET record = json_remove(record, '$.model_id', '$.key')")
        for name in ("by_state", "by_expiry", "by_callback"):
            database.execute(f"DROP INDEX {name}")
        for name in ("state", "expires_at", "request_digest", "callback_origin", "callback_due_at"):
            database.execute(f"ALTER TABLE jobs DROP COLUMN {name}")
        database.execute("PRAGMA user_version = 1")

    # The job names its model by its folder, which is now another entry's name.
    same = fake_model("pictures")
    impostor = fake_model(INFO.name, id="other", info=replace(INFO, name="other"))
    with serving(models=[same, impostor], state_dir=state) as (_, client, _):
        expected = client.generate("p", seed=1, use_lora="style", embed_prompt=True).data
        assert client.job(id).result().data == expected


def test_a_flooded_model_does_not_fill_the_queue_for_another():
    with serving(models=[A, B], engine=Gated, max_queue=0) as (service, client, pool):
        [encoder] = [engine for stage, _, engine in service.loads if stage == "encode"]
        active = service.server.service.quotas.active
        calls = [pool.submit(client.generate, "wait encode") for _ in range(4)]
        assert encoder.waiting.wait(60)
        until(lambda: len(active) == 4)
        assert failure(client.generate, "p")[0] == grpc.StatusCode.RESOURCE_EXHAUSTED
        calls.append(pool.submit(client.generate, "p", model="b"))
        until(lambda: len(active) == 5)
        encoder.gate.set()
        assert all(call.result().data for call in calls)


async def demand(service):
    return service.server.service.scheduler.demand
