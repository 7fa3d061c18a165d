"""Callers that are large, slow, silent or careless, and what stands between them and the server."""

import asyncio
import gc
import io
import json
import logging
import math
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from PIL import Image

from quadtone.api import pictures
from quadtone.api.model_info import SecondPass
from quadtone.api.passes import step_costs
from quadtone.api.pictures import blank_picture
from quadtone.client import RequestError, exchange
from quadtone.gateway import generation, time_left
from quadtone.gateway import uploads as uploads_module
from quadtone.protos.v1.api_pb2 import GenerateRequest, Progress
from quadtone.protos.v1.api_pb2_grpc import QuadtoneServiceStub
from support.fake_stage import INFO
from support.serving import Gated, accepted, failure, on_loop, serving, until

GENERATE = "/quadtone.v1.QuadtoneService/Generate"


@pytest.fixture(scope="module")
def shared():
    with serving() as (service, client, _):
        yield service, client


def test_previews_come_in_order_before_their_output_and_leave_nothing_held(shared):
    service, client = shared
    previews, events = [], []
    result = client.generate(
        "a", seed=1, count=2, previews=3, on_preview=previews.append, on_progress=events.append
    )
    for index in range(2):
        assert [(one.step, one.steps) for one in previews if one.index == index] == [
            (1, 4),
            (2, 4),
            (3, 4),
        ]
    assert {Image.open(io.BytesIO(one.data)).format for one in previews} == {"JPEG"}
    assert result.data == client.generate("a", seed=1).data
    assert {event.request_id for event in events} == {result.outputs[0].request_id}
    assert failure(client.generate, "a", format="preview")[0] == StatusCode.INVALID_ARGUMENT
    until(lambda: service.held() == 0)


def test_the_time_left_follows_the_pace_of_the_steps_and_leaves_out_a_pause(monkeypatch):
    request = GenerateRequest(width=8, height=8)
    estimator = time_left.TimeLeft(request, time_left.LastDecode((8, 8, 0), 3.0))
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_left, "time", clock)

    def estimate(seconds, step, stage="denoise"):
        clock.now += seconds
        progress = Progress(stage=stage, step=step, steps=5 if step else 0)
        estimator.estimate(progress)
        return progress.seconds_left if progress.HasField("seconds_left") else None

    assert estimate(0, 0) is None
    assert [estimate(9, 1), estimate(2, 2), estimate(2, 3)] == [4 * 9 + 3, 3 * 2 + 3, 2 * 2 + 3]
    assert [estimate(0, 3, "paused"), estimate(600, 3), estimate(2, 4)] == [None, None, 2 + 3]


def test_the_time_left_allows_for_a_larger_second_pass(monkeypatch):
    info = replace(INFO, second_pass=SecondPass(steps=3, guided_calls=4))
    request = GenerateRequest(steps=8, guidance=1, upsample=True)
    estimator = time_left.TimeLeft(request, time_left.LastDecode(), step_costs(request, info))
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(time_left, "time", clock)
    estimator.estimate(Progress(stage="denoise"))
    seconds = [1] * 8 + [4] * 3  # a quarter of the tokens take a quarter of the time
    for step, taken in enumerate(seconds, 1):
        clock.now += taken
        progress = Progress(stage="denoise", step=step, steps=11)
        estimator.estimate(progress)
        assert progress.seconds_left == sum(seconds[step:])


@pytest.mark.parametrize(
    ("format", "length"), [("jpeg", 10), ("jpeg", 11_000), ("jpeg", 32_000), ("webp", 32_000)]
)
def test_jpeg_and_webp_keep_their_settings_from_the_server_and_from_a_png(
    shared, tmp_path, format, length
):
    options = {"seed": 3, "embed_prompt": True}
    direct = shared[1].generate("鷺" * length, format=format, **options)
    [converted] = shared[1].generate("鷺" * length, **options).save(tmp_path / f"a.{format}")
    assert direct.data == converted.read_bytes()
    file = Image.open(converted)
    notes = json.loads(file.getexif()[0x010E])
    assert (file.format, notes["seed"]) == (format.upper(), 3)
    prompt = json.loads(file.info.get("comment", "{}")).get("prompt") or notes.get("prompt")
    assert prompt == (None if (format, length) == ("jpeg", 32_000) else "鷺" * length)


@pytest.mark.parametrize(
    "text", ["png\n2030-01-01 ERROR \x1b[2J", "x" * (5 << 20), "🦆" * 1500], ids=len
)
@pytest.mark.parametrize("field", ["format", "use_lora"])
def test_a_callers_text_comes_back_as_one_short_line(shared, caplog, field, text):
    caplog.set_level(logging.INFO, "quadtone")
    code, message = failure(shared[1].generate, "a", **{field: text})
    assert (code, message.partition(" ")[0]) == (StatusCode.INVALID_ARGUMENT, field)
    assert message in caplog.text
    assert all(line.isprintable() and len(line) < 300 for line in caplog.messages)


@pytest.mark.parametrize("timeout", [math.inf, 1e30])
def test_an_endless_timeout_is_no_deadline(shared, timeout):
    assert shared[1].generate("a", timeout=timeout).data


def test_bytes_that_are_no_request_are_refused(shared):
    with (
        grpc.insecure_channel(shared[0].address) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        next(channel.unary_stream(GENERATE)(b"\xff\xff"))
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT


def test_cheap_checks_come_before_a_picture_is_decoded(shared, monkeypatch):
    opened, open_picture = [], pictures.open_picture
    monkeypatch.setattr(
        pictures, "open_picture", lambda data: opened.append(1) or open_picture(data)
    )
    for bad in ({"width": 33}, {"steps": 0}, {"format": "gif"}, {"use_lora": "none"}):
        assert (
            failure(shared[1].generate, "a", first_frame=blank_picture(11), **bad)[0]
            == StatusCode.INVALID_ARGUMENT
        )
    assert not opened
    assert shared[1].generate("a", first_frame=blank_picture(11), count=3).data
    assert len(opened) == 1


def test_uploads_beyond_the_budget_are_refused_and_small_requests_are_not():
    upload = blank_picture(11) + bytes(30 << 20)
    with serving(engine=Gated, max_upload_mib=80) as (service, client, pool):
        uploads, results = service.server.service.uploads, []
        for count in (1, 2):
            results.append(pool.submit(client.generate, "wait denoise", first_frame=upload))
            until(lambda count=count: accepted(client) == count or results[-1].done())
        assert failure(client.generate, "a", first_frame=upload)[1].startswith(
            "the queue is full of uploads"
        )
        results.append(pool.submit(client.generate, "a"))
        until(lambda: accepted(client) == 3)
        service.engines("denoise")[0].gate.set()
        assert all(result.result().data for result in results)
        until(lambda: uploads.held == 0)


def test_senders_that_stall_hold_up_nobody(shared, monkeypatch):
    def nothing():
        done.wait(60)
        yield from ()

    monkeypatch.setattr(uploads_module, "SLOW_READ_SECONDS", 0.05)
    done, uploads = threading.Event(), shared[0].server.service.uploads
    with grpc.insecure_channel(shared[0].address) as channel:
        calls = [
            channel.stream_stream(GENERATE)(nothing())
            for _ in range(uploads_module.CONCURRENT_READS)
        ]
        until(lambda: uploads.held == len(calls) * (80 << 20))
        assert shared[1].generate("a").data
        done.set()
        until(lambda: uploads.held == 0)


def test_readers_that_stall_take_no_place_in_the_queue_and_log_as_cancelled(caplog):
    options = [("grpc.http2.bdp_probe", 0)]  # or the client's own buffers would take whole pictures
    with (
        serving(max_queue=0) as (service, client, _),
        grpc.insecure_channel(service.address, options) as channel,
    ):
        caplog.set_level(logging.INFO, "quadtone")
        calls, waiting = [], service.server.service.quotas.active
        for count in range(1, 9):
            calls.append(
                QuadtoneServiceStub(channel).Generate(
                    GenerateRequest(prompt="a", width=768, height=768)
                )
            )
            until(lambda count=count: sum(not one.has_work for one in list(waiting)) == count)
        assert client.generate("b").data
        for call in calls:
            call.cancel()
        until(lambda: caplog.text.count(": CANCELLED after") == 8)
        assert "UNKNOWN" not in caplog.text


def test_a_silent_stream_repeats_its_progress(monkeypatch):
    monkeypatch.setattr(generation, "HEARTBEAT", 0.02)
    with serving(engine=Gated) as (service, client, pool):
        direct, watched = [], []
        results = [pool.submit(client.generate, "wait encode", on_progress=direct.append)]
        assert service.engines("encode")[0].waiting.wait(60)
        results.append(pool.submit(client.submit("a").result, on_progress=watched.append))
        until(lambda: list(map(str, direct)).count("encode") > 3 and len(watched) > 3)
        service.engines("encode")[0].gate.set()
        assert all(result.result().data for result in results)


def test_a_proxys_size_limit_is_named():
    retry = exchange.Retry(exchange.Peer("lb:443"), None)
    with pytest.raises(
        RequestError, match="a proxy before lb:443 refused the request as too large"
    ):
        retry.pause_after(
            RequestError(StatusCode.UNKNOWN, "Received http2 header with status: 413")
        )


def balancer(target):
    """A TCP load balancer, which sends each new connection to `target()`."""

    async def pipe(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
        finally:
            writer.close()

    async def connect(reader, writer):
        back_reader, back_writer = await asyncio.open_connection(*target().split(":"))
        await asyncio.gather(
            pipe(reader, back_writer), pipe(back_reader, writer), return_exceptions=True
        )

    return on_loop(asyncio.start_server(connect, "127.0.0.1", 0))


def test_a_draining_gateway_sends_its_clients_elsewhere_and_says_that_it_drains(shared):
    with serving(engine=Gated) as (old, direct, pool):
        targets = [old.address]
        front = balancer(lambda: targets[-1])
        with type(direct)(f"127.0.0.1:{front.sockets[0].getsockname()[1]}") as client:
            accepted = pool.submit(client.generate, "wait denoise")
            assert old.engines("denoise")[0].waiting.wait(60)
            targets.append(shared[0].address)
            drained = pool.submit(on_loop, old.server.drain(120))
            old.wait_for_drain()
            until(lambda: direct.info().draining)
            assert client.generate("moved", timeout=30).data
            assert ("moved" in shared[0].engines("encode")[0].prompts, accepted.done()) == (
                True,
                False,
            )
            old.engines("denoise")[0].gate.set()
            assert accepted.result().data
            drained.result()
        front.get_loop().call_soon_threadsafe(front.close)


def test_the_upload_of_a_cancelled_request_is_let_go(monkeypatch, request):
    monkeypatch.setattr(uploads_module, "COLLECT_AFTER_BYTES", 1 << 20)
    gc.disable()
    request.addfinalizer(gc.enable)
    with serving(0.02) as (service, _, _), grpc.insecure_channel(service.address) as channel:
        upload = GenerateRequest(
            prompt="a", steps=1000, first_frame=blank_picture() + bytes(1 << 20)
        )
        next(call := QuadtoneServiceStub(channel).Generate(upload))
        [kept] = map(weakref.ref, service.server.service.quotas.active)
        call.cancel()
        until(lambda: kept() is None)
