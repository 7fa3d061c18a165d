"""OpenAI's images API. Its requests are not jobs: each ends when its connection does."""

import json
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from tempfile import SpooledTemporaryFile

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ...api.errors import InvalidRequest
from ...api.events import Finished
from ...api.model_info import ModelInfo
from ...api.options import STILL_FORMATS, media_type
from ...api.picture_sizes import output_size
from ...api.request import has_files
from ...api.seeds import seed_from_field
from ...protos.v1.api_pb2 import GenerateRequest, Preview, Progress
from ...protos.wire import CHUNK
from ..generation import Generation
from ..keys import Caller
from ..service import Service
from .file_reply import file_reply
from .reply import EVENT_STREAM, Reply, ResponseWriter, as_base64
from .translate import OPENAPI_BODY, ParsedRequest, read_request

MAX_BODY_BYTES_IN_MEMORY = 8 << 20  # a larger response is gathered on the disk
# OpenAI's clients require this of a finished picture's event. Quadtone counts no tokens.
NO_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


class Image(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int
    timings: dict[str, float]
    cached_steps: int
    revised_prompt: str | None = None


class Images(BaseModel):
    created: int
    model: str
    size: str
    output_format: str
    data: list[Image]


def image_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/images", tags=["images"])
    responses: dict[int | str, dict[str, object]] = {
        200: {"model": Images, "content": {EVENT_STREAM: {}}}
    }

    @routes.post("/generations", openapi_extra=OPENAPI_BODY, responses=responses)
    async def generate_images(http: Request) -> Reply:
        parsed = await read_request(http, service)
        return _reply(service, parsed, http.state.caller, "image_generation")

    @routes.post("/edits", openapi_extra=OPENAPI_BODY, responses=responses)
    async def edit_images(http: Request) -> Reply:
        parsed = await read_request(http, service)
        if not has_files(parsed.request):
            raise InvalidRequest("image is missing")
        return _reply(service, parsed, http.state.caller, "image_edit")

    return routes


def _reply(service: Service, parsed: ParsedRequest, caller: Caller, event_prefix: str) -> Reply:
    parsed.refuse_job_fields()
    _ask_for_still_picture(parsed.request, parsed.model.info)
    if parsed.response_format == "file":
        return file_reply(service, parsed, caller)
    responder = _Responder(service, parsed, caller)
    if parsed.stream:
        return Reply(partial(responder.write_events, event_prefix))
    parsed.request.ClearField("previews")  # nobody would see them
    return Reply(responder.write_json)


def _ask_for_still_picture(request: GenerateRequest, model: ModelInfo) -> None:
    """Set the request's format to a picture's, and have a video model make a single frame."""
    if "png" not in model.formats:
        raise InvalidRequest(f"this {model.family} model makes only video; post to /v1/videos")
    if not request.format:
        request.format = "png"
    if request.format not in STILL_FORMATS:
        raise InvalidRequest(
            f"format '{request.format:.60}' is not one of {', '.join(STILL_FORMATS)}"
        )
    if "frames" in model.fields and not request.HasField("frames"):
        request.frames = 1


@dataclass(frozen=True)
class _Responder:
    """Runs one request, and writes its pictures as one JSON object or as a stream of events."""

    service: Service
    parsed: ParsedRequest
    caller: Caller

    async def write_json(self, writer: ResponseWriter) -> None:
        """Gather the whole body and then send it: the status is known only at the last picture."""
        async with self.service.generate(self.parsed.request, self.caller) as generation:
            with SpooledTemporaryFile(MAX_BODY_BYTES_IN_MEMORY) as body:
                # There may be 256 pictures, so each is written into the open `data` list in turn.
                envelope = {"created": int(time.time()), **self._describe(generation), "data": []}
                body.write(json.dumps(envelope).removesuffix("]}").encode())
                as_url = self.parsed.response_format == "url"
                async for event in generation:
                    if not isinstance(event, Finished):
                        continue
                    if event.output.index > 0:
                        body.write(b",")
                    body.write(json.dumps(_image(event, as_url)).encode())
                body.write(b"]}")

                size = body.tell()
                headers = {"x-request-id": generation.name, "content-length": str(size)}
                await writer.begin("application/json", headers)
                body.seek(0)
                while body.tell() < size:
                    await writer.write(body.read(CHUNK))

    async def write_events(self, prefix: str, writer: ResponseWriter) -> None:
        """Send an event for each preview and each picture.

        Progress goes as comments, because OpenAI's clients expect a picture in every event.
        """
        previews_sent: Counter[int] = Counter()  # by the output's index
        async with self.service.generate(self.parsed.request, self.caller) as generation:
            await writer.begin(EVENT_STREAM, {"x-request-id": generation.name})
            async for event in generation:
                if isinstance(event, Finished):
                    values = self._event_values(generation, event.output.index)
                    values.update(_image(event, as_url=False))
                    values["usage"] = NO_USAGE
                    await writer.event(f"{prefix}.completed", values)
                elif isinstance(event, Preview):
                    values = self._event_values(generation, event.index)
                    values["partial_image_index"] = previews_sent[event.index]
                    values["output_format"] = "jpeg"
                    values["b64_json"] = as_base64(event.data)
                    await writer.event(f"{prefix}.partial_image", values)
                    previews_sent[event.index] += 1
                else:
                    await writer.comment(_progress_comment(event))

    def _describe(self, generation: Generation) -> dict[str, object]:
        """The fields that all of the request's pictures share."""
        width, height = output_size(generation.request)
        return {
            "model": self.parsed.model.name,
            "size": f"{width}x{height}",
            "output_format": generation.request.format,
        }

    def _event_values(self, generation: Generation, index: int) -> dict[str, object]:
        """The fields that every event has."""
        return {
            "created_at": int(time.time()),
            "background": generation.request.background or "auto",
            "quality": "auto",
            **self._describe(generation),
            "index": index,
        }


def _image(finished: Finished, as_url: bool) -> dict[str, object]:
    """Describe a finished picture, with the fields of `Image`."""
    output = finished.output
    image: dict[str, object] = {}
    if as_url:
        image["url"] = f"data:{media_type(output.format)};base64,{as_base64(finished.data)}"
    else:
        image["b64_json"] = as_base64(finished.data)
    image["seed"] = seed_from_field(output.seed)
    image["timings"] = dict(output.timings)
    image["cached_steps"] = output.cached_steps
    if output.HasField("revised_prompt"):
        image["revised_prompt"] = output.revised_prompt
    return image


def _progress_comment(progress: Progress) -> str:
    """Describe progress in a few words, such as "encode", "denoise 4/40" or "paused 5/40"."""
    if progress.steps:
        return f"{progress.stage} {progress.step}/{progress.steps}"
    return progress.stage
