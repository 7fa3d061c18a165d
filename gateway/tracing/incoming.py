"""What a call's headers say of where it comes from. HTTP and gRPC have the same ones."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ...api.request_ids import REQUEST_ID_HEADER, clean_caller_id
from .spans import Attributes, Span, Tracer

CONTEXT_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Origin:
    """The caller's own id for a call, and its W3C trace context."""

    caller_id: str
    context_headers: dict[str, str]

    @classmethod
    def from_headers(cls, headers: Iterable[tuple[str, str]]) -> Self:
        """Repeated headers are joined, as in HTTP. Two `traceparent`s make a malformed one."""
        values = defaultdict(list)
        for name, value in headers:
            values[name].append(value)
        caller_id = clean_caller_id(",".join(values[REQUEST_ID_HEADER]))
        context_headers = {}
        for name in CONTEXT_HEADERS:
            if name in values:
                context_headers[name] = ",".join(values[name])
        return cls(caller_id, context_headers)

    def request_span(self, tracer: Tracer, attributes: Attributes) -> Span:
        """Start the call's span, in the caller's trace if it has one."""
        if self.caller_id:
            attributes = {**attributes, "quadtone.caller_request_id": self.caller_id}
        return tracer.request_span(self.context_headers, attributes)
