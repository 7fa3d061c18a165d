"""Lets outputs into the pipeline, which is all the stages together.

For each model, a priority has one place in the pipeline for each replica, and one more. It has as
many again for another key's first request, and for that key's short requests. This bounds the
results and the snapshots that are held.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from ...api.options import PRIORITIES
from ..models import ModelState
from .fair_queue import FairQueue
from .lease import is_short_beside
from .task import OutputTask


@dataclass
class ModelQueue:
    """The tasks of one model: those that wait to enter the pipeline, and those that are in it."""

    waiting: FairQueue = field(default_factory=FairQueue)
    admitted: dict[str, set[OutputTask]] = field(
        default_factory=lambda: {priority: set() for priority in PRIORITIES}
    )
    has_changed: bool = False  # since its tasks were last told their positions

    @property
    def in_pipeline(self) -> int:
        return sum(len(tasks) for tasks in self.admitted.values())

    @property
    def running(self) -> int:
        """The outputs that have had a denoiser."""
        return self.in_pipeline - sum(map(self.unstarted, PRIORITIES))

    @property
    def queued(self) -> int:
        """The outputs that have yet to get a denoiser, in the pipeline or before it."""
        return len(self.waiting) + self.in_pipeline - self.running

    def unstarted(self, priority: str) -> int:
        """The outputs of a priority that are in the pipeline, and have yet to get a denoiser."""
        return sum(not task.has_started for task in self.admitted[priority])


class Admission:
    """Bounds the results that lie between stages, and the snapshots of paused tasks.

    Each model has its own places, so one that is loading or flooded holds up no other. Only a model
    that has tasks has a queue.
    """

    def __init__(
        self, width_of: Callable[[ModelState], int], may_start_jobs: Callable[[ModelState], bool]
    ) -> None:
        self.queues: dict[ModelState, ModelQueue] = {}
        self._width_of = width_of
        self._may_start_jobs = may_start_jobs
        self._events: dict[OutputTask, asyncio.Event] = {}  # of the tasks that wait

    @property
    def queued(self) -> int:
        return sum(queue.queued for queue in self.queues.values())

    @property
    def running(self) -> int:
        return sum(queue.running for queue in self.queues.values())

    def add(self, task: OutputTask) -> asyncio.Event:
        """Queue a task, and return the event that is set when it is admitted."""
        if task.model not in self.queues:
            self.queues[task.model] = ModelQueue()
        queue = self.queues[task.model]
        queue.waiting.add(task)
        queue.has_changed = True
        self._events[task] = asyncio.Event()
        return self._events[task]

    def remove(self, task: OutputTask) -> None:
        """Forget a task, whether it was admitted or not."""
        queue = self.queues[task.model]
        if task in self._events:
            del self._events[task]
            queue.waiting.remove(task)
        else:
            queue.admitted[task.priority].remove(task)
        queue.has_changed = True
        if not queue.waiting and not queue.in_pipeline:
            del self.queues[task.model]

    def admit_tasks(self) -> None:
        """Admit every task that there is a place for."""
        for model, queue in self.queues.items():
            if not queue.waiting:
                continue
            for priority in PRIORITIES:
                while task := self._next_to_admit(model, priority):
                    self._admit(task, queue)

    def start(self, task: OutputTask) -> None:
        """Note that a task has got a denoiser, and so has left the queue that callers see."""
        queue = self.queues.get(task.model)
        if queue is not None and not task.has_started:
            queue.has_changed = True
        task.has_started = True

    def report_positions(self) -> None:
        """Tell each task that waits for the pipeline how far it is from a denoiser."""
        for queue in self.queues.values():
            if queue.has_changed:
                queue.has_changed = False
                _report_positions(queue)

    def _next_to_admit(self, model: ModelState, priority: str) -> OutputTask | None:
        """Each priority has `width` places, and as many again that one key cannot fill.

        Those are for the first task of any other key, and for other keys' short tasks.
        """
        queue = self.queues[model]
        admitted = queue.admitted[priority]
        width = self._width_of(model)
        if len(admitted) >= 2 * width:
            return None
        for task in queue.waiting.first_of_each_lane(priority):
            if task.starts_job and not self._may_start_jobs(model):
                continue
            if len(admitted) < width:
                return task
            if all(other.key != task.key for other in admitted):
                return task
            if any(is_short_beside(task, other) for other in admitted):
                return task
        return None

    def _admit(self, task: OutputTask, queue: ModelQueue) -> None:
        queue.waiting.serve(task)
        queue.admitted[task.priority].add(task)
        queue.has_changed = True
        task.reported_position = 0
        self._events.pop(task).set()


def _report_positions(queue: ModelQueue) -> None:
    ahead = {}  # by priority: the tasks in the pipeline that get a denoiser sooner
    count = 0
    for priority in PRIORITIES:
        count += queue.unstarted(priority)
        ahead[priority] = count
    for position, task in enumerate(queue.waiting, 1):
        task.report_queued(ahead[task.priority] + position)
