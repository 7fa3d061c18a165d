"""The spans that are recorded, by OpenTelemetry's SDK. A thread of the SDK's sends them."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .sdk_log import capture_sdk_log
from .settings import TracingSettings
from .spans import FLUSH_SECONDS, Attributes, Span, Tracer

log = logging.getLogger(__name__)

W3C = TraceContextTextMapPropagator()


class RecordingSpan(Span):
    """One of the SDK's spans. Whatever is added after its end is dropped."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span, log_prompts: bool) -> None:
        self._tracer = tracer
        self._span = span
        self._log_prompts = log_prompts

    def child(self, name: str, attributes: Attributes | None = None) -> Span:
        parent = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(name, parent, attributes=attributes)
        return RecordingSpan(self._tracer, span, self._log_prompts)

    def add_finished_child(self, name: str, seconds: float) -> None:
        parent = trace.set_span_in_context(self._span)
        start_time = time.time_ns() - int(seconds * 1e9)
        self._tracer.start_span(name, parent, start_time=start_time).end()

    def set(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes)

    def add_event(self, name: str, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.add_event(name, attributes)

    def fail(self, code: str, message: str = "") -> None:
        if not self._span.is_recording():
            return
        if code == "CANCELLED":  # which is nobody's error
            self._span.set_attribute("quadtone.cancelled", True)
            return
        self._span.set_attribute("error.type", code)
        if not self._log_prompts:  # a library's error may quote the prompt
            message = code
        self._span.set_status(trace.StatusCode.ERROR, message)

    def context_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        W3C.inject(headers, trace.set_span_in_context(self._span))
        return headers

    def end(self) -> None:
        self._span.end()


class RecordingTracer(Tracer):
    """A tracer with a provider of its own. The process's global provider is left alone."""

    is_on = True

    def __init__(self, settings: TracingSettings, log_prompts: bool) -> None:
        capture_sdk_log()
        self._log_prompts = log_prompts
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for name in settings.exporters:
            exporter = _exporter(name, settings.protocol)
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("quadtone")

    def request_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        return self._start("request", trace.SpanKind.SERVER, headers, attributes)

    def job_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        return self._start("job", trace.SpanKind.CONSUMER, headers, attributes)

    async def close(self) -> None:
        # The SDK waits 30 s for a dead collector. A daemon thread can be left behind.
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("tracing: the collector did not take the last spans")

    def _start(
        self, name: str, kind: trace.SpanKind, headers: Mapping[str, str], attributes: Attributes
    ) -> Span:
        span = self._tracer.start_span(name, W3C.extract(headers), kind, attributes)
        return RecordingSpan(self._tracer, span, self._log_prompts)


def _resource() -> Resource:
    """Describe this service. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win."""
    defaults = {"service.name": "quadtone", "service.version": version("quadtone")}
    given = OTELResourceDetector().detect().attributes
    return Resource.create({**defaults, **given})


def _exporter(name: str, protocol: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter(out=sys.stderr)  # standard output is for a command's results
    if protocol == "grpc":
        return grpc_exporter.OTLPSpanExporter()
    return http_exporter.OTLPSpanExporter()
