"""The one place that knows what waits, and decides what runs next."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ...api.errors import ServiceError, Unavailable
from ...api.options import DENOISE, PRIORITIES
from ...protos.v1.api_pb2 import Progress
from ..models import ModelState
from ..tracing.spans import child_span, wait_span
from .admission import Admission
from .affinity import PoolMatcher
from .fair_queue import MAX_PASSES, FairQueue
from .fleet import Fleet
from .lease import GpuClaim, Lease
from .replica import ReplicaHandle
from .task import OutputTask


@dataclass
class _Wait:
    """A task's wait for a replica of one stage."""

    stage: str
    pool: str
    is_pinned: bool  # it needs one particular replica, and so joins no queue
    lease: asyncio.Future[Lease]
    was_told_of_loading: bool = False


class Scheduler:
    """Schedules the outputs of plain requests, whose callers wait, and of stored jobs alike.

    Nothing is batched: a replica runs one output at a time. "The pipeline" is all the stages.

    A task first waits to be admitted to the pipeline (`admit`). For each stage it then waits for a
    replica of its model's pool (`acquire`), and gives it back (`release`). All decisions are made
    in `_schedule`, which looks only at the models that have tasks.
    """

    def __init__(
        self,
        fleet: Fleet,
        pool_sizes: Mapping[str, int],
        may_start_jobs: Callable[[ModelState], bool],
    ) -> None:
        self.pool_sizes = pool_sizes  # the desired numbers of replicas
        self.admission = Admission(self.width_of, may_start_jobs)
        self.leases: dict[OutputTask, Lease] = {}
        self._fleet = fleet
        self._pool_queues: dict[str, FairQueue] = defaultdict(FairQueue)
        self._waits: dict[OutputTask, _Wait] = {}
        # The GPUs of replicas that were released, but are not yet free.
        self._winding_down: dict[asyncio.Future[None], GpuClaim] = {}
        self._is_scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._next_deadline = math.inf

    @property
    def paused(self) -> int:
        return sum(task.is_paused for task in self._waits)

    @property
    def width(self) -> int:
        """Enough outputs to keep every replica busy, and no more: each may leave a result held."""
        return sum(self.pool_sizes.values()) + 1

    def width_of(self, model: ModelState) -> int:
        """Enough outputs of one model to keep busy every replica that it can use."""
        width = 1
        for stage, pool in model.served.pools.items():
            replicas = max(self.pool_sizes.get(pool, 0), 1)
            if stage == DENOISE:
                replicas = min(replicas, model.served.max_replicas or replicas)
            width += replicas
        return width

    @property
    def demand(self) -> dict[str, int]:
        """The number of replicas that each pool has work for.

        For denoisers that is the outputs that have one, or wait for one or for the pipeline, but
        for each model no fewer than its `replicas`. Any pool is needed once by a model that has a
        task, so that all its stages start together.
        """
        outputs: Counter[ModelState] = Counter()
        for model, queue in self.admission.queues.items():
            outputs[model] += len(queue.waiting)
        for task, wait in self._waits.items():
            if not wait.is_pinned:
                outputs[task.model] += wait.stage == DENOISE
        for task, lease in self.leases.items():
            if not task.is_pinned_in(lease.stage):
                outputs[task.model] += lease.stage == DENOISE

        demand = dict.fromkeys(self._fleet.models.stage_of_pool, 0)
        for (pool, _), count in self._fleet.models.reserved.items():
            demand[pool] += count
        for model, count in outputs.items():
            served = model.served
            needed = min(count, served.max_replicas or count)
            if model.has_name:
                needed = max(0, needed - (served.min_replicas or 0))
            demand[served.pools[DENOISE]] = demand.get(served.pools[DENOISE], 0) + needed
        for model in outputs:
            for pool in model.served.pools.values():
                demand[pool] = max(demand.get(pool, 0), 1)
        return demand

    def waiting_for(self, pool: str) -> int:
        return len(self._pool_queues[pool])

    def next_waiting_for(self, pool: str) -> OutputTask | None:
        return next(self._pool_queues[pool].in_order(), None)

    @asynccontextmanager
    async def admit(self, task: OutputTask) -> AsyncIterator[None]:
        """Wait for a place in the pipeline, and keep it until the block ends."""
        admitted = self.admission.add(task)
        self.wake()
        try:
            with child_span("queue"):
                await admitted.wait()
            yield
        finally:
            self.admission.remove(task)
            self.wake()

    async def acquire(self, task: OutputTask, stage: str) -> Lease:
        """Wait for a replica of a stage. Raises Unavailable if the stage cannot start."""
        future = asyncio.get_running_loop().create_future()
        wait = _Wait(stage, task.model.served.pools[stage], task.is_pinned_in(stage), future)
        self._waits[task] = wait
        task.waiting_since = time.monotonic()
        if not wait.is_pinned:
            self._pool_queues[wait.pool].add(task)
        self.wake()
        try:
            # Shielded, so that the future is still pending for as long as the task is in a queue.
            with wait_span(f"wait for {stage}"):
                return await asyncio.shield(wait.lease)
        except asyncio.CancelledError:
            if not wait.lease.done():
                self._stop_waiting(task)
                self.wake()
            elif wait.lease.exception() is None:
                self.release(wait.lease.result())
            raise

    def release(self, lease: Lease, after: Awaitable[None] | None = None) -> None:
        """Give a replica back. With `after`, nobody else gets it or its GPUs until that ends."""
        del self.leases[lease.task]
        handle = lease.handle
        if after is None:
            self._free(handle)
            return

        def on_done(future: asyncio.Future[None]) -> None:
            del self._winding_down[future]
            self._free(handle)

        winding_down = asyncio.ensure_future(after)
        self._winding_down[winding_down] = lease.gpus
        winding_down.add_done_callback(on_done)

    def wake(self) -> None:
        """Schedule again, once the event loop has finished what it is doing.

        The delay matters: a task that gives up one replica asks for its next before anything is
        decided, so it does not lose its turn in between.
        """
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._schedule)

    def _schedule(self) -> None:
        self._is_scheduled = False
        self._refuse_hopeless_waits()
        self.admission.admit_tasks()
        while self._grant_next_lease():
            pass
        self._pause_for_waiters()
        self._pause_on_leaving_replicas()
        self.admission.report_positions()
        self._report_waits()
        self._wake_at_next_deadline()

    def _refuse_hopeless_waits(self) -> None:
        fleet_has_failures = self._fleet.has_failures
        for task, wait in list(self._waits.items()):
            has_failures = fleet_has_failures or wait.stage in task.model.load_failures.by_stage
            error: ServiceError | None = None
            if task.pinned_to is not None and task.pinned_to.address not in self._fleet.handles:
                error = Unavailable(f"its {task.pinned_to.stage} replica has gone")
            elif has_failures and not wait.is_pinned:
                error = self._fleet.obstacle(task.model, wait.stage)
            if error is not None:
                self._stop_waiting(task).lease.set_exception(error)

    def _grant_next_lease(self) -> bool:
        """Grant one lease if any can be granted, and return whether one was."""
        # A task whose GPUs are in use keeps less urgent tasks off them, or it could wait for ever.
        reserved: list[GpuClaim] = []
        matches = self._next_matches()
        for task in sorted(matches, key=self._urgency):
            candidates = [Lease(task, handle) for handle in matches[task]]
            for lease in candidates:
                if self._gpus_are_free(lease, reserved):
                    self._grant(lease)
                    return True
            if candidates:
                reserved.append(candidates[0].gpus)
        return False

    def _next_matches(self) -> dict[OutputTask, list[ReplicaHandle]]:
        """The next task of each pool, and each pinned task, with the free replicas that suit it."""
        matches = {}
        self._next_deadline = math.inf
        for queue in self._pool_queues.values():
            if not queue:
                continue
            matcher = self._matcher(self._waits[next(iter(queue))])
            match = matcher.next_match()
            self._next_deadline = min(self._next_deadline, matcher.next_deadline)
            if match is not None:
                task, handles = match
                matches[task] = handles
        for task, wait in self._waits.items():
            if wait.is_pinned:
                matches[task] = self._free_replicas(task)
        return matches

    def _matcher(self, wait: _Wait) -> PoolMatcher:
        queue = self._pool_queues[wait.pool]
        return PoolMatcher(self._fleet, wait.pool, wait.stage, queue, self.leases.values())

    def _urgency(self, task: OutputTask) -> tuple[bool, bool, int, int, float]:
        """A key that sorts the most urgent task first."""
        wait = self._waits[task]
        return (
            not task.has_preempted,
            not self._pool_queues[wait.pool].is_overdue(task.priority),
            PRIORITIES.index(task.priority),
            -task.model.info.stages.index(wait.stage),  # finish an output before starting another
            task.arrival,
        )

    def _free_replicas(self, task: OutputTask) -> list[ReplicaHandle]:
        """The free replicas that a task is waiting for, the longest idle first."""
        wait = self._waits[task]
        if task.pinned_to is not None and wait.is_pinned:
            handle = self._fleet.handles.get(task.pinned_to.address)
            handles = [handle] if handle else []
        else:
            handles = self._fleet.serving(wait.pool)
        free = [handle for handle in handles if not handle.is_leased]
        return sorted(free, key=lambda handle: handle.last_released_at)

    def _gpus_are_free(self, lease: Lease, reserved: list[GpuClaim]) -> bool:
        # A preview may use the GPUs of the denoise that it shows.
        parent = lease.task.parent
        if parent in self.leases and lease.gpus.cards <= self.leases[parent].gpus.cards:
            return True
        claim = lease.gpus
        in_use = [other.gpus for other in self.leases.values()]
        in_use += self._winding_down.values()
        return not any(claim.conflicts_with(other) for other in in_use + reserved)

    def _grant(self, lease: Lease) -> None:
        task = lease.task
        handle = lease.handle
        wait = self._waits.pop(task)
        if not wait.is_pinned:
            queue = self._pool_queues[wait.pool]
            was_overtaken = task.times_overtaken >= MAX_PASSES
            lease.was_overdue = was_overtaken or queue.is_overdue(task.priority)
            queue.serve(task)
        lease.granted_at = time.monotonic()
        lease.waited = lease.granted_at - task.waiting_since
        lease.resumes = task.is_paused
        if not task.keeps_the_model:
            part = task.part(wait.stage)
            lease.expected_end = (
                lease.granted_at
                + self._fleet.switch_seconds(part, handle.source_of(part))
                + task.model.usual_seconds.get(wait.stage, 0.0)
            )
            handle.assign(part)
        if wait.stage == DENOISE:
            self.admission.start(task)
        handle.is_leased = True
        task.is_paused = False
        task.reported_position = 0
        self.leases[task] = lease
        wait.lease.set_result(lease)

    def _pause_for_waiters(self) -> None:
        """For each waiting task, ask one denoise that is in its way and must yield to pause."""
        running = [lease for lease in self.leases.values() if lease.can_pause]
        running = [lease for lease in running if lease.handle.is_serving]
        for waiter in sorted(self._waits, key=self._urgency):
            if waiter.parent is not None:  # a preview is not worth a pause
                continue
            victims = [
                lease
                for lease in running
                if lease.must_yield_to(waiter) and self._is_in_the_way(lease, waiter)
            ]
            if victims:
                victim = max(victims, key=_suitability_to_pause)
                running.remove(victim)
                victim.pause_requested.set()
                waiter.has_preempted = True

    def _is_in_the_way(self, lease: Lease, waiter: OutputTask) -> bool:
        """Whether the lease has a replica that the waiter could use, or GPUs that it needs."""
        wait = self._waits[waiter]
        if wait.pool == lease.pool and not wait.is_pinned:
            return self._matcher(wait).is_worth_a_pause(lease, waiter)
        free = self._free_replicas(waiter)
        return bool(free) and lease.gpus.conflicts_with(Lease(waiter, free[0]).gpus)

    def _pause_on_leaving_replicas(self) -> None:
        for lease in self.leases.values():
            if lease.can_pause and lease.handle.replica.leaving:
                lease.pause_requested.set()

    def _report_waits(self) -> None:
        """Tell each task that waits for a replica its position, or that its model is loading."""
        for queue in self._pool_queues.values():
            for position, task in enumerate(queue, 1):
                wait = self._waits[task]
                if task.is_paused:
                    _report_pause(task, position)
                elif self._fleet.is_loading(task.model, wait.stage):
                    if not wait.was_told_of_loading:
                        wait.was_told_of_loading = True
                        task.report(Progress(stage="loading"))
                elif wait.stage == DENOISE:
                    task.report_queued(position)
                elif not task.has_started and task.parent is None:
                    denoisers = self._pool_queues.get(task.model.served.pools[DENOISE], ())
                    task.report_queued(len(denoisers) + position)

    def _wake_at_next_deadline(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._next_deadline < math.inf:
            delay = self._next_deadline - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self.wake)

    def _stop_waiting(self, task: OutputTask) -> _Wait:
        wait = self._waits.pop(task)
        task.reported_position = 0
        if not wait.is_pinned:
            self._pool_queues[wait.pool].remove(task)
        return wait

    def _free(self, handle: ReplicaHandle) -> None:
        handle.release()
        self.wake()


def _report_pause(task: OutputTask, position: int) -> None:
    if task.reported_position == position:
        return
    task.reported_position = position
    progress = Progress(stage="paused", queue_position=position)
    progress.step = task.steps_done
    progress.steps = task.total_steps
    task.report(progress)


def _suitability_to_pause(lease: Lease) -> tuple[bool, int, int]:
    """Best is a denoise that is pausing anyway, then the lowest priority, then the longest."""
    task = lease.task
    return lease.pause_requested.is_set(), PRIORITIES.index(task.priority), task.remaining_work
