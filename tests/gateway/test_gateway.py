"""The gateway, the stage ports and the client, over real gRPC, around stages that have no model."""

import asyncio
import io
import json
import math
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

from quadtone.client import AsyncClient, Client, RequestError, exchange
from quadtone.gateway.topology import StartFailure
from quadtone.protos.transport import free_port
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.protos.v1.api_pb2_grpc import QuadtoneServiceStub
from support.fake_stage import VIDEO_INFO, FakeStage
from support.serving import Gated, LocalService, failure, on_loop, serving, until


@pytest.fixture(scope="module")
def shared():
    with serving() as (service, client, _):
        yield service, client


def is_serving(address):
    """gRPC cancels a call that arrives just as a drain begins, so that one is made again."""
    with grpc.insecure_channel(address) as channel:
        check = partial(
            health_pb2_grpc.HealthStub(channel).Check,
            health_pb2.HealthCheckRequest(),
            60,
            wait_for_ready=True,
        )
        try:
            reply = check()
        except grpc.RpcError:
            reply = check()
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def test_progress_covers_every_stage_and_step(shared):
    events = []
    result = shared[1].generate("a heron", steps=2, on_progress=events.append)
    assert list(map(str, events)) == ["encode", "denoise", "denoise 1/2", "denoise 2/2", "decode"]
    assert result.timings.keys() == {"queue", "encode", "denoise", "decode", "total"}


def test_seed_zero_is_a_seed_and_a_random_one_is_reported(shared):
    generate = shared[1].generate
    assert generate("a", seed=0).seed == 0
    first, second = generate("a"), generate("a")
    assert first.seed != second.seed
    assert generate("a", seed=first.seed).data == first.data


def test_a_count_gives_the_outputs_of_consecutive_seeds(shared, tmp_path):
    paths = shared[1].generate("a", seed=7, count=9).save(tmp_path / "out.png")
    assert [path.name for path in paths] == [f"out-{index}.png" for index in range(9)]
    assert [path.read_bytes() for path in paths] == [
        shared[1].generate("a", seed=seed).data for seed in range(7, 16)
    ]


def test_the_extension_chooses_the_file_and_it_carries_its_settings(shared, tmp_path):
    result = shared[1].generate("héron 鷺", seed=3, guidance=2.0, embed_prompt=True)
    for extension, kind in {"png": "PNG", "JPG": "JPEG", "webp": "WEBP"}.items():
        assert Image.open(*result.save(tmp_path / f"a.{extension}")).format == kind
    picture = Image.open(tmp_path / "a.png")
    assert (
        json.loads(picture.info["quadtone"]).items()
        >= {"prompt": "héron 鷺", "seed": 3, "guidance": 2.0}.items()
    )
    assert np.array_equal(
        load_file(*result.save(tmp_path / "a.safetensors"))["frames"], np.asarray(picture)[None]
    )
    for name in ("a.mp4", "a.txt"):
        with pytest.raises(ValueError, match="cannot write"):
            result.save(tmp_path / name)
    assert len(list(tmp_path.iterdir())) == 4


def test_the_async_client_gives_the_same_bytes(shared):
    async def generate():
        async with AsyncClient(shared[0].address) as client:
            assert (await client.info()).defaults.steps == 4
            with pytest.raises(RequestError, match="steps is 0"):
                await client.generate("a", steps=0)
            return await asyncio.gather(*(client.generate("a", seed=seed) for seed in range(5)))

    assert [result.data for result in on_loop(generate())] == [
        shared[1].generate("a", seed=n).data for n in range(5)
    ]


def test_five_mebibytes_pass_each_way(shared):
    upload = io.BytesIO()
    Image.fromarray(
        np.random.default_rng(0).integers(256, size=(1408, 1408, 3), dtype=np.uint8)
    ).save(upload, "BMP")
    result = shared[1].generate("a", width=1408, height=1408, first_frame=upload.getvalue())
    assert min(len(upload.getvalue()), len(result.data)) > 5 << 20
    assert np.asarray(Image.open(io.BytesIO(result.data))).shape == (1408, 1408, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": "a" * 32_001},
        {"negative_prompt": "a" * 32_001},
        {"steps": 0},
        {"steps": 1001},
        {"seed": -1},
        {"seed": 2**64 - 1, "count": 2},
        {"width": 40},
        {"height": -16},
        {"width": 8192, "height": 8192},
        {"guidance": math.nan},
        {"guidance": -1.0},
        {"flow_shift": math.inf},
        {"count": 0},
        {"count": 257},
        {"frames": 9},
        {"max_sequence_length": 513},
        {"first_frame": b"/etc/hostname"},
        {"first_frame": bytes(33 << 20)},
        {"first_frame": bytes(81 << 20)},
        {"format": "mp4"},
        {"use_lora": ["../weights.safetensors"]},
        {"use_lora": ["ink:nan"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_bad_field_is_named_before_any_worker_is_used(shared, options):
    service, client = shared
    used = len(service.engines("encode")[0].prompts)
    code, message = failure(client.generate, **{"prompt": "a"} | options)
    assert code == StatusCode.INVALID_ARGUMENT
    assert message.startswith(next(iter(options)))
    assert len(service.engines("encode")[0].prompts) == used


@pytest.mark.parametrize(
    ("prompt", "code", "cause"),
    [
        (
            "nan denoise",
            StatusCode.INTERNAL,
            "denoise: the latents hold NaN or infinity after step 2 of 4",
        ),
        ("oom denoise", StatusCode.RESOURCE_EXHAUSTED, "denoise ran out of memory"),
        ("panic encode", StatusCode.INTERNAL, "encode: SystemExit: scripted"),
        ("fail decode", StatusCode.INTERNAL, "decode: KeyError: 'scripted'"),
    ],
)
def test_failures_give_their_cause_and_leave_nothing_held(shared, prompt, code, cause):
    service, client = shared
    for _ in range(20):
        got, message = failure(client.generate, prompt)
        assert (got, message[: len(cause)]) == (code, cause)
    until(lambda: service.held() == 0)
    assert client.info().running == 0
    assert client.generate("a").data


def test_the_stages_overlap_and_what_waits_between_them_is_bounded():
    with serving(engine=Gated) as (service, client, pool):
        [encode], [denoise], [decode] = map(service.engines, ("encode", "denoise", "decode"))
        results = []
        for engine in (decode, denoise, encode):
            results.append(pool.submit(client.generate, f"wait {engine.name}"))
            assert engine.waiting.wait(60)
        encode.gate.set()
        results += [pool.submit(client.generate, "a") for _ in range(8)]
        until(lambda: client.info().queued == 9 and service.held() == 4)
        assert client.info().running == 2
        denoise.gate.set()
        decode.gate.set()
        assert all(result.result().data for result in results)


def test_work_goes_to_the_replica_that_is_free():
    with serving(engine=Gated, replicas=2) as (service, client, pool):
        stuck = pool.submit(client.generate, "wait denoise")
        until(lambda: any(engine.waiting.is_set() for engine in service.engines("denoise")))
        assert len(client.generate("a", count=6).outputs) == 6
        assert not stuck.done()


def test_a_full_queue_refuses_at_once_and_positions_count_down():
    with serving(engine=Gated, max_queue=2) as (service, client, pool):
        results, events = [], []
        for accepted in range(1, 7):
            report = events.append if accepted == 6 else None
            results.append(pool.submit(client.generate, "wait denoise", on_progress=report))
            until(lambda n=accepted: (client.info().running, client.info().queued) == (1, n - 1))
        assert failure(client.generate, "a")[0] == StatusCode.RESOURCE_EXHAUSTED
        service.engines("denoise")[0].gate.set()
        assert all(result.result().data for result in results)
        positions = [event.queue_position for event in events if event.stage == "queued"]
        assert (positions[0], positions) == (5, sorted(positions, reverse=True))


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped():
    with (
        serving(send_timeout=2) as (service, client, _),
        grpc.insecure_channel(service.address) as channel,
    ):
        stalled = QuadtoneServiceStub(channel).Generate(
            GenerateRequest(prompt="a", width=1024, height=1024, count=200)
        )
        next(stalled)
        assert len(client.generate("b", count=8).outputs) == 8
        until(lambda: not service.server.service.quotas.active and service.held() == 0)
        assert service.engines("decode")[0].prompts.count("a") < 30
        stalled.cancel()


@pytest.mark.parametrize("how", ["interrupt", "deadline"])
def test_cancelling_stops_the_stage_within_a_step(how):
    def interrupt(event):
        if event.step == 2:
            raise KeyboardInterrupt

    with serving(0.02) as (service, client, _):
        if how == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                client.generate("a", steps=1000, on_progress=interrupt)
        else:
            assert (
                failure(client.generate, "a", steps=1000, timeout=0.5)[0]
                == StatusCode.DEADLINE_EXCEEDED
            )
        until(lambda: service.held() == 0 and client.info().running == 0)
        [address] = service.addresses("denoise")
        _, denoise, port = service.replicas[address]
        until(lambda: port.stopping or not port._busy.locked())
        before = denoise.steps_done
        client.generate("b", steps=1)
        assert denoise.steps_done - before <= 2  # the step under way, and b's
        assert denoise.steps_done < 1000
        assert "a" not in service.engines("decode")[0].prompts


@pytest.mark.parametrize(("lost", "encodes"), [(["denoise"], 1), (["denoise", "encode"], 2)])
def test_a_lost_stage_is_retried_without_redoing_what_is_still_held(lost, encodes):
    with serving(engine=Gated) as (service, client, pool):
        [encode], [denoise] = service.engines("encode"), service.engines("denoise")
        result = pool.submit(client.generate, "wait denoise", seed=1)
        assert denoise.waiting.wait(60)
        for stage in lost:
            service.remove(*service.addresses(stage))
        assert not is_serving(service.address)
        denoise.gate.set()
        for stage in lost:
            service.add(stage)
            service.engines(stage)[0].gate.set()
        data = result.result().data
        assert (
            sum(one.prompts.count("wait denoise") for one in {encode, *service.engines("encode")})
            == encodes
        )
        assert data == client.generate("wait denoise", seed=1).data


def test_a_compiled_denoiser_warms_up_at_the_default_size_within_the_limits():
    sizes = []

    class Watched(FakeStage):
        def begin(self, request, *rest):
            if self.name == "denoise":
                sizes.append((request.width, request.height, request.frames))
            return super().begin(request, *rest)

    with serving(
        info=VIDEO_INFO, engine=Watched, compile=True, limits={"pixels": 300, "frames": 8}
    ):
        assert (16, 16, 5) in sizes


def test_health_waits_for_a_warm_replica_of_every_stage():
    class SlowToWarm(Gated):
        def begin(self, request, inputs, *hooks):
            assert self.name != "decode" or self.gate.wait(120)
            return super().begin(request, inputs, *hooks)

    with serving(engine=SlowToWarm, start=False) as (service, client, pool):
        early = pool.submit(client.generate, "a")
        for stage in ("encode", "denoise", "decode"):
            service.add(stage)
        until(lambda: service.publish() == 2)
        assert not is_serving(service.address)
        assert not client.info().ready
        service.engines("decode")[0].gate.set()
        until(lambda: service.publish() == 3)
        assert is_serving(service.address)
        assert early.result().data


def test_requests_do_not_wait_for_a_stage_that_cannot_start(monkeypatch):
    monkeypatch.setattr(exchange, "PATIENCE", 0)
    with serving() as (service, client, pool):
        service.remove(*service.addresses("denoise"))
        waiting = pool.submit(failure, client.generate, "a")
        until(
            lambda: service.publish(denoise=StartFailure("the weights are gone")) and waiting.done()
        )
        assert waiting.result() == (
            StatusCode.UNAVAILABLE,
            f"{service.address} is not available: the weights are gone",
        )
        until(lambda: service.held() == 0)


def test_requests_do_not_wait_for_a_replica_that_cannot_warm_up(monkeypatch):
    class Faulty(FakeStage):
        def begin(self, request, inputs, *hooks):
            return super().begin(request, inputs, *hooks) if self.name != "decode" else 1 / 0

    monkeypatch.setattr(exchange, "PATIENCE", 0)
    monkeypatch.setattr(exchange, "FIRST_CONTACT_PATIENCE", 0)
    with serving(engine=Faulty, start=False) as (service, client, pool):
        waiting = pool.submit(failure, client.generate, "a")
        for stage in ("encode", "denoise", "decode"):
            service.add(stage)
        until(lambda: service.publish() and waiting.done())
        assert "warming up failed: decode: ZeroDivisionError" in waiting.result()[1]


def test_requests_that_give_up_behind_a_busy_stage_never_run():
    with serving(engine=Gated) as (service, client, _):
        [decode] = service.engines("decode")
        while not decode.waiting.is_set():
            failure(client.generate, "wait decode", timeout=0.5)
        for _ in range(5):
            assert failure(client.generate, "late", timeout=0.1)[0] == StatusCode.DEADLINE_EXCEEDED
        until(lambda: service.held() == 0 and client.info().running == 0)
        decode.gate.set()
        assert client.generate("a").data
        assert "late" not in decode.prompts


def test_draining_finishes_what_was_accepted_and_refuses_the_rest(monkeypatch):
    monkeypatch.setattr(exchange, "FIRST_CONTACT_PATIENCE", 0)
    with serving(engine=Gated) as (service, client, pool), service.client() as late:
        accepted = pool.submit(client.generate, "wait denoise")
        assert service.engines("denoise")[0].waiting.wait(60)
        drained = pool.submit(on_loop, service.server.drain(120))
        service.wait_for_drain()
        until(lambda: not is_serving(service.address))
        # The port is closed for a moment, while a second gRPC server takes it over.
        refusal = f"{service.address} is not available: the server is shutting down"
        until(lambda: failure(late.generate, "a") == (StatusCode.UNAVAILABLE, refusal))
        service.engines("denoise")[0].gate.set()
        assert accepted.result().data
        drained.result()


def test_the_client_waits_for_a_gateway_that_comes_back():
    port = free_port()
    with Client(f"127.0.0.1:{port}") as client, ThreadPoolExecutor() as pool:
        with LocalService(port=port):
            expected = client.generate("a", seed=1).data
        result = pool.submit(client.generate, "a", seed=1)
        with LocalService(port=port):
            assert result.result().data == expected


def test_metrics_count_what_happened():
    port = free_port()
    with serving(metrics_port=port, warm_up=False) as (service, client, _):
        client.generate("a", steps=5, count=2)
        failure(client.generate, "a", steps=0)
        until(lambda: not service.server.service.quotas.active)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://127.0.0.1:{port}/ready").status == 200
        text = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    values = {
        (sample.name.removeprefix("quadtone_"), *sample.labels.values()): sample.value
        for sample in samples
    }
    assert values["steps_total", "fake"] == 10
    assert (
        values["requests_total", "OK", "fake"]
        == values["requests_total", "INVALID_ARGUMENT", "fake"]
        == values["ready",]
        == 1
    )
    assert values["stage_seconds_count", "fake", "decode"] == 2
    assert values["queue_depth",] == 0
    assert values["stage_busy_seconds_total", "denoise"] > 0
