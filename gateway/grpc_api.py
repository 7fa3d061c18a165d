"""The gRPC transport: the RPCs of `protos/v1/api.proto`, as calls of the service and the jobs."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from ..api.errors import (
    ClientGone,
    ClientStalled,
    GaveUp,
    InvalidRequest,
    ServiceError,
    StageFailed,
)
from ..api.events import Finished
from ..api.request_ids import id_headers, using_caller_id
from ..protos.v1 import api_pb2 as pb
from ..protos.wire import chunks
from .admin import Admin
from .credentials import Credentials
from .jobs.queue import DEFAULT_PAGE_SIZE, Jobs
from .jobs.store import Listing
from .jobs.submission import Submission
from .keys import Caller
from .loras.manager import LARGEST_PAGE, LoraManager
from .loras.upload import receive_declared
from .service import Service
from .tracing.incoming import Origin
from .tracing.spans import Span
from .uploads import UploadDeadline

SERVICE = pb.DESCRIPTOR.services_by_name["QuadtoneService"]
METHODS_THAT_ASK_FOR_OUTPUTS = ("Generate", "SubmitJob")
M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class Call:
    """One RPC in progress: who made it, and the stream on which to answer."""

    caller: Caller
    context: grpc.aio.ServicerContext
    timeout: float  # seconds that the client may take to read a message

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                await self.context.write(message.SerializeToString())
        except TimeoutError:
            raise ClientStalled("the client stopped reading") from None
        except grpc.aio.InternalError:
            raise ClientGone("the client hung up") from None


class GrpcApi:
    """Turns the service's events into messages, and its errors into statuses.

    Every RPC enters at `_serve`, which calls the method that has the RPC's name.
    """

    def __init__(
        self,
        service: Service,
        jobs: Jobs,
        admin: Admin,
        loras: LoraManager,
        credentials: Credentials,
        timeout: float,
    ) -> None:
        self._service = service
        self._jobs = jobs
        self._admin = admin
        self._loras = loras
        self._credentials = credentials
        self._timeout = timeout

    def handler(self) -> grpc.GenericRpcHandler:
        """Register every RPC as a stream in both directions, which looks the same on the wire.

        gRPC then leaves it to us to read the request, so the token is checked before any upload.
        """
        handlers = {}
        for method in SERVICE.methods:
            serve = partial(self._serve, method)
            handlers[method.name] = grpc.stream_stream_rpc_method_handler(serve)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def Info(self, request: pb.InfoRequest, call: Call) -> None:
        await call.send(self._service.info(call.caller, request.model))

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> None:
        async with self._service.generate(request, call.caller) as events:
            async for event in events:
                if isinstance(event, Finished):
                    await call.send(pb.GenerateResponse(output=event.output))
                    for chunk in chunks(event.data):
                        await call.send(pb.GenerateResponse(chunk=chunk))
                elif isinstance(event, pb.Preview):
                    await call.send(pb.GenerateResponse(preview=event))
                else:
                    await call.send(pb.GenerateResponse(progress=event))

    async def SubmitJob(self, request: pb.SubmitJobRequest, call: Call) -> None:
        submission = Submission(request.idempotency_key, request.callback_url, request.metadata)
        job = await self._jobs.submit(request.request, call.caller, submission)
        await call.send(pb.SubmitJobResponse(job=job))

    async def GetJob(self, request: pb.GetJobRequest, call: Call) -> None:
        job = await self._jobs.describe(request.id, call.caller)
        await call.send(pb.GetJobResponse(job=job))

    async def WatchJob(self, request: pb.WatchJobRequest, call: Call) -> None:
        async with aclosing(self._jobs.watch(request.id, call.caller)) as events:
            async for event in events:
                if isinstance(event, pb.Job):
                    await call.send(pb.WatchJobResponse(job=event))
                elif isinstance(event, pb.Preview):
                    await call.send(pb.WatchJobResponse(preview=event))
                elif isinstance(event, pb.Output):
                    await call.send(pb.WatchJobResponse(finished=event))
                else:
                    await call.send(pb.WatchJobResponse(progress=event))

    async def FetchJob(self, request: pb.FetchJobRequest, call: Call) -> None:
        if request.HasField("index"):
            job, output = await self._jobs.output(request.id, request.index, call.caller)
            outputs = [output]
        else:
            job = await self._jobs.completed(request.id, call.caller)
            outputs = list(job.outputs)
        for output in outputs:
            path = await self._jobs.checked_path(job, output, call.caller)
            await call.send(pb.FetchJobResponse(output=output))
            async with aclosing(self._jobs.read(path)) as pieces:
                async for chunk in pieces:
                    await call.send(pb.FetchJobResponse(chunk=chunk))

    async def CancelJob(self, request: pb.CancelJobRequest, call: Call) -> None:
        job = await self._jobs.cancel(request.id, call.caller)
        await call.send(pb.CancelJobResponse(job=job))

    async def DeleteJob(self, request: pb.DeleteJobRequest, call: Call) -> None:
        await self._jobs.delete(request.id, call.caller)
        await call.send(pb.DeleteJobResponse())

    async def ListJobs(self, request: pb.ListJobsRequest, call: Call) -> None:
        limit = DEFAULT_PAGE_SIZE
        if request.HasField("limit"):
            limit = request.limit
        listing = Listing(limit, request.after, state=request.state)
        jobs, has_more = await self._jobs.page(call.caller, listing)
        await call.send(pb.ListJobsResponse(jobs=jobs, has_more=has_more))

    async def Scale(self, request: pb.ScaleRequest, call: Call) -> None:
        replicas = await self._admin.scale(request.replicas, call.caller)
        await call.send(pb.ScaleResponse(replicas=replicas))

    async def AddLora(self, request: pb.AddLoraRequest, call: Call) -> None:
        """The first message describes the adapter, and those that follow carry its files."""

        async def read_chunks() -> AsyncIterator[bytes]:
            deadline = UploadDeadline(self._timeout)
            while True:
                data = await _receive(call.context.read, deadline)
                if data is None:
                    return
                yield _parse(pb.AddLoraRequest, data).chunk

        lora = request.lora
        model = self._service.models.find(lora.model, call.caller)
        receive = partial(receive_declared, lora.files, read_chunks())
        await call.send(await self._loras.add(lora.name, model, lora.owner, receive, call.caller))

    async def RemoveLora(self, request: pb.RemoveLoraRequest, call: Call) -> None:
        model = self._service.models.find(request.model, call.caller)
        await call.send(await self._loras.remove(request.name, model, request.owner, call.caller))

    async def ListLoras(self, request: pb.ListLorasRequest, call: Call) -> None:
        model = self._service.models.find(request.model, call.caller)
        limit = LARGEST_PAGE
        if request.HasField("limit"):
            limit = request.limit
        page = await self._loras.page(model, request.owner, request.after, limit, call.caller)
        await call.send(page)

    async def GetLora(self, request: pb.GetLoraRequest, call: Call) -> None:
        model = self._service.models.find(request.model, call.caller)
        lora = await self._loras.get(request.name, model, request.owner, call.caller)
        await call.send(pb.GetLoraResponse(lora=lora))

    async def FetchLora(self, request: pb.FetchLoraRequest, call: Call) -> None:
        model = self._service.models.find(request.model, call.caller)
        with self._loras.downloading(request.name, model, request.owner, call.caller) as stored:
            lora = await stored.read_description()
            lora.model = model.name
            await call.send(pb.FetchLoraResponse(lora=lora))
            async with aclosing(stored.read()) as pieces:
                async for chunk in pieces:
                    await call.send(pb.FetchLoraResponse(chunk=chunk))

    async def _serve(
        self, method: MethodDescriptor, _: AsyncIterator[bytes], context: grpc.aio.ServicerContext
    ) -> None:
        """Authenticate an RPC, run it, and set its status."""
        origin = Origin.from_headers(context.invocation_metadata())
        _set_id_trailers(context, None, origin)
        try:
            metadata = dict(context.invocation_metadata())
            caller = self._credentials.authenticate(metadata.get("authorization", ""))
            with using_caller_id(origin.caller_id), self._span(method, origin):
                await self._run(method, Call(caller, context, self._timeout))
        except ClientGone:
            pass
        except ServiceError as error:
            details = str(error)
            if error.request_id is not None:
                _set_id_trailers(context, error.request_id, origin)
                if isinstance(error, StageFailed | GaveUp):  # the server's log says more of these
                    details += f" (request {error.request_id})"
            # `context.abort` raises an exception, which would keep this frame and the upload in it
            # alive until the next garbage collection.
            context.set_code(grpc.StatusCode[error.code])
            context.set_details(details)

    def _span(self, method: MethodDescriptor, origin: Origin) -> Span:
        """Start an RPC's span, which is recorded only if it is a request or submits a job."""
        if method.name not in METHODS_THAT_ASK_FOR_OUTPUTS:
            return Span()
        attributes = {"rpc.system.name": "grpc", "rpc.method": f"{SERVICE.full_name}/{method.name}"}
        return origin.request_span(self._service.tracer, attributes)

    async def _run(self, method: MethodDescriptor, call: Call) -> None:
        """Read an RPC's request and run its method, within the caller's shares."""
        service = self._service
        key = call.caller.name
        try:
            async with service.calls.open(key):
                request, size = await self._read_request(method, call)
                with service.uploads.hold(key, size):
                    await getattr(self, method.name)(request, call)
        except ServiceError as error:
            if method.name in METHODS_THAT_ASK_FOR_OUTPUTS:
                service.record_refusal(error, call.caller)
            raise

    async def _read_request(self, method: MethodDescriptor, call: Call) -> tuple[Message, int]:
        """Return an RPC's first message, and its size in bytes."""
        read = partial(self._service.uploads.receive, call.caller.name, call.context.read)
        data = await _receive(read, UploadDeadline(self._timeout))
        if data is None:
            raise InvalidRequest("no request arrived")
        message_type = getattr(pb, method.input_type.name)
        return _parse(message_type, data), len(data)


def _set_id_trailers(
    context: grpc.aio.ServicerContext, server_id: str | None, origin: Origin
) -> None:
    headers = id_headers(server_id, origin.caller_id)
    context.set_trailing_metadata(list(headers.items()))


async def _receive(read: Callable[[], Awaitable[bytes]], deadline: UploadDeadline) -> bytes | None:
    """Return the client's next message, or None if it has sent its last."""
    started_at = time.monotonic()
    try:
        async with asyncio.timeout(deadline.seconds_left):
            data = await read()
    except TimeoutError:
        raise ClientStalled("the client stopped sending") from None
    if data is grpc.aio.EOF:
        return None
    deadline.record(len(data), time.monotonic() - started_at)
    return data


def _parse(message_type: type[M], data: bytes) -> M:
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a {message_type.DESCRIPTOR.name}") from None
