"""The routes under /v1/jobs, for any model and format. A job is gRPC's `Job` message, as JSON."""

from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Request
from pydantic import AfterValidator
from starlette.responses import FileResponse

from ...api.messages import plain
from ...api.options import media_type
from ...protos.v1.api_pb2 import Preview
from ..jobs.queue import DEFAULT_PAGE_SIZE, Jobs
from ..jobs.store import Listing
from ..jobs.submission import Submission
from ..keys import Caller
from ..service import Service
from .reply import EVENT_STREAM, Reply, ResponseWriter, as_base64
from .translate import OPENAPI_BODY, ParsedRequest, read_request


def _as_sent(header: str) -> str:
    """A header's bytes arrive as Latin-1, but most clients send UTF-8, as gRPC does."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeDecodeError:
        return header


IdempotencyKey = Annotated[
    str,
    Header(description="The same request with the same key gives the same job."),
    AfterValidator(_as_sent),
]


def job_routes(service: Service, jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix="/v1/jobs", tags=["jobs"])

    @routes.post("", openapi_extra=OPENAPI_BODY)
    async def submit_job(http: Request, idempotency_key: IdempotencyKey = "") -> dict[str, object]:
        parsed = await read_request(http, service)
        job = await jobs.submit(
            parsed.request, http.state.caller, submission_of(parsed, idempotency_key)
        )
        return plain(job)

    @routes.get("")
    async def list_jobs(
        http: Request, limit: int = DEFAULT_PAGE_SIZE, after: str = "", state: str | None = None
    ) -> dict[str, object]:
        page, has_more = await jobs.page(http.state.caller, Listing(limit, after, state=state))
        return {"jobs": plain(page), "has_more": has_more}

    @routes.get("/{id}")
    async def get_job(http: Request, id: str) -> dict[str, object]:
        return plain(await jobs.describe(id, http.state.caller))

    @routes.get("/{id}/events", response_class=Reply, status_code=200)
    async def watch_job(http: Request, id: str) -> Reply:
        """Server-sent events: `job`; `progress`, `preview` and `output`; and `job` at its end."""

        async def produce(writer: ResponseWriter) -> None:
            async with aclosing(jobs.watch(id, http.state.caller)) as events:
                async for event in events:
                    # The stream begins only with an event, so that an unknown job gets a 404.
                    if writer.media_type is None:
                        await writer.begin(EVENT_STREAM, {})
                    values = plain(event)
                    if isinstance(event, Preview):
                        values["data"] = as_base64(event.data)
                    await writer.event(event.DESCRIPTOR.name.lower(), values)

        return Reply(produce)

    @routes.get("/{id}/content", response_class=FileResponse)
    async def fetch_job(http: Request, id: str, index: int = 0) -> FileResponse:
        return await output_file(jobs, id, index, http.state.caller)

    @routes.post("/{id}/cancel")
    async def cancel_job(http: Request, id: str) -> dict[str, object]:
        return plain(await jobs.cancel(id, http.state.caller))

    @routes.delete("/{id}")
    async def delete_job(http: Request, id: str) -> dict[str, object]:
        await jobs.delete(id, http.state.caller)
        return {"id": id, "deleted": True}

    return routes


def submission_of(parsed: ParsedRequest, idempotency_key: str) -> Submission:
    return Submission(idempotency_key, parsed.callback_url, parsed.metadata)


async def output_file(jobs: Jobs, id: str, index: int, caller: Caller) -> FileResponse:
    """Answer with the file of one of a job's outputs."""
    job, output = await jobs.output(id, index, caller)
    path = await jobs.checked_path(job, output, caller)
    name = f"{job.id}-{path.name}"
    return FileResponse(path, media_type=media_type(output.format), filename=name)
