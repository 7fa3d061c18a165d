"""An OTLP receiver on loopback, which decodes spans with OpenTelemetry's own messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER_SPAN_ID = "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"
# The children of an `output` span, in order, when nothing goes wrong.
OUTPUT_PARTS = ["queue", "encode", "denoise", "decode"]


@dataclass
class ReceivedSpan:
    name: str
    trace_id: str
    id: str
    parent_id: str
    trace_state: str
    start: int
    end: int
    attributes: dict
    resource: dict
    error: str | None  # the status's message, if the status is an error


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.url = ""
        self.spans = []
        self.headers = {}  # of the latest export
        self.received = b""
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.was_called = threading.Event()

    def Export(self, request, context):
        self.add(request, dict(context.invocation_metadata()))
        return otlp.ExportTraceServiceResponse()

    def add(self, request, headers):
        self.was_called.set()
        self.may_answer.wait()
        self.headers = headers
        self.received += request.SerializeToString()
        for group in request.resource_spans:
            for scope in group.scope_spans:
                self.spans += [_decode(span, group.resource) for span in scope.spans]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def children(self, parent):
        """In order, and without the waits for a replica, which have a span only if they last."""
        children = [span for span in self.spans if span.parent_id == parent.id]
        children = [span for span in children if not span.name.startswith("wait for")]
        assert all(span.trace_id == parent.trace_id for span in children)
        return sorted(children, key=lambda span: span.start)


def _decode(span, resource):
    error = None
    if span.status.code == Status.STATUS_CODE_ERROR:
        error = span.status.message
    return ReceivedSpan(
        name=span.name,
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent_id=span.parent_span_id.hex(),
        trace_state=span.trace_state,
        start=span.start_time_unix_nano,
        end=span.end_time_unix_nano,
        attributes={pair.key: _plain(pair.value) for pair in span.attributes},
        resource={pair.key: _plain(pair.value) for pair in resource.attributes},
        error=error,
    )


def _plain(value):
    if value.HasField("array_value"):
        return [_plain(item) for item in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


@contextmanager
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.add(otlp.ExportTraceServiceRequest.FromString(body), dict(self.headers))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            collector.may_answer.set()
            server.shutdown()


@contextmanager
def grpc_collector():
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(0).wait()
