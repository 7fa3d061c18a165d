"""Hands the stored jobs to the service, and stores what comes of them."""

import asyncio
import logging
import math
import time
from contextlib import ExitStack, suppress
from functools import partial

from google.protobuf.message import DecodeError

from ...api.config import Config
from ...api.errors import (
    CannotSign,
    Damaged,
    DiskFull,
    InvalidRequest,
    QueueFull,
    ServiceError,
    Unavailable,
)
from ...api.events import Finished
from ...api.request import files_of, lora_weights
from ...api.weights import changed_weights
from ...protos.v1.api_pb2 import GenerateRequest, Job, Progress
from ..keys import Caller
from ..models import ModelState
from ..service import Service
from ..shares import Limit
from .callback_settings import CallbackSettings
from .callbacks import Callbacks
from .disk import DISK_IS_FULL
from .live import LiveJob
from .origin import run_with_origin
from .results import Results
from .store import JobStore, Receiver

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25  # while the stages or the disk cannot take a job
SWEEP_INTERVAL_SECONDS = 10.0


class _ShareUsedUp(QueueFull):
    """A job cannot go on, because its key's jobs take all the room that they may."""


class JobRunner:
    """Has an asyncio task for each job that has not ended. The scheduler decides their order.

    Only a job's own fault fails it. Any other, such as a stage that cannot start, is waited out.
    """

    def __init__(
        self, service: Service, store: JobStore, config: Config, callbacks: CallbackSettings
    ) -> None:
        self.live: dict[str, LiveJob] = {}  # by id
        self._service = service
        self._store = store
        self._config = config
        self.storage = Limit(
            config.job_storage_mib << 20, service.share_of, "stored jobs", "job_storage_mib"
        )
        self._room_was_made = asyncio.Event()  # replaced each time that it is set
        self.results = Results(config, service)
        self.callbacks = Callbacks(callbacks, store, self.results, service.metrics)
        unended = store.unended()
        service.snapshots.open(store.folder, {job.id for job, _ in unended})
        for job, owner in unended:
            self.start(job, owner)
            self.live[job.id].is_resumed = True
        self._sweeper = asyncio.create_task(self._sweep())

    @property
    def is_delivering(self) -> bool:
        """Whether a finished job is on its way to the bucket, or a callback to its receiver."""
        if self.callbacks.is_busy:
            return True
        if self._service.results_fault:
            return False
        return any(live.has_all_outputs for live in self.live.values())

    def start(self, job: Job, owner: str) -> None:
        """Queue a stored job. Its key's limits were applied when it was accepted."""
        model = self._service.models.of_job(job)
        if model is not None:
            self._service.models.retain(model)
        # It sees no adapter but those that it names, so that its errors list no other.
        live = LiveJob(job, Caller(owner, loras=frozenset(lora_weights(job.request))), model)
        self.live[job.id] = live
        self._service.quotas.jobs.add(owner)
        self._service.loras.retain(job.lora_versions.values())
        live.task = asyncio.create_task(run_with_origin(self._run, live, self._service.tracer))

    async def cancel(self, live: LiveJob) -> None:
        cancelled = Job(state="cancelled", error_code="CANCELLED", error="the job was cancelled")
        await self._save(live, cancelled)
        live.task.cancel()

    async def delete(self, id: str) -> None:
        """Delete a job that has ended."""
        await self._store.call(self._store.delete, id)
        await self._review_room()

    async def close(self) -> None:
        """Stop all jobs. The store and the snapshots keep them for the next server."""
        tasks = [self._sweeper, *(live.task for live in self.live.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for live in self.live.values():
            self._service.quotas.jobs.remove(live.caller.name)
        await self.callbacks.close()
        self.results.close()
        await self._service.snapshots.flush()
        await self._store.call(self._store.close)

    async def _run(self, live: LiveJob) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                completing = group.create_task(self._complete(live))
                while not (live.ended or live.has_all_outputs):
                    await self._try_once(live)
                if live.ended:  # an upload may be waiting for the bucket
                    completing.cancel()
        finally:
            if live.ended:
                self._service.snapshots.delete_request(live.job.id)

    async def _complete(self, live: LiveJob) -> None:
        """Write each output to the bucket, if there is one, and then complete the job.

        The outputs wait on the disk, so an outage of the bucket does not stop them being made.
        """
        try:
            if self.results.is_on:
                await self._upload(live)
        except Exception as error:  # noqa: BLE001 (or the job would wait for ever)
            await self._fail(live, error)
            live.task.cancel()
        if live.has_all_outputs:
            await self._save_patiently(live, Job(state="completed"))

    async def _upload(self, live: LiveJob) -> None:
        folder = self.results.folder_of(live.job)
        first = 0
        if live.job.results == folder:
            first = live.job.uploaded
        for index in range(first, live.job.request.count):
            output = await live.wait_for_output(index)
            if output is None:
                return
            path = self._store.path(live.job, output)
            may_be_there = live.is_resumed and index == first
            await self.results.write(live.job, output, path, may_be_there)
            await self._save_patiently(live, Job(results=folder, uploaded=index + 1))

    async def _try_once(self, live: LiveJob) -> None:
        try:
            await self._generate(live)
        except _ShareUsedUp:
            await self._wait_for_room(live)
        except Exception as error:  # noqa: BLE001 (or it would be "running" with nothing to run it)
            if self._is_worth_waiting_for(error, live.model):
                await asyncio.sleep(RETRY_SECONDS)
                return
            await self._fail(live, error)

    async def _fail(self, live: LiveJob, error: Exception) -> None:
        if isinstance(error, ServiceError):
            failed = Job(state="failed", error_code=error.code, error=str(error))
        else:
            log.error("%s: failed", live.job.id, exc_info=error)
            failed = Job(state="failed", error_code="INTERNAL", error="see the server's log")
        await self._save_patiently(live, failed)

    def _check_room(self, live: LiveJob) -> None:
        if self._is_over_share(live.caller.name):
            raise _ShareUsedUp("its key's share of job_storage_mib is used up")

    def _is_over_share(self, key: str) -> bool:
        return self._store.bytes_used[key] > self.storage.allowance(key)

    async def _wait_for_room(self, live: LiveJob) -> None:
        """Wait until some of the key's jobs are deleted or expire.

        If none has ended or is about to, they would all wait for ever. So the largest then fails.
        """
        key = live.caller.name
        live.publish(Progress(stage="storage", index=len(live.job.outputs)))
        while True:
            room_was_made = self._room_was_made
            if not self._is_over_share(key):
                return
            if not self._has_job_in_upload(key):
                must_fail = await self._store.call(self._store.job_that_must_fail, key)
                if must_fail == live.job.id:
                    break
            await room_was_made.wait()
        error = (
            f"the job does not fit its key's {self.storage.allowance(key) >> 10} KiB of "
            f"job_storage_mib; its first {len(live.job.outputs)} outputs can be fetched"
        )
        failed = Job(state="failed", error_code=QueueFull.code, error=error)
        await self._save_patiently(live, failed)

    def _has_job_in_upload(self, key: str) -> bool:
        return any(live.job.key == key and live.has_all_outputs for live in self.live.values())

    def _is_worth_waiting_for(self, error: Exception, model: ModelState | None) -> bool:
        """Whether an error is the server's own, and may pass or be mended by its operator."""
        if isinstance(error, CannotSign):
            return bool(self._service.signing_fault)
        if not isinstance(error, Unavailable):
            return False
        if model is None or model.has_name:
            return True
        # Nobody will mend a model that has lost its name and no longer loads.
        return not model.load_failures.by_stage

    async def _generate(self, live: LiveJob) -> None:
        job = live.job
        if live.model is None:
            raise InvalidRequest(self._why_no_model(job))
        read_request = partial(self._read_request, live)
        async with self._service.run_job(job, live.model, live.caller, read_request) as generation:
            generation.on_update = live.publish
            async for event in generation:
                if not isinstance(event, Finished):  # a heartbeat
                    continue
                change = Job(outputs=[event.output])
                is_last = event.output.index == job.request.count - 1
                if is_last and not self.results.is_on:
                    change.state = "completed"
                await self._save_patiently(live, change, event.data)
                self._service.snapshots.delete(f"{job.id}.{event.output.index}")
                if live.ended:
                    continue
                if is_last:
                    live.publish(live.progress)
                else:
                    self._check_room(live)

    def _why_no_model(self, job: Job) -> str:
        successor = self._service.models.with_name_of(job)
        if successor is None:
            reason = f"model was {job.model} when the job was accepted, and is no longer served"
        else:
            changed = ", ".join(changed_weights(job.weights, successor.served.weights))
            reason = (
                f"model {job.model} no longer has the weights that the job was accepted for "
                f"(changed: {changed})"
            )
        if job.outputs:
            reason += f"; its first {len(job.outputs)} outputs can be fetched"
        return reason

    async def _read_request(self, live: LiveJob) -> GenerateRequest:
        """Return the job's settings, with the files that were stored beside them."""
        self._check_room(live)
        job = live.job
        try:
            sent = GenerateRequest.FromString(await self._store.call(self._store.request, job))
        except DecodeError:
            raise Damaged("its stored request is damaged") from None
        request = files_of(sent)
        request.MergeFrom(job.request)
        return request

    async def _save_patiently(self, live: LiveJob, change: Job, data: bytes | None = None) -> None:
        """Save a change, and if the disk is full, wait until it is not."""
        delay = RETRY_SECONDS
        with ExitStack() as stack:
            while True:
                try:
                    await self._save(live, change, data)
                    return
                except DiskFull as error:
                    log.error("%s: waiting: %s", live.job.id, error)
                    self._service.disk_fault = str(error)
                if delay == RETRY_SECONDS:  # further jobs' results could only pile up in memory
                    stack.enter_context(self._service.holding_back_jobs())
                delay = min(2 * delay, SWEEP_INTERVAL_SECONDS)
                await asyncio.sleep(delay)

    async def _save(self, live: LiveJob, change: Job, data: bytes | None = None) -> None:
        """Merge a change into the job. Nobody hears of it before it is on the disk.

        A change of state ends the job.
        """

        async def save() -> None:
            async with live.saving:
                if live.ended:
                    return
                job = Job()
                job.CopyFrom(live.job)
                job.MergeFrom(change)
                if change.state:
                    job.ended_at = time.time()
                    if math.isfinite(self._config.job_retention):
                        job.expires_at = job.ended_at + self._config.job_retention
                    if job.callback_url:
                        job.callback.state = "pending"
                        job.callback.next_try_at = job.ended_at
                await self._store.call(self._store.save, job, data)
                live.on_stored(job)
                if live.ended:
                    self._on_ended(live)

        await asyncio.shield(save())

    def _on_ended(self, live: LiveJob) -> None:
        del self.live[live.job.id]
        self._service.quotas.jobs.remove(live.caller.name)
        self._service.loras.release(live.job.lora_versions.values())
        if live.model is not None:
            self._service.models.release(live.model)
        if live.job.callback_url:
            self.callbacks.wake(Receiver.of(live.job))

    async def _review_room(self) -> None:
        """Say whether the disk is full, and have the jobs that wait for room look again."""
        disk = self._store.disk
        await self._store.call(disk.keep_ballast)
        if not await self._store.call(disk.has_room):
            self._service.disk_fault = DISK_IS_FULL
        elif not self._service.holds_back_jobs:
            self._service.disk_fault = ""
        self._room_was_made.set()
        self._room_was_made = asyncio.Event()

    async def _sweep(self) -> None:
        retention = self._config.job_retention
        while True:
            with suppress(DiskFull, OSError):  # the next sweep tries again
                while await self._store.call(self._store.expire, time.time(), retention):
                    pass
                await self._review_room()
            await asyncio.sleep(min(SWEEP_INTERVAL_SECONDS, retention))
