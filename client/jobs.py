"""Handles to jobs on a server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..protos.v1 import api_pb2 as pb
from .exchange import Collector, OnPreview, OnProgress, Retry
from .result import Output, Result


@dataclass(frozen=True)
class _Handle:
    id: str
    # The client's methods that make a call with retries. In `AsyncClient` they are coroutines.
    _unary: Callable[..., Any] = field(repr=False, compare=False)
    _stream: Callable[..., Any] = field(repr=False, compare=False)
    _retry: Callable[[float | None], Retry] = field(repr=False, compare=False)


def _only_output(result: Result) -> Output:
    if len(result.outputs) != 1:
        raise ValueError("the server cannot send one output of a job by itself; upgrade it")
    return result.outputs[0]


class Job(_Handle):
    """A request that the server runs whether or not this client stays."""

    def status(self, timeout: float | None = 30) -> pb.Job:
        """Describe the job."""
        return self._unary("GetJob", pb.GetJobRequest(id=self.id), timeout).job

    def cancel(self, timeout: float | None = 30) -> pb.Job:
        """Stop the job. One that has ended stays as it is."""
        return self._unary("CancelJob", pb.CancelJobRequest(id=self.id), timeout).job

    def delete(self, timeout: float | None = 30) -> None:
        """Delete the job and its outputs, which frees their room. It is cancelled if need be."""
        self._unary("DeleteJob", pb.DeleteJobRequest(id=self.id), timeout)

    def output(self, index: int, timeout: float | None = None) -> Output:
        """Fetch an output that `status` lists, even if the job is running or has failed."""
        request = pb.FetchJobRequest(id=self.id, index=index)
        return _only_output(self._stream("FetchJob", request, self._retry(timeout), Collector))

    def result(
        self,
        timeout: float | None = None,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
    ) -> Result:
        """Wait for the job, and return or raise what `generate` would have.

        Giving up, by a timeout or Ctrl-C, leaves the job running. While the server has paused it,
        `on_progress` gets the stage "paused".
        """
        retry = self._retry(timeout)
        watcher = partial(Collector, on_progress, on_preview)
        self._stream("WatchJob", pb.WatchJobRequest(id=self.id), retry, watcher)
        return self._stream("FetchJob", pb.FetchJobRequest(id=self.id), retry, Collector)


class AsyncJob(_Handle):
    """`Job` for asyncio."""

    async def status(self, timeout: float | None = 30) -> pb.Job:
        return (await self._unary("GetJob", pb.GetJobRequest(id=self.id), timeout)).job

    async def cancel(self, timeout: float | None = 30) -> pb.Job:
        return (await self._unary("CancelJob", pb.CancelJobRequest(id=self.id), timeout)).job

    async def delete(self, timeout: float | None = 30) -> None:
        await self._unary("DeleteJob", pb.DeleteJobRequest(id=self.id), timeout)

    async def output(self, index: int, timeout: float | None = None) -> Output:
        request = pb.FetchJobRequest(id=self.id, index=index)
        result = await self._stream("FetchJob", request, self._retry(timeout), Collector)
        return _only_output(result)

    async def result(
        self,
        timeout: float | None = None,
        *,
        on_progress: OnProgress | None = None,
        on_preview: OnPreview | None = None,
    ) -> Result:
        retry = self._retry(timeout)
        watcher = partial(Collector, on_progress, on_preview)
        await self._stream("WatchJob", pb.WatchJobRequest(id=self.id), retry, watcher)
        return await self._stream("FetchJob", pb.FetchJobRequest(id=self.id), retry, Collector)
