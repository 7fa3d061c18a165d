"""The metadata that ties a call to the calling program's own trace and request id."""

import sys

from ..api.request_ids import REQUEST_ID_HEADER, clean_caller_id


def origin_metadata(caller_request_id: str | None) -> tuple[tuple[str, str], ...]:
    """Return `x-request-id`, and the W3C headers of the current span if there is one."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:  # a program that has not imported it has no span
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    if caller_request_id:
        headers[REQUEST_ID_HEADER] = clean_caller_id(caller_request_id)
    return tuple(headers.items())
