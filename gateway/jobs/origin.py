"""Carries the caller's request id and trace from a job's submission to its run."""

from collections.abc import Awaitable, Callable

from ...api.request_ids import current_caller_id, using_caller_id
from ...protos.v1.api_pb2 import Job
from ..tracing.spans import Tracer, current_span
from .live import LiveJob


def record_origin(job: Job) -> None:
    """Write into a new job where the current call comes from, and name the job on its span."""
    span = current_span()
    span.set({"quadtone.request_id": job.id})
    headers = span.context_headers()
    if "traceparent" in headers:
        job.traceparent = headers["traceparent"]
    if "tracestate" in headers:
        job.tracestate = headers["tracestate"]
    if current_caller_id():
        job.caller_request_id = current_caller_id()


async def run_with_origin(
    run: Callable[[LiveJob], Awaitable[None]], live: LiveJob, tracer: Tracer
) -> None:
    """Run a job in the trace of its submission, and with its caller's id in the log."""
    job = live.job
    headers = {"traceparent": job.traceparent, "tracestate": job.tracestate}
    attributes = {"quadtone.request_id": job.id}
    if job.caller_request_id:
        attributes["quadtone.caller_request_id"] = job.caller_request_id
    with using_caller_id(job.caller_request_id), tracer.job_span(headers, attributes) as span:
        try:
            await run(live)
        finally:
            span.set({"quadtone.job_state": live.job.state})
            if live.job.error_code:
                span.fail(live.job.error_code, live.job.error)
