"""The blocking client and the asyncio client."""

import asyncio
import os
import secrets
import ssl
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, Self, TypeVar

import grpc
from google.protobuf.message import Message

from ..protos.transport import CHANNEL_OPTIONS, bearer, read_pem, read_token
from ..protos.v1 import api_pb2 as pb
from ..protos.v1.api_pb2_grpc import QuadtoneServiceStub
from ..protos.wire import WireError
from .download import downloading_to
from .exchange import Collector, OnPreview, OnProgress, Peer, Retry, build_request
from .jobs import AsyncJob, Job
from .result import Result
from .trace_context import origin_metadata
from .upload import LoraPath, Upload

LOCAL = ("127.", "localhost:", "[::1]:")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class _Gatherer(Protocol[T_co]):
    """Makes a result of one attempt's stream of responses."""

    def add(self, response: Any) -> None: ...

    def result(self) -> T_co: ...


class _Connection:
    """The channel, which both clients open in the same way."""

    _grpc: ModuleType  # grpc or grpc.aio

    def __init__(
        self,
        address: str,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        *,
        tls: bool = False,
        tls_server_name: str | None = None,
    ) -> None:
        """`token` defaults to QUADTONE_TOKEN. Any of the last three arguments turns TLS on.

        `tls_ca` is a PEM file to trust in place of the system's. `tls_server_name` is the name that
        the server's certificate must have, where that is not the one in `address`.
        """
        self._retry = partial(Retry, Peer(address))
        self._metadata = bearer(token or read_token(None))
        options: list[tuple[str, int | str]] = [
            *CHANNEL_OPTIONS,
            ("grpc.enable_http_proxy", int(not address.startswith(LOCAL))),
        ]
        if tls_server_name:
            options.append(("grpc.ssl_target_name_override", tls_server_name))
        if tls or tls_ca or tls_server_name:
            # Where the system has no such file, gRPC uses its own.
            roots = tls_ca or ssl.get_default_verify_paths().cafile
            trusted = grpc.ssl_channel_credentials(read_pem(roots) if roots else None)
            self._channel = self._grpc.secure_channel(address, trusted, options)
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._stub = QuadtoneServiceStub(self._channel)

    def _call(
        self, method: str, request: Message | Upload, retry: Retry, caller_id: str | None
    ) -> Any:
        """Start one attempt at a call."""
        rpc = getattr(self._stub, method)
        payload = request.messages() if isinstance(request, Upload) else request
        metadata = (*self._metadata, *origin_metadata(caller_id))
        return rpc(payload, metadata=metadata, timeout=retry.remaining)


def _submission(
    request: pb.GenerateRequest,
    idempotency_key: str | None,
    callback_url: str | None,
    metadata: Mapping[str, str] | None,
) -> pb.SubmitJobRequest:
    """Build a job's request. It always has a key, so that our own retries make no second job."""
    for name, value in (metadata or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"metadata holds only text, but has {name!r:.80}: {value!r:.80}")
    return pb.SubmitJobRequest(
        request=request,
        idempotency_key=idempotency_key or secrets.token_hex(16),
        callback_url=callback_url,
        metadata=metadata,
    )


class Client(_Connection):
    """A connection to `quadtone serve`. Threads may share it.

    `model` is the name or an alias of one of the server's models. The default is the first.
    """

    _grpc = grpc

    def generate(
        self,
        prompt: str,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
        timeout: float | None = None,
        caller_request_id: str | None = None,
        **options: Any,
    ) -> Result:
        """Run a request, and wait for its result.

        `options` are the fields of GenerateRequest. Pictures may be given as paths. The server may
        pause a running request to let another pass: `on_progress` then gets the stage "paused",
        and `timeout` keeps counting. `caller_request_id` is your own name for the request, which
        the server puts in its log and trace.
        """
        request = build_request(prompt, options)
        collector = partial(Collector, on_progress, on_preview)
        return self._stream("Generate", request, self._retry(timeout), collector, caller_request_id)

    def info(self, timeout: float | None = 30, *, model: str | None = None) -> pb.InfoResponse:
        """Describe the server. The defaults, options and LoRAs are `model`'s, or the first's."""
        return self._unary("Info", pb.InfoRequest(model=model), timeout)

    def submit(
        self,
        prompt: str,
        *,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        caller_request_id: str | None = None,
        **options: Any,
    ) -> Job:
        """Return once the server has stored the job. The same request and key give the same job."""
        request = _submission(
            build_request(prompt, options), idempotency_key, callback_url, metadata
        )
        response = self._unary("SubmitJob", request, timeout, caller_request_id)
        return self.job(response.job.id)

    def job(self, id: str) -> Job:
        """Return a handle to a stored job."""
        return Job(id, self._unary, self._stream, self._retry)

    def jobs(
        self, limit: int = 100, after: str = "", timeout: float | None = 30, *, state: str = ""
    ) -> list[pb.Job]:
        """List this key's jobs, newest first. `after` is the last id of the previous page."""
        jobs: list[pb.Job] = []
        while True:  # the server's pages are also bounded in bytes
            request = pb.ListJobsRequest(limit=limit - len(jobs), after=after, state=state)
            response = self._unary("ListJobs", request, timeout)
            jobs += response.jobs
            if len(jobs) == limit or not response.has_more:
                return jobs
            after = jobs[-1].id

    def scale(self, *, timeout: float | None = None, **replicas: int) -> dict[str, int]:
        """Set numbers of replicas, such as `denoise=3`.

        Returns each stage's desired number, without waiting for replicas to load or leave.
        """
        response = self._unary("Scale", pb.ScaleRequest(replicas=replicas), timeout)
        return dict(response.replicas)

    def add_lora(
        self, name: str, *files: LoraPath, model: str | None = None, timeout: float | None = None
    ) -> pb.AddLoraResponse:
        """Upload an adapter, or replace the one of that name. Files are PATH[:WEIGHT][:EXPERT].

        An admin's adapter is shared, and any other key's is its own.
        """
        return self._unary("AddLora", Upload(name, files, model), timeout)

    def remove_lora(
        self, name: str, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> pb.RemoveLoraResponse:
        """Remove an added adapter. With `owner`, an admin removes that key's."""
        request = pb.RemoveLoraRequest(name=name, model=model, owner=owner)
        return self._unary("RemoveLora", request, timeout)

    def loras(
        self, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> list[pb.Lora]:
        """List the adapters that this key may use, or those of `owner`. "*" means all keys."""
        request = pb.ListLorasRequest(model=model, owner=owner)
        loras: list[pb.Lora] = []
        while True:
            response = self._unary("ListLoras", request, timeout)
            loras += response.loras
            if not response.next:
                return loras
            request.after = response.next

    def lora(
        self, name: str, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> pb.Lora:
        """Describe one adapter."""
        request = pb.GetLoraRequest(name=name, model=model, owner=owner)
        response = self._unary("GetLora", request, timeout)
        return response.lora

    def download_lora(
        self,
        name: str,
        folder: LoraPath,
        *,
        model: str | None = None,
        owner: str = "",
        timeout: float | None = None,
    ) -> list[Path]:
        """Write an added adapter's files into a folder, and return the paths of its weights."""
        request = pb.FetchLoraRequest(name=name, model=model, owner=owner)
        with downloading_to(folder) as new_download:
            return self._stream("FetchLora", request, self._retry(timeout), new_download)

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unary(
        self,
        method: str,
        request: Message | Upload,
        timeout: float | None,
        caller_id: str | None = None,
    ) -> Any:
        retry = self._retry(timeout)
        while True:
            try:
                response = self._call(method, request, retry, caller_id)
                retry.record_response()
                return response
            except grpc.RpcError as error:
                time.sleep(retry.pause_after(error))

    def _stream(
        self,
        method: str,
        request: Message | Upload,
        retry: Retry,
        collect: Callable[[], _Gatherer[T]],
        caller_id: str | None = None,
    ) -> T:
        while True:
            call = self._call(method, request, retry, caller_id)
            collector = collect()
            try:
                for response in call:
                    retry.record_response()
                    collector.add(response)
                return collector.result()
            except (grpc.RpcError, WireError) as error:
                time.sleep(retry.pause_after(error))
            finally:
                call.cancel()  # after Ctrl-C, this is what stops the workers


class AsyncClient(_Connection):
    """`Client` for asyncio. Cancelling a task cancels its request."""

    _grpc = grpc.aio

    async def generate(
        self,
        prompt: str,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
        timeout: float | None = None,
        caller_request_id: str | None = None,
        **options: Any,
    ) -> Result:
        request = build_request(prompt, options)
        collector = partial(Collector, on_progress, on_preview)
        return await self._stream(
            "Generate", request, self._retry(timeout), collector, caller_request_id
        )

    async def info(
        self, timeout: float | None = 30, *, model: str | None = None
    ) -> pb.InfoResponse:
        return await self._unary("Info", pb.InfoRequest(model=model), timeout)

    async def submit(
        self,
        prompt: str,
        *,
        idempotency_key: str | None = None,
        callback_url: str | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        caller_request_id: str | None = None,
        **options: Any,
    ) -> AsyncJob:
        request = _submission(
            build_request(prompt, options), idempotency_key, callback_url, metadata
        )
        response = await self._unary("SubmitJob", request, timeout, caller_request_id)
        return self.job(response.job.id)

    def job(self, id: str) -> AsyncJob:
        return AsyncJob(id, self._unary, self._stream, self._retry)

    async def jobs(
        self, limit: int = 100, after: str = "", timeout: float | None = 30, *, state: str = ""
    ) -> list[pb.Job]:
        jobs: list[pb.Job] = []
        while True:
            request = pb.ListJobsRequest(limit=limit - len(jobs), after=after, state=state)
            response = await self._unary("ListJobs", request, timeout)
            jobs += response.jobs
            if len(jobs) == limit or not response.has_more:
                return jobs
            after = jobs[-1].id

    async def scale(self, *, timeout: float | None = None, **replicas: int) -> dict[str, int]:
        response = await self._unary("Scale", pb.ScaleRequest(replicas=replicas), timeout)
        return dict(response.replicas)

    async def add_lora(
        self, name: str, *files: LoraPath, model: str | None = None, timeout: float | None = None
    ) -> pb.AddLoraResponse:
        return await self._unary("AddLora", Upload(name, files, model), timeout)

    async def remove_lora(
        self, name: str, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> pb.RemoveLoraResponse:
        request = pb.RemoveLoraRequest(name=name, model=model, owner=owner)
        return await self._unary("RemoveLora", request, timeout)

    async def loras(
        self, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> list[pb.Lora]:
        request = pb.ListLorasRequest(model=model, owner=owner)
        loras: list[pb.Lora] = []
        while True:
            response = await self._unary("ListLoras", request, timeout)
            loras += response.loras
            if not response.next:
                return loras
            request.after = response.next

    async def lora(
        self, name: str, timeout: float | None = 30, *, model: str | None = None, owner: str = ""
    ) -> pb.Lora:
        request = pb.GetLoraRequest(name=name, model=model, owner=owner)
        response = await self._unary("GetLora", request, timeout)
        return response.lora

    async def download_lora(
        self,
        name: str,
        folder: LoraPath,
        *,
        model: str | None = None,
        owner: str = "",
        timeout: float | None = None,
    ) -> list[Path]:
        request = pb.FetchLoraRequest(name=name, model=model, owner=owner)
        with downloading_to(folder) as new_download:
            return await self._stream("FetchLora", request, self._retry(timeout), new_download)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _unary(
        self,
        method: str,
        request: Message | Upload,
        timeout: float | None,
        caller_id: str | None = None,
    ) -> Any:
        retry = self._retry(timeout)
        while True:
            try:
                response = await self._call(method, request, retry, caller_id)
                retry.record_response()
                return response
            except grpc.RpcError as error:
                await asyncio.sleep(retry.pause_after(error))

    async def _stream(
        self,
        method: str,
        request: Message | Upload,
        retry: Retry,
        collect: Callable[[], _Gatherer[T]],
        caller_id: str | None = None,
    ) -> T:
        while True:
            call = self._call(method, request, retry, caller_id)
            collector = collect()
            try:
                async for response in call:
                    retry.record_response()
                    collector.add(response)
                return collector.result()
            except (grpc.RpcError, WireError) as error:
                await asyncio.sleep(retry.pause_after(error))
            finally:
                call.cancel()
