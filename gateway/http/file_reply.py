"""Answers a request with its output's file as the whole body, as vLLM-Omni can."""

from functools import partial
from urllib.parse import quote

from ...api.errors import InvalidRequest
from ...api.events import Finished
from ...api.options import media_type
from ...api.seeds import seed_from_field
from ..keys import Caller
from ..service import Service
from .reply import Reply, ResponseWriter
from .translate import ParsedRequest


def file_reply(service: Service, parsed: ParsedRequest, caller: Caller) -> Reply:
    """Run a request for one output. It is not a job, so it ends when its connection does."""
    request = parsed.request
    if request.count > 1:
        raise InvalidRequest(f"count is {request.count}, and this response holds one file")
    if parsed.stream:
        raise InvalidRequest("stream cannot be used where the response is a file")
    request.ClearField("previews")  # nobody would see them
    return Reply(partial(_write_file, service, parsed, caller))


async def _write_file(
    service: Service, parsed: ParsedRequest, caller: Caller, writer: ResponseWriter
) -> None:
    async with service.generate(parsed.request, caller) as generation:
        async for event in generation:
            if not isinstance(event, Finished):
                continue
            headers = {
                "content-length": str(len(event.data)),
                "x-request-id": generation.name,
                "x-model": quote(parsed.model.name),
                "x-seed": str(seed_from_field(event.output.seed)),
                "x-inference-time-s": f"{event.output.timings['total']:.3f}",
            }
            await writer.begin(media_type(parsed.request.format), headers)
            await writer.write(event.data)
