"""Takes an output through the stages, resumes it after a pause, and retries it after a loss.

A stage is sent only the request's files that it reads, and a digest in place of each other one. A
replica that is leaving holds its result only until the denoiser's next step.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from ...api.config import Config
from ...api.errors import (
    GaveUp,
    RequestTooLarge,
    ResultLost,
    ServiceError,
    SnapshotRejected,
    StageFailed,
    Unavailable,
)
from ...api.options import DECODE, DENOISE, PREVIEW
from ...api.request import single
from ...protos.internal.stage_pb2 import LoadResponse, StepDone
from ...protos.link import StageLink
from ...protos.v1.api_pb2 import GenerateRequest, Preview
from ...protos.wire import WireError
from ..loras.files import StoredLora
from ..metrics import Metrics
from ..models import ModelState
from ..topology import Replica
from ..tracing.attributes import run_attributes
from ..tracing.spans import child_span, current_span
from .adapters import send_adapter
from .fleet import Fleet
from .lease import Lease
from .scheduler import Scheduler
from .stage_run import AdaptersMissing, HeldResult, StageRun
from .switches import LoadFailed, Switcher
from .task import OutputTask

log = logging.getLogger(__name__)
T = TypeVar("T")

# A replica gets no work for this long after an error, while the controller finds out if it is dead.
ERROR_COOLDOWN_SECONDS = 1.0
MAX_RESTARTS = 10


class Router:
    """Runs each output's stages on the replicas that the scheduler grants."""

    def __init__(
        self, config: Config, fleet: Fleet, scheduler: Scheduler, metrics: Metrics
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._scheduler = scheduler
        self._metrics = metrics
        self._switcher = Switcher(fleet, metrics, config.max_tries)
        self._background: set[asyncio.Task[None]] = set()

    async def run(self, task: OutputTask) -> bytes:
        """Return the output's file. If its work so far is lost, it starts again."""
        try:
            for _ in range(MAX_RESTARTS):
                try:
                    return await self._run_stages(task)
                except ResultLost as error:
                    reason = str(error)
                except SnapshotRejected as error:
                    assert task.snapshot is not None
                    task.snapshot.reject()
                    reason = f"its snapshot was dropped: {error}"
                log.warning("%s: starting again: %s", task.name, reason)
                current_span().add_event("starting again", {"quadtone.reason": reason})
            raise GaveUp(f"gave up after losing {MAX_RESTARTS} results between stages: {reason}")
        finally:
            if task.snapshot is not None:
                task.snapshot.stop_saving()

    async def load(self, replica: Replica, model: ModelState) -> None:
        """Switch one replica to a model, and run nothing on it."""
        task = OutputTask("load", model, GenerateRequest(), pinned_to=replica)
        await self._with_retries(task, replica.stage, _no_work)

    async def load_anywhere(self, model: ModelState) -> None:
        """Switch one replica of each stage to a model, and run nothing on them."""
        task = OutputTask("load", model, GenerateRequest())
        for stage in model.info.stages:
            await self._with_retries(task, stage, _no_work)

    async def unload(self, replica: Replica, parts: Collection[str]) -> None:
        """Have a replica drop some parts, and learn what it then holds."""
        models = self._fleet.models.in_pool(replica.pool)
        if not models:  # the whole pool is about to go
            return
        task = OutputTask("unload", models[0], GenerateRequest(), pinned_to=replica)
        task.keeps_the_model = True
        await self._with_retries(task, replica.stage, partial(self._switcher.unload, parts))

    async def try_lora(self, task: OutputTask) -> list[LoadResponse]:
        """Have one replica of each stage load a task's adapter, which checks it."""
        [lora] = task.loras
        load = partial(self._send_adapter, lora)
        return [await self._with_retries(task, stage, load) for stage in task.model.info.stages]

    async def _run_stages(self, task: OutputTask) -> bytes:
        result: HeldResult | None = None
        try:
            for stage in self._stages_left(task):
                source = result
                result = await self._run_stage(task, stage, source)
                if source is not None:
                    source.release()
                self._metrics.latency.labels(stage, task.model.name).observe(task.timings[stage])
                await _wait_for_previews(task)
            assert result is not None
            return await result.fetch()
        except (ConnectionError, WireError) as error:
            raise ResultLost(f"the result could not be fetched: {error}") from None
        finally:
            for preview in task.previews:
                preview.cancel()
            if result is not None:
                result.release()

    def _stages_left(self, task: OutputTask) -> Sequence[str]:
        stages = task.model.info.stages
        if task.pinned_to is not None:
            return stages[: stages.index(task.pinned_to.stage) + 1]
        if task.snapshot is not None and task.snapshot.exists:
            return stages[stages.index(DENOISE) :]
        return stages

    async def _run_stage(
        self, task: OutputTask, stage: str, source: HeldResult | None
    ) -> HeldResult:
        """Run one stage to its end, however often it is paused on the way.

        After a pause, the task waits for a replica again, and `StageRun` sends that its snapshot.
        """
        while True:
            result = await self._with_retries(task, stage, partial(self._run_on_replica, source))
            if not result.is_snapshot:
                return result
            self._on_paused(task, result, source)

    async def _with_retries(
        self, task: OutputTask, stage: str, work: Callable[[Lease], Awaitable[T]]
    ) -> T:
        """Do the work on a replica of the stage, and on another one whenever that is lost.

        Work that runs out of memory on a shared GPU is tried once more, with the GPU to itself.
        """
        while True:
            lease = await self._scheduler.acquire(task, stage)
            try:
                return await self._use_lease(lease, work)
            except LoadFailed as error:
                # Any other task gets a replica that has the model, or else the scheduler's refusal.
                if task.is_pinned_in(stage):
                    raise StageFailed(f"model {task.model.name} could not load: {error}") from None
            except RequestTooLarge:
                if self._had_whole_card(lease):
                    raise
                log.warning(
                    "%s: %s ran out of memory on a shared GPU; trying again alone", task.name, stage
                )
                task.needs_whole_card.add(stage)
            except Unavailable as error:
                log.warning("%s: lost a %s worker: %s", task.name, stage, error)
                if task.workers_lost >= (task.max_tries or self._config.max_tries):
                    cause = self._fleet.topology.last_faults.get(lease.pool, error)
                    raise GaveUp(
                        f"gave up after losing a worker {task.workers_lost} times, "
                        f"the last in {stage}: {cause}"
                    ) from None

    async def _use_lease(self, lease: Lease, work: Callable[[Lease], Awaitable[T]]) -> T:
        """Switch the replica to the task's model, do the work, and always give the replica back."""
        task = lease.task
        task.timings["queue"] += lease.waited
        not_free_until: Awaitable[None] | None = None
        task.runs[lease.stage] += 1
        try:
            with child_span(lease.stage, run_attributes(lease)):
                if not task.keeps_the_model:
                    await self._switcher.switch(lease)
                    self._scheduler.wake()  # the lease can now be paused
                result = await work(lease)
        except Unavailable:
            lease.handle.model = None  # so that it is asked again
            not_free_until = asyncio.sleep(ERROR_COOLDOWN_SECONDS)
            raise
        except asyncio.CancelledError:
            not_free_until = _wait_until_idle(lease.handle.link, lease.switch)
            raise
        finally:
            seconds = time.monotonic() - lease.granted_at
            self._metrics.busy.labels(lease.stage).inc(seconds)
            self._scheduler.release(lease, after=not_free_until)
        task.timings["queue"] += lease.switch_seconds
        task.timings[lease.stage] += seconds - lease.switch_seconds
        task.replica_numbers[lease.stage] = lease.handle.replica.number
        return result

    def _had_whole_card(self, lease: Lease) -> bool:
        if lease.stage in lease.task.needs_whole_card:
            return True
        if not self._fleet.shares_a_card(lease.handle):
            return True
        return lease.handle.takes_turns and not lease.task.previews

    async def _run_on_replica(self, source: HeldResult | None, lease: Lease) -> HeldResult:
        """Run a stage on the leased replica, after sending it any adapters that it lacks."""
        on_step = partial(self._on_step, lease.task)
        while True:
            try:
                return await StageRun(lease, source, self._config.snapshot_interval, on_step).run()
            except AdaptersMissing as missing:
                loras = [lora for lora in lease.task.loras if lora.name in missing.names]
            for lora in loras:
                await self._send_adapter(lora, lease)

    async def _send_adapter(self, lora: StoredLora, lease: Lease) -> LoadResponse:
        with child_span("send LoRA"):
            return await send_adapter(lease, lora, self._config.lora_cache_mib << 20)

    def _on_step(
        self, task: OutputTask, step: StepDone, seconds: float, prediction: HeldResult | None
    ) -> None:
        self._metrics.steps.labels(task.model.name).inc()
        self._metrics.step_rate.set(1 / max(seconds, 1e-6))
        self._scheduler.wake()  # the task's protection from a pause may have run out

        is_new = step.step > task.previewed_step  # a second try repeats no preview
        if prediction is not None and is_new and DENOISE not in task.needs_whole_card:
            task.previewed_step = step.step
            preview = self._draw_preview(task, step, prediction, task.previews[-1:])
            task.previews.append(asyncio.create_task(preview))

    def _on_paused(self, task: OutputTask, paused: HeldResult, source: HeldResult | None) -> None:
        """Copy the snapshot to the disk in the background, while the task waits to resume."""
        snapshot = task.snapshot
        assert snapshot is not None
        log.info("%s: paused after step %d of %d", task.name, task.steps_done, task.total_steps)
        self._metrics.pauses.inc()
        task.is_paused = True
        task.has_preempted = False
        snapshot.start_saving(paused.handle.link, paused.key)

        async def release_when_saved() -> None:
            await snapshot.wait_until_saved()
            await _wait_for_previews(task)
            paused.release()
            if source is not None and snapshot.exists:
                source.release()

        releasing = asyncio.create_task(release_when_saved())
        self._background.add(releasing)
        releasing.add_done_callback(self._background.discard)

    async def _draw_preview(
        self,
        task: OutputTask,
        step: StepDone,
        prediction: HeldResult,
        earlier: list[asyncio.Task[None]],
    ) -> None:
        """Have a decoder draw a prediction while the denoiser goes on. It is not tried again."""
        if earlier:
            await asyncio.wait(earlier)
        request = single(task.request, 0)
        request.format = PREVIEW
        drawing = OutputTask(
            task.name,
            task.model,
            request,
            upload=task.upload,
            loras=task.loras,
            priority=task.priority,
            key=task.key,
            share=task.share,
            arrival=task.arrival,
            is_job=task.is_job,
            parent=task,
        )
        try:
            lease = await self._scheduler.acquire(drawing, DECODE)
            picture = await self._use_lease(lease, partial(self._run_on_replica, prediction))
            try:
                task.report(Preview(step=step.step, steps=step.steps, data=await picture.fetch()))
            finally:
                picture.release()
        except (ServiceError, LoadFailed, ConnectionError, WireError) as error:
            log.warning("%s: no preview of step %d: %s", task.name, step.step, error)


async def _no_work(lease: Lease) -> None:
    pass


async def _wait_until_idle(link: StageLink, switch: asyncio.Task[None] | None) -> None:
    """A cancelled switch goes on to its end, and a cancelled run until the model's next block."""
    if switch is not None:
        await asyncio.gather(switch, return_exceptions=True)
    await link.wait_until_idle()


async def _wait_for_previews(task: OutputTask) -> None:
    """Returns without yielding to the event loop if none is being drawn."""
    unfinished = [preview for preview in task.previews if not preview.done()]
    if unfinished:
        await asyncio.wait(unfinished)
