"""The spans that are recorded, and OpenTelemetry's SDK, which sends them from its own thread.

A request only notes times and attributes. Its spans are handed to the SDK a moment later, several
at once. That takes far less time than calling the SDK between stages, with the CPU's caches cold.
"""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Mapping
from contextvars import Context
from functools import cached_property
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.grpc.exporter import InvalidCompressionValueException
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...api.config import ConfigError
from ...api.logs import one_line
from .sdk_log import capture_sdk_log
from .settings import TracingSettings
from .spans import FLUSH_SECONDS, Attributes, AttributeValue, Span, Tracer

log = logging.getLogger(__name__)

W3C = TraceContextTextMapPropagator()
HAND_OVER_SECONDS = 0.1


class RecordingSpan(Span):
    """The notes for one span. `parent` is another span, or the headers that may name one."""

    def __init__(
        self,
        tracer: "RecordingTracer",
        name: str,
        parent: "RecordingSpan | Mapping[str, str]",
        attributes: Attributes | None = None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> None:
        self._tracer = tracer
        self._name = name
        self._parent = parent
        self._kind = kind
        self._attributes: dict[str, AttributeValue] = dict(attributes or {})
        self._events: list[tuple[str, Attributes, int]] = []
        self._error: str | None = None
        self._start_ns = time.time_ns()
        self._end_ns = self._start_ns

    def child(self, name: str, attributes: Attributes | None = None) -> Span:
        return RecordingSpan(self._tracer, name, self, attributes)

    def add_finished_child(self, name: str, seconds: float) -> None:
        child = RecordingSpan(self._tracer, name, self)
        child._start_ns -= int(seconds * 1e9)
        child.end()

    def set(self, attributes: Attributes) -> None:
        self._attributes.update(attributes)

    def add_event(self, name: str, attributes: Attributes) -> None:
        self._events.append((name, attributes, time.time_ns()))

    def fail(self, code: str, message: str = "") -> None:
        if code == "CANCELLED":  # which is nobody's error
            self._attributes["quadtone.cancelled"] = True
            return
        self._attributes["error.type"] = code
        self._error = code
        if message and self._tracer.log_prompts:  # a library's error may quote the prompt
            self._error = message

    def context_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        W3C.inject(headers, trace.set_span_in_context(self._sdk_span))
        return headers

    def end(self) -> None:
        self._end_ns = time.time_ns()
        self._tracer.hand_over_soon(self)

    def hand_over(self) -> None:
        """Give the SDK this span, which has ended."""
        span = self._sdk_span
        span.set_attributes(self._attributes)
        for name, attributes, time_ns in self._events:
            span.add_event(name, attributes, time_ns)
        if self._error is not None:
            span.set_status(trace.StatusCode.ERROR, self._error)
        span.end(self._end_ns)

    @cached_property
    def _sdk_span(self) -> trace.Span:
        """The SDK's span, which has the ids. A child needs those before this one has ended."""
        if isinstance(self._parent, RecordingSpan):
            context = trace.set_span_in_context(self._parent._sdk_span)
        else:
            context = W3C.extract(self._parent)
        sdk_tracer = self._tracer.sdk_tracer
        return sdk_tracer.start_span(self._name, context, self._kind, start_time=self._start_ns)


class RecordingTracer(Tracer):
    """A tracer with a provider of its own. The process's global provider is left alone."""

    is_on = True

    def __init__(self, settings: TracingSettings, log_prompts: bool) -> None:
        capture_sdk_log()
        self.log_prompts = log_prompts
        self._provider = _make_provider(settings)
        self.sdk_tracer = self._provider.get_tracer("quadtone")
        self._ended: list[RecordingSpan] = []  # those that the SDK has yet to get
        self._loop = asyncio.get_running_loop()

    def request_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        return RecordingSpan(self, "request", headers, attributes, trace.SpanKind.SERVER)

    def job_span(self, headers: Mapping[str, str], attributes: Attributes) -> Span:
        return RecordingSpan(self, "job", headers, attributes, trace.SpanKind.CONSUMER)

    def hand_over_soon(self, span: RecordingSpan) -> None:
        if not self._ended:
            # An empty context, or the SDK's warnings would be logged with this caller's id.
            self._loop.call_later(HAND_OVER_SECONDS, self._hand_over, context=Context())
        self._ended.append(span)

    async def close(self) -> None:
        self._hand_over()
        # The SDK waits 30 s for a dead collector. A daemon thread can be left behind.
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("tracing: the collector did not take the last spans")

    def _hand_over(self) -> None:
        spans = self._ended
        self._ended = []
        for span in spans:
            span.hand_over()


def _make_provider(settings: TracingSettings) -> TracerProvider:
    """Set up the SDK, or raise ConfigError if it refuses one of the variables that it reads."""
    try:
        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for name in settings.exporters:
            exporter = _exporter(name, settings.protocol)
            provider.add_span_processor(BatchSpanProcessor(exporter))
    except (ValueError, InvalidCompressionValueException) as error:
        cause = one_line(str(error), 200)
        raise ConfigError(f"the OTEL_ variables cannot be used: {cause}") from None
    return provider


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
