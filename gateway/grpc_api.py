"""The service over gRPC."""

import asyncio
from collections.abc import Iterator
from typing import Any

from grpc import StatusCode

from ..api.errors import ClientStalled, GaveUp, ServiceError, StageFailed
from ..api.events import Event, Finished
from ..protos.v1.api_pb2 import GenerateRequest, GenerateResponse, InfoRequest, InfoResponse
from ..protos.v1.api_pb2_grpc import QuadtoneServiceServicer
from ..protos.wire import chunks
from .service import Service

LONGEST_MESSAGE = 1500  # an error travels in a header, which must be small


class GrpcApi(QuadtoneServiceServicer):
    """Turns events into messages, and errors into statuses."""

    def __init__(self, service: Service, send_timeout: float) -> None:
        self._service, self._send_timeout = service, send_timeout

    async def Info(self, request: InfoRequest, context: Any) -> InfoResponse:
        return self._service.info()

    async def Generate(self, request: GenerateRequest, context: Any) -> None:
        try:
            async with self._service.generate(request) as events:
                async for event in events:
                    await self._send(event, context)
        except ServiceError as error:
            await _abort(error, context)

    async def _send(self, event: Event, context: Any) -> None:
        for message in _messages(event):
            try:
                async with asyncio.timeout(self._send_timeout):
                    await context.write(message)
            except TimeoutError:
                raise ClientStalled("the client stopped reading") from None


def _messages(event: Event) -> Iterator[GenerateResponse]:
    if isinstance(event, Finished):
        yield GenerateResponse(output=event.output)
        yield from (GenerateResponse(chunk=chunk) for chunk in chunks(event.data))
    else:
        yield GenerateResponse(progress=event)


async def _abort(error: ServiceError, context: Any) -> None:
    in_log = f" (request {error.request_id})" if isinstance(error, StageFailed | GaveUp) else ""
    await context.abort(StatusCode[error.code], str(error)[:LONGEST_MESSAGE] + in_log)
