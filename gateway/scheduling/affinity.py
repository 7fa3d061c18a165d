"""Matches the tasks that wait for a pool with its replicas, which have different models in place.

With one model, every replica has it, and this comes down to the queue's own order.

A decision looks only at the waiting tasks and the replicas, so it takes no longer with more models
in the config.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable

from ...api.options import DENOISE, PRIORITIES
from .fair_queue import FairQueue
from .fleet import Fleet
from .lease import Lease
from .replica import ReplicaHandle, Source
from .task import OutputTask


class PoolMatcher:
    """One pool at one moment. Four rules can change the queue's order:

    1. A model has at most its `max_replicas` denoisers at work.
    2. A denoiser does not switch away from a model that would be left below its `replicas`.
    3. A replica that has just switched stays with its model for a time, if that has tasks waiting.
    4. A task lets a free replica go, if one that has its weights will be free before a switch could
       end. It waits so for at most the time of that switch.

    The last two are limited in time, so no model starves.
    """

    def __init__(
        self, fleet: Fleet, pool: str, stage: str, queue: FairQueue, leases: Iterable[Lease]
    ) -> None:
        # When rule 4 ends for some task, which is a reason to schedule again.
        self.next_deadline = math.inf
        self._fleet = fleet
        self._stage = stage
        self._queue = queue
        self._now = time.monotonic()
        self._serving = fleet.serving(pool)
        self._leases = {lease.handle: lease for lease in leases if lease.pool == pool}
        # A replica that warms up, or loads ahead, does not count towards `max_replicas`.
        tasks = [lease.task for lease in self._leases.values()]
        self._at_work = Counter(task.model for task in tasks if not task.is_pinned_in(stage))

    def next_match(self) -> tuple[OutputTask, list[ReplicaHandle]] | None:
        """The next task to serve and the free replicas that it could take, the best first."""
        free = [handle for handle in self._serving if not handle.is_leased]
        if not free:
            return None
        tasks = [task for task in self._queue.in_order() if not self._is_at_its_limit(task)]
        # By part: the highest priority that waits for it.
        wanted: dict[str, int] = {}
        for task in tasks:
            part = task.part(self._stage)
            wanted[part] = min(wanted.get(part, len(PRIORITIES)), PRIORITIES.index(task.priority))

        tasks_ahead: Counter[str] = Counter()
        for task in tasks:
            part = task.part(self._stage)
            handles = self._best_of(free, task, wanted)
            if handles and not self._should_wait(task, handles[0], tasks_ahead[part]):
                return task, handles
            tasks_ahead[part] += 1
        return None

    def is_worth_a_pause(self, lease: Lease, waiter: OutputTask) -> bool:
        """Whether the waiter could take the lease's replica, and none is nearer to its weights."""
        if self._is_at_its_limit(waiter):
            return lease.task.model is waiter.model
        if not self._may_run(lease.handle, waiter):
            return False
        part = waiter.part(self._stage)
        usable = [handle for handle in self._serving if self._may_run(handle, waiter)]
        return lease.handle.source_of(part) <= min(handle.source_of(part) for handle in usable)

    def _is_at_its_limit(self, task: OutputTask) -> bool:
        limit = task.model.served.max_replicas
        if self._stage != DENOISE or limit is None:
            return False
        return self._at_work[task.model] >= limit

    def _may_run(self, handle: ReplicaHandle, task: OutputTask) -> bool:
        return self._fleet.may_run(handle, task.model)

    def _best_of(
        self, free: list[ReplicaHandle], task: OutputTask, wanted: dict[str, int]
    ) -> list[ReplicaHandle]:
        """The free replicas that may take a task, and are nearest to having its weights."""
        part = task.part(self._stage)
        handles = [
            handle
            for handle in free
            if self._may_run(handle, task) and not self._stays(handle, task, wanted)
        ]
        if not handles:
            return []
        source = min(handle.source_of(part) for handle in handles)

        def loss(handle: ReplicaHandle) -> tuple[bool, int, float]:
            """What giving this replica to the task takes from the other models."""
            crowding = len(handle.held_parts) if source is Source.FILES else 0
            return handle.part in wanted, crowding, handle.last_released_at

        return sorted((handle for handle in handles if handle.source_of(part) is source), key=loss)

    def _stays(self, handle: ReplicaHandle, task: OutputTask, wanted: dict[str, int]) -> bool:
        """Rule 3: whether the replica is kept from this task for its own model's tasks."""
        if handle.part == task.part(self._stage) or task.has_preempted:
            return False
        if handle.part not in wanted or self._now >= handle.stays_until:
            return False
        return wanted[handle.part] <= PRIORITIES.index(task.priority)

    def _should_wait(self, task: OutputTask, free: ReplicaHandle, tasks_ahead: int) -> bool:
        """Rule 4: whether the task would start sooner on a replica that is busy now."""
        part = task.part(self._stage)
        source = free.source_of(part)
        switch_seconds = self._fleet.switch_seconds(part, source)
        deadline = task.waiting_since + switch_seconds
        if task.has_preempted or self._now >= deadline:
            return False

        starts = [
            lease.expected_end + self._fleet.switch_seconds(part, handle.source_of(part))
            for handle, lease in self._leases.items()
            if handle.is_serving and handle.source_of(part) < source and self._may_run(handle, task)
        ]
        if not starts:
            return False
        backlog = tasks_ahead * task.model.usual_seconds.get(self._stage, 0.0) / len(starts)
        if min(starts) + backlog >= self._now + switch_seconds:
            return False
        self.next_deadline = min(self.next_deadline, deadline)
        return True
