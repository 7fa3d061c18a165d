"""OpenAI's videos API. A video is a job that makes an MP4, unless its caller waits for it."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.responses import FileResponse

from ...api.errors import InvalidRequest, NotFound
from ...api.model_info import ModelInfo
from ...api.options import DECODE, media_type
from ...api.seeds import seed_from_field
from ...protos.v1.api_pb2 import GenerateRequest, Job
from ..jobs.queue import DEFAULT_PAGE_SIZE, Jobs
from ..jobs.store import Listing
from ..service import Service
from .file_reply import file_reply
from .jobs import IdempotencyKey, output_file, submission_of
from .reply import Reply
from .translate import OPENAPI_BODY, read_request

# The states of a job for which OpenAI has another word. A paused job is still "running".
OPENAI_STATUSES = {"running": "in_progress", "cancelled": "failed"}
POLL_AFTER_MS = 500


class VideoError(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    id: str
    object: Literal["video"] = "video"
    status: str
    progress: int
    model: str
    prompt: str
    revised_prompt: str | None
    seed: int
    size: str
    seconds: str
    created_at: int
    completed_at: int | None
    expires_at: int | None
    error: VideoError | None
    metadata: dict[str, str]
    url: str | None  # a signed link, on a server that has --results


class Videos(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


def video_routes(service: Service, jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix="/v1/videos", tags=["videos"])

    def as_video(http: Request, job: Job) -> Video:
        try:
            frame_rate = service.models.find(job.model, http.state.caller).info.frame_rate
        except NotFound:  # a job outlives its model
            frame_rate = None
        return _as_video(job, frame_rate)

    async def find_video(http: Request, id: str) -> Job:
        job = await jobs.get(id, http.state.caller)
        if job.request.format != "mp4":
            raise NotFound(f"job {id} is not a video; see /v1/jobs/{id}")
        return job

    @routes.post("", openapi_extra=OPENAPI_BODY)
    async def create_video(http: Request, idempotency_key: IdempotencyKey = "") -> Video:
        parsed = await read_request(http, service)
        _ask_for_video(parsed.request, parsed.model.info)
        job = await jobs.submit(
            parsed.request, http.state.caller, submission_of(parsed, idempotency_key)
        )
        return _as_video(job, parsed.model.info.frame_rate)

    @routes.post(
        "/sync",
        openapi_extra=OPENAPI_BODY,
        response_class=Response,
        responses={200: {"content": {media_type("mp4"): {}}}},
    )
    async def create_video_and_wait(http: Request) -> Reply:
        """Make one video, and answer with its file. It is not stored."""
        parsed = await read_request(http, service)
        parsed.refuse_job_fields()
        _ask_for_video(parsed.request, parsed.model.info)
        return file_reply(service, parsed, http.state.caller)

    @routes.get("")
    async def list_videos(
        http: Request,
        limit: int = DEFAULT_PAGE_SIZE,
        after: str = "",
        order: Literal["asc", "desc"] = "desc",
    ) -> Videos:
        listing = Listing(limit, after, oldest_first=order == "asc", format="mp4")
        page, has_more = await jobs.page(http.state.caller, listing)
        if not page:
            return Videos(data=[], first_id=None, last_id=None, has_more=has_more)
        videos = [as_video(http, job) for job in page]
        return Videos(data=videos, first_id=page[0].id, last_id=page[-1].id, has_more=has_more)

    @routes.get("/{id}")
    async def get_video(http: Request, response: Response, id: str) -> Video:
        response.headers["openai-poll-after-ms"] = str(POLL_AFTER_MS)
        job = await find_video(http, id)
        return as_video(http, await jobs.with_links(job))

    @routes.get("/{id}/content", response_class=FileResponse)
    async def download_video(
        http: Request, id: str, variant: Literal["video"] = "video", index: int = 0
    ) -> FileResponse:
        await find_video(http, id)
        return await output_file(jobs, id, index, http.state.caller)

    @routes.delete("/{id}")
    async def delete_video(http: Request, id: str) -> Deleted:
        """Delete a video. If it is still being made, it is cancelled first."""
        await find_video(http, id)
        await jobs.delete(id, http.state.caller)
        return Deleted(id=id)

    return routes


def _ask_for_video(request: GenerateRequest, model: ModelInfo) -> None:
    """Set the request's format to MP4."""
    if "mp4" not in model.formats:
        raise InvalidRequest(
            f"this {model.family} model makes no video; post to /v1/images/generations"
        )
    if request.format not in ("", "mp4"):
        raise InvalidRequest("format must be mp4 here; /v1/jobs takes the others")
    request.format = "mp4"


def _as_video(job: Job, frame_rate: int | None) -> Video:
    request = job.request
    seconds = ""
    if frame_rate:
        seconds = f"{request.frames / frame_rate:.3g}"
    error = None
    if job.error_code:
        error = VideoError(code=job.error_code, message=job.error)
    revised_prompt = None
    url = None
    if job.outputs:
        url = job.outputs[0].url or None
        revised_prompt = job.outputs[0].revised_prompt or None
    return Video(
        id=job.id,
        status=OPENAI_STATUSES.get(job.state, job.state),
        progress=_percent_done(job),
        model=job.model,
        prompt=request.prompt,
        revised_prompt=revised_prompt,
        seed=seed_from_field(request.seed),
        size=f"{request.width}x{request.height}",
        seconds=seconds,
        created_at=int(job.created_at),
        completed_at=int(job.ended_at) or None,
        expires_at=int(job.expires_at) or None,
        error=error,
        metadata=dict(job.metadata),
        url=url,
    )


def _percent_done(job: Job) -> int:
    """The share of the job's steps that are done. It is 100 only once the job has completed."""
    if job.state == "completed":
        return 100
    progress = job.progress
    outputs_done: float = len(job.outputs)
    if progress.stage == DECODE:
        outputs_done += 1
    elif progress.steps:  # denoising, or paused with the steps that it has done
        outputs_done += progress.step / progress.steps
    return min(99, int(100 * outputs_done / job.request.count))
