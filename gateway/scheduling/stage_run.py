"""The gateway's side of one `Run` stream: one stage of one output, on one replica."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ...api.errors import Unavailable, error_named
from ...api.options import DENOISE
from ...api.request import files_for_stage, has_files
from ...protos.internal.stage_pb2 import RunRequest, RunResponse, StartRun, StepDone
from ...protos.link import RunStream
from ...protos.v1.api_pb2 import Progress
from ..tracing.spans import current_span
from .lease import Lease
from .replica import ReplicaHandle


@dataclass(frozen=True)
class HeldResult:
    """Data that a replica holds under `key`, until the stream is closed."""

    handle: ReplicaHandle
    key: str
    stream: RunStream
    is_snapshot: bool = False  # the run was paused, and has no result yet

    async def fetch(self) -> bytes:
        return await self.handle.link.fetch(self.key)

    def release(self) -> None:
        self.stream.close()


class AdaptersMissing(Exception):
    """The replica ran nothing, because it must first be sent these adapters."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


# Hears of a step, the seconds that it took, and its prediction if it has one.
OnStep = Callable[[StepDone, float, HeldResult | None], None]


class StageRun:
    """Starts or resumes a task on a leased replica, and follows it until it ends or pauses."""

    def __init__(
        self, lease: Lease, source: HeldResult | None, snapshot_interval: float, on_step: OnStep
    ) -> None:
        self._lease = lease
        self._task = lease.task
        self._source = source
        self._snapshot_interval = snapshot_interval
        self._on_step = on_step
        self._key = f"{lease.task.name}/{secrets.token_hex(4)}"
        self._is_resuming = False
        self._has_begun = False
        self._last_event_at = 0.0

    async def run(self) -> HeldResult:
        """Raises Unavailable if the worker is lost, and the stage's own error if it fails."""
        request = await self._serialized_request()
        snapshot_size = await self._size_of_snapshot_to_resume()
        self._is_resuming = snapshot_size > 0
        try:
            stream = self._lease.handle.link.open_run()
            try:
                await stream.send(RunRequest(start=self._start_message(request, snapshot_size)))
                del request  # its files would otherwise be held twice for the whole run
                await self._send_snapshot(stream, snapshot_size)
                return await self._follow(stream)
            except BaseException:
                stream.close()
                raise
        except (ConnectionError, Unavailable) as error:
            # Only a worker that had begun this task can have been killed by it.
            if self._has_begun:
                self._task.workers_lost += 1
            raise Unavailable(str(error)) from None

    async def _size_of_snapshot_to_resume(self) -> int:
        """Zero if the stage starts from its beginning."""
        snapshot = self._task.snapshot
        if self._lease.stage != DENOISE or snapshot is None:
            return 0
        await snapshot.wait_until_saved()
        if not snapshot.exists:
            return 0
        return await snapshot.size()

    async def _send_snapshot(self, stream: RunStream, size: int) -> None:
        sent = 0
        while sent < size:
            assert self._task.snapshot is not None
            chunk = await self._task.snapshot.read_chunk(sent)
            await stream.send(RunRequest(snapshot_chunk=chunk))
            sent += len(chunk)

    async def _serialized_request(self) -> bytes:
        task = self._task
        settings = task.request.SerializeToString()
        if not has_files(task.upload):
            return settings
        stage = self._lease.stage
        files = await asyncio.to_thread(files_for_stage, task.upload, stage, task.model.info)
        # Protobuf merges messages that follow each other, which saves a copy of the files.
        return settings + files.SerializeToString()

    def _start_message(self, request: bytes, snapshot_size: int) -> StartRun:
        task = self._task
        start = StartRun(key=self._key, request=request, snapshot_size=snapshot_size)
        start.model_id = task.model.served.id
        start.key_share.CopyFrom(task.key_share)
        start.adapters.extend(lora.name for lora in task.loras)
        if task.snapshot is not None:
            start.snapshot_interval = self._snapshot_interval
        if self._source is not None and not snapshot_size:
            start.source_address = self._source.handle.link.address
            start.source_key = self._source.key
        return start

    async def _follow(self, stream: RunStream) -> HeldResult:
        handle = self._lease.handle
        pause_sender = asyncio.create_task(self._send_pause_when_requested(stream))
        try:
            while True:
                event = await stream.receive()
                if event.HasField("failure"):
                    raise error_named(event.failure.kind, event.failure.message)
                if event.HasField("missing"):
                    raise AdaptersMissing(event.missing.names)
                if event.HasField("ended"):
                    handle.slowdowns = list(event.ended.slowdowns)
                    if event.ended.HasField("revised_prompt"):
                        self._task.revised_prompt = event.ended.revised_prompt
                    if event.ended.paused:
                        current_span().set({"quadtone.paused_after_step": self._task.steps_done})
                    return HeldResult(handle, self._key, stream, is_snapshot=event.ended.paused)
                self._on_progress(event, stream)
        finally:
            pause_sender.cancel()

    def _on_progress(self, event: RunResponse, stream: RunStream) -> None:
        handle = self._lease.handle
        if event.HasField("snapshot_key"):
            snapshot = self._task.snapshot
            if snapshot is not None and not snapshot.is_saving:
                snapshot.start_saving(handle.link, event.snapshot_key)
            return

        seconds = time.monotonic() - self._last_event_at
        self._last_event_at = time.monotonic()
        if event.HasField("began"):
            self._has_begun = True
            if not self._is_resuming:
                self._task.report(Progress(stage=self._lease.stage))
        elif event.HasField("resumed"):
            current_span().set({"quadtone.resumed_after_step": event.resumed.step})
            self._report_step(event.resumed)
        else:
            self._report_step(event.step)
            self._release_source_if_unneeded()
            prediction = None
            if event.step.prediction_key:
                prediction = HeldResult(handle, event.step.prediction_key, stream)
            self._on_step(event.step, seconds, prediction)

    def _report_step(self, step: StepDone) -> None:
        task = self._task
        task.steps_done = step.step
        task.total_steps = step.steps
        task.cached_steps = step.cached_steps
        task.report(Progress(stage=self._lease.stage, step=step.step, steps=step.steps))

    def _release_source_if_unneeded(self) -> None:
        """The previous stage's result is kept only so that this stage can be tried again.

        A snapshot serves that better. And a replica that is leaving must not wait for a long run.
        """
        if self._source is None:
            return
        snapshot = self._task.snapshot
        if self._source.handle.replica.leaving or (snapshot is not None and snapshot.exists):
            self._source.release()

    async def _send_pause_when_requested(self, stream: RunStream) -> None:
        async def send_pause() -> None:
            with suppress(ConnectionError):  # the stream's reader finds out too
                await stream.send(RunRequest(pause=True))

        await self._lease.pause_requested.wait()
        # Shielded, because cancelling a write would cancel the whole stream and lose its result.
        await asyncio.shield(send_pause())
