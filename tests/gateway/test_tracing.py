"""The spans that an OTLP receiver gets from a gateway. Stopping the gateway sends them."""

import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider

from quadtone.client import AsyncClient
from quadtone.gateway.tracing import recording, spans
from quadtone.protos.transport import free_port
from support.collector import (
    CALLER_SPAN_ID,
    OUTPUT_PARTS,
    TRACE_ID,
    TRACEPARENT,
    grpc_collector,
)
from support.fake_stage import FakeStage
from support.http import serving_http
from support.keys import as_key, keys_file
from support.pausing import pausing_server
from support.serving import Gated, LocalService, failure, fake_model, on_loop, serving, until

IMAGES = "/v1/images/generations"


@pytest.fixture
def collector(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    return collector


def names(received):
    return [span.name for span in received]


def test_an_http_request_is_one_trace_under_its_callers_span(collector):
    headers = {"traceparent": TRACEPARENT, "tracestate": "vendor=a", "x-request-id": "order-7"}
    body = {"prompt": "a private thought", "n": 2, "seed": 2**63, "use_lora": ["ink:0.5"]}
    with serving_http() as server:
        response = server.http.post(IMAGES, json=body, headers=headers)
        server.http.get("/v1/models", headers=headers)
        server.grpc.info()

    [request] = collector.named("request")
    assert (request.parent_id, request.trace_state) == (CALLER_SPAN_ID, "vendor=a")
    assert request.error is None
    assert request.resource["service.name"] == "quadtone"
    assert request.attributes == {
        "http.request.method": "POST",
        "url.path": IMAGES,
        "http.response.status_code": 200,
        "quadtone.request_id": response.headers["x-quadtone-request-id"],
        "quadtone.caller_request_id": "order-7",
        "quadtone.key": "default",
        "quadtone.model": "fake",
        "quadtone.priority": "normal",
        "quadtone.count": 2,
        "quadtone.size": "32x32",
        "quadtone.steps": 4,
        "quadtone.seed": str(2**63),
        "quadtone.loras": ["ink:0.5"],
    }
    outputs = collector.children(request)
    assert [output.attributes["quadtone.index"] for output in outputs] == [0, 1]
    for output in outputs:
        parts = collector.children(output)
        assert names(parts) == OUTPUT_PARTS
        assert all(request.start <= part.start <= part.end <= request.end for part in parts)
    assert {span.trace_id for span in collector.spans} == {TRACE_ID}  # so no warm-up has a span
    assert b"a private thought" not in collector.received


def test_the_usual_variables_choose_grpc_its_headers_and_the_resource(monkeypatch):
    with grpc_collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20made-up,team=a")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "pictures")
        monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "zone=b")
        with serving(log_prompts=True) as (_, client, _):
            client.generate("a public thought")
    [request] = collector.named("request")
    assert collector.headers["authorization"] == "Bearer made-up"
    assert (request.resource["service.name"], request.resource["zone"]) == ("pictures", "b")
    assert request.attributes["quadtone.prompt"] == "a public thought"
    assert request.attributes["rpc.method"] == "quadtone.v1.QuadtoneService/Generate"


def test_both_python_clients_pass_on_the_programs_current_span(collector):
    program = TracerProvider(shutdown_on_exit=False).get_tracer("program")

    async def generate_async(address):
        async with AsyncClient(address) as client:
            with program.start_as_current_span("async") as span:
                await client.generate("a", caller_request_id="async")
        return span

    with serving() as (service, client, _):
        with program.start_as_current_span("blocking") as blocking_span:
            client.generate("a", caller_request_id="blocking")
        async_span = on_loop(generate_async(service.address))
        client.generate("a", caller_request_id="outside")

    parents = {
        span.attributes["quadtone.caller_request_id"]: span.parent_id
        for span in collector.named("request")
    }
    assert parents == {
        "blocking": f"{blocking_span.get_span_context().span_id:016x}",
        "async": f"{async_span.get_span_context().span_id:016x}",
        "outside": "",
    }


def test_a_malformed_traceparent_starts_a_new_trace_and_logs_nothing(collector, caplog):
    malformed = [
        [("traceparent", "nonsense")],
        [("traceparent", TRACEPARENT.upper())],
        [("traceparent", f"00-{'0' * 32}-{CALLER_SPAN_ID}-01")],
        [("traceparent", TRACEPARENT + "0" * 600)],
        [("traceparent", TRACEPARENT), ("traceparent", TRACEPARENT)],
    ]
    with serving_http() as server:
        for headers in malformed:
            assert server.http.post(IMAGES, json={"prompt": "a"}, headers=headers).is_success
    requests = collector.named("request")
    assert [span.parent_id for span in requests] == [""] * len(malformed)
    assert len({span.trace_id for span in requests} - {TRACE_ID}) == len(malformed)
    assert "tracing" not in caplog.text


@pytest.mark.parametrize(
    ("sampler", "flags", "traces"),
    [("parentbased_always_on", "00", 0), ("always_on", "00", 1), ("always_off", "01", 0)],
)
def test_the_sampler_decides(collector, monkeypatch, sampler, flags, traces):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    headers = {"traceparent": f"00-{TRACE_ID}-{CALLER_SPAN_ID}-{flags}"}
    with serving_http() as server:
        assert server.http.post(IMAGES, json={"prompt": "a"}, headers=headers).is_success
    assert len({span.trace_id for span in collector.spans}) == traces


def test_failures_and_refusals_are_errors_and_a_caller_with_no_key_has_no_span(collector, tmp_path):
    bodies = {
        "streamed": {"prompt": "fail denoise", "stream": True},
        "refused": {"prompt": "a", "no_such_field": 1},
    }
    with serving_http(keys_file=keys_file(tmp_path, shop={})) as server:
        for name, body in bodies.items():
            server.http.post(IMAGES, json=body, headers=as_key("shop") | {"x-request-id": name})
        assert server.http.post(IMAGES, json={"prompt": "a"}).status_code == 401

    streamed, refused = collector.named("request")
    assert streamed.attributes["http.response.status_code"] == 200
    assert streamed.attributes["error.type"] == "INTERNAL"
    [denoise] = collector.named("denoise")
    assert denoise.attributes["error.type"] == "INTERNAL"
    assert denoise.error is not None
    assert refused.attributes["error.type"] == "INVALID_ARGUMENT"
    assert refused.attributes["quadtone.key"] == "shop"
    assert collector.children(refused) == []


@pytest.mark.parametrize("log_prompts", [False, True])
def test_an_errors_message_may_quote_the_prompt_so_it_needs_log_prompts(collector, log_prompts):
    class Quoting(FakeStage):
        def begin(self, request, *others):
            raise KeyError(request.prompt)

    with serving(engine=Quoting, warm_up=False, log_prompts=log_prompts) as (_, client, _):
        assert "a private thought" in failure(client.generate, "a private thought")[1]
    [encode] = collector.named("encode")
    assert encode.attributes["error.type"] == "INTERNAL"
    assert ("a private thought" in encode.error) == log_prompts
    assert (b"a private thought" in collector.received) == log_prompts


@pytest.mark.parametrize(("shortest_wait", "count"), [(0, 2), (3600, 0)])
def test_a_wait_for_a_replica_has_a_span_if_it_lasts(collector, monkeypatch, shortest_wait, count):
    monkeypatch.setattr(spans, "SHORTEST_WAIT_SECONDS", shortest_wait)
    with serving(engine=Gated) as (service, client, pool):
        [denoiser] = service.engines("denoise")
        first = pool.submit(client.generate, "wait denoise")
        assert denoiser.waiting.wait(120)
        second = pool.submit(client.generate, "a")
        until(lambda: service.server.service.scheduler.waiting_for("denoise"))
        denoiser.gate.set()
        assert first.result().data != second.result().data

    waits = collector.named("wait for denoise")
    assert len(waits) == count
    if waits:
        first_run, second_run = collector.named("denoise")
        assert waits[1].parent_id == second_run.parent_id
        assert waits[1].start < first_run.end <= waits[1].end <= second_run.start


def test_a_retry_is_another_span_on_another_replica(collector):
    with serving(engine=Gated) as (service, client, pool):
        [lost_address] = service.addresses("decode")
        [lost] = service.engines("decode")
        result = pool.submit(client.generate, "wait decode")
        assert lost.waiting.wait(120)
        service.add("decode")
        service.engines("decode")[1].gate.set()
        service.remove(lost_address)
        assert result.result().data
        lost.gate.set()
    first, second = collector.named("decode")
    assert first.attributes["error.type"] == "UNAVAILABLE"
    assert second.error is None
    assert [span.attributes["quadtone.run"] for span in (first, second)] == [1, 2]
    assert [span.attributes["quadtone.replica"] for span in (first, second)] == [0, 1]


def test_a_pause_ends_one_span_and_the_resume_begins_another(collector):
    with pausing_server() as (server, paused):
        job = server.grpc.submit("long", steps=40)
        with paused():
            pass
        job.result()
    [job_span] = collector.named("job")
    [output] = collector.children(job_span)
    first, second = [span for span in collector.children(output) if span.name == "denoise"]
    assert first.attributes["quadtone.paused_after_step"] == 5
    assert second.attributes["quadtone.resumed_after_step"] == 5
    assert (first.error, second.error) == (None, None)


def test_a_switch_of_models_and_a_preview_are_inside_their_stages_span(collector):
    models = [fake_model("first"), fake_model("second")]
    with serving(models=models) as (_, client, _):
        client.generate("a", model="first")
        client.generate("a", model="second", previews=1)
    denoise = collector.named("denoise")[-1]
    assert denoise.attributes["quadtone.model"] == "second"
    switch, preview = collector.children(denoise)
    assert switch.name == "switch model"
    assert (preview.name, preview.attributes["quadtone.preview"]) == ("decode", True)


def test_a_job_continues_its_trace_and_keeps_its_callers_id_after_a_restart(
    collector, tmp_path, capsys
):
    headers = {"traceparent": TRACEPARENT, "tracestate": "vendor=a", "x-request-id": "order-7"}
    with serving_http(start=False, state_dir=tmp_path) as server:
        job_id = server.http.post("/v1/jobs", json={"prompt": "a"}, headers=headers).json()["id"]
    with serving(state_dir=tmp_path) as (_, client, _):
        client.job(job_id).result()
        assert client.job(job_id).status().caller_request_id == "order-7"
        until(lambda: client.info().jobs == 0)

    [request] = collector.named("request")
    assert request.attributes["quadtone.request_id"] == job_id
    interrupted, completed = collector.children(request)
    assert interrupted.attributes["quadtone.job_state"] == "queued"
    assert completed.attributes["quadtone.job_state"] == "completed"
    assert completed.attributes["quadtone.caller_request_id"] == "order-7"
    assert completed.trace_state == "vendor=a"
    [output] = collector.children(completed)
    assert names(collector.children(output)) == OUTPUT_PARTS
    assert {span.trace_id for span in collector.spans} == {TRACE_ID}
    lines = [line for line in capsys.readouterr().err.splitlines() if f"{job_id}: 1 ×" in line]
    assert [line.endswith("; x-request-id 'order-7'") for line in lines] == [True]


def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_shutdown(
    collector, monkeypatch, caplog
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    monkeypatch.setattr(recording, "FLUSH_SECONDS", 0.01)
    collector.may_answer.clear()
    with serving() as (_, client, _):
        client.generate("a")
        assert collector.was_called.wait(120)
        assert client.generate("a").data
    assert collector.spans == []
    assert "the collector did not take the last spans" in caplog.text


def test_a_dead_collector_gets_one_line_in_the_log(monkeypatch, caplog):
    exports = threading.Semaphore(0)
    export = recording.http_exporter.OTLPSpanExporter.export

    def counted_export(self, batch):
        result = export(self, batch)
        exports.release()
        return result

    monkeypatch.setattr(recording.http_exporter.OTLPSpanExporter, "export", counted_export)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "api-key=made-up")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    with LocalService() as service, service.client() as client:
        for _ in range(3):
            assert client.generate("a").data
            assert exports.acquire(timeout=120)
    assert caplog.text.count("tracing: Failed to export") == 1
    assert "made-up" not in caplog.text
