"""One accepted request, from its place in the queue to its last output."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass

from ..api.events import Event, Finished
from ..api.options import DECODE
from ..api.passes import step_costs
from ..api.request import single
from ..protos.v1.api_pb2 import GenerateRequest, Job, Output, Preview, Progress
from ..protos.wire import checksum
from .loras.files import StoredLora
from .metrics import Metrics
from .models import ModelState
from .scheduling.fleet import Fleet
from .scheduling.router import Router
from .scheduling.scheduler import Scheduler
from .scheduling.snapshots import SnapshotFile, SnapshotStore
from .scheduling.task import OutputTask
from .shares import ShareOf
from .signing import Signer, is_edit
from .time_left import TimeLeft
from .tracing.spans import Attributes, current_span

HEARTBEAT = 10.0  # seconds. Load balancers cut a stream that is silent, often after 60


@dataclass
class SharedParts:
    """The parts of the gateway that all requests share."""

    fleet: Fleet
    scheduler: Scheduler
    router: Router
    snapshots: SnapshotStore
    metrics: Metrics
    share_of: ShareOf
    signer: Signer | None


class Generation:
    """Iterating over it yields the request's progress, previews and outputs.

    Nothing runs until the iteration begins. Each output is then produced by an asyncio task of its
    own, in `_produce`, so a reader that stalls holds no replica.
    """

    def __init__(
        self,
        name: str,
        model: ModelState,
        shared: SharedParts,
        priority: str,
        key: str,
        job: Job | None = None,
    ) -> None:
        self.name = name  # the request's id
        self.model = model
        self.priority = priority
        self.key = key  # the name of the caller's API key
        self.job = job
        self.span = current_span()  # the request's or the job's
        # The service fills these in once it has checked the request.
        self.request = GenerateRequest()  # with its defaults, and without its pictures
        self.upload = GenerateRequest()  # as the caller sent it
        self.loras: Mapping[str, StoredLora] = {}  # the added adapters, as they were on acceptance
        # For a job: reads it from the disk, once its first output has entered the pipeline.
        self.load_job: Callable[[], Awaitable[None]] | None = None

        self._shared = shared
        self._next_index = 0
        self._waited_before = 0.0  # a job may have waited under an earlier server
        if job is not None:
            self._next_index = len(job.outputs)
            self._waited_before = max(0.0, time.time() - job.created_at)
        self._producers: deque[asyncio.Task[Finished]] = deque()  # of the unread outputs, in order
        self._has_output_in_queue = False
        self._has_begun = False
        # None says that a producer has ended.
        self._updates: asyncio.Queue[Progress | Preview | None] = asyncio.Queue()
        # Where progress and previews go. A job's go straight to its watchers: every queued job has
        # a new position whenever one starts, and waking a thousand readers would stall the gateway.
        self.on_update: Callable[[Progress | Preview], None] = self._updates.put_nowait
        self._last_progress = Progress(stage="queued", request_id=name, index=self._next_index)
        self._seconds: defaultdict[str, float] = defaultdict(float)  # over its finished outputs
        self._replica_numbers: defaultdict[str, set[int]] = defaultdict(set)
        self.events = self._events()

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self.events

    @property
    def has_work(self) -> bool:
        """False while the request waits only for its reader."""
        return not self._has_begun or not all(producer.done() for producer in self._producers)

    @property
    def unread_bytes(self) -> int:
        total = 0
        for producer in self._producers:
            if producer.done() and not producer.cancelled() and not producer.exception():
                total += len(producer.result().data)
        return total

    @property
    def summary(self) -> str:
        """Where the request's time went, for its line in the log."""
        if not self._seconds:
            return ""
        parts = [f"queue {self._seconds['queue'] + self._waited_before:.2f} s"]
        for stage in self.model.info.stages:
            if stage in self._replica_numbers:
                numbers = "+".join(map(str, sorted(self._replica_numbers[stage])))
                parts.append(f"{stage} {self._seconds[stage]:.2f} s on replica {numbers}")
        return ", ".join(parts)

    @property
    def span_attributes(self) -> Attributes:
        """What is known of the request even before it is checked."""
        return {
            "quadtone.request_id": self.name,
            "quadtone.key": self.key,
            "quadtone.model": self.model.name,
            "quadtone.priority": self.priority,
        }

    async def _events(self) -> AsyncGenerator[Event, None]:
        """Yield updates until the oldest unread output is ready, then that output, and so on."""
        self._has_begun = True
        producers = self._producers
        try:
            self._queue_next_output()
            while producers:
                while not (producers[0].done() and self._updates.empty()):
                    update = await self._next_update()
                    if update is not None:
                        yield update
                yield producers[0].result()
                producers.popleft()
                self._queue_next_output()
        finally:
            for producer in producers:
                producer.cancel()
            await asyncio.gather(*producers, return_exceptions=True)

    async def _next_update(self) -> Progress | Preview | None:
        try:
            async with asyncio.timeout(HEARTBEAT):
                return await self._updates.get()
        except TimeoutError:
            return self._last_progress

    def _queue_next_output(self) -> None:
        """A request has one output in the queue at a time, and only so many that are unread."""
        if self._has_output_in_queue or self._next_index >= self.request.count:
            return
        if len(self._producers) >= self._shared.scheduler.width_of(self.model):
            return
        producer = asyncio.create_task(self._produce_in_span(self._next_index))
        producer.add_done_callback(lambda _: self._updates.put_nowait(None))
        self._producers.append(producer)
        self._has_output_in_queue = True
        self._next_index += 1

    async def _produce_in_span(self, index: int) -> Finished:
        with self.span.child("output", {"quadtone.index": index}):
            return await self._produce(index)

    async def _produce(self, index: int) -> Finished:
        """Wait for a place in the pipeline, and have the router make one output."""
        shared = self._shared
        task = self._make_task(index)
        started_at = time.monotonic()
        if self.job is None and not shared.fleet.is_ready_for(self.model):
            position = shared.scheduler.admission.queued + 1
            task.report(Progress(stage="queued", queue_position=position))

        async with shared.scheduler.admit(task):
            task.timings["queue"] = time.monotonic() - started_at
            if self.load_job is not None and task.starts_job:
                await self.load_job()
                self.load_job = None
            self._attach_uploads(task)
            self._has_output_in_queue = False
            self._queue_next_output()
            if task.is_job and task.snapshot is not None:
                await task.snapshot.look_on_disk()
            data = await shared.router.run(task)

        if not task.is_job:  # a job's snapshot stays until the output is on the disk
            shared.snapshots.delete(task.name)
        if shared.signer is not None:
            sign = shared.signer.sign
            data = await asyncio.to_thread(sign, data, task.request.format, is_edit(self.upload))
        return self._finish(task, index, data, time.monotonic() - started_at)

    def _make_task(self, index: int) -> OutputTask:
        name = f"{self.name}.{index}"
        request = single(self.request, index)
        time_left = TimeLeft(request, self.model.last_decode, step_costs(request, self.model.info))

        def report(update: Progress | Preview) -> None:
            update.index = index
            if isinstance(update, Progress):
                update.request_id = self.name
                time_left.estimate(update)
                self._last_progress = update
            self.on_update(update)

        task = OutputTask(
            name, self.model, request, report, priority=self.priority, key=self.key, index=index
        )
        task.share = self._shared.share_of(self.key)
        if self.model.info.pausable:
            task.snapshot = SnapshotFile(self._shared.snapshots, name)
        if self.job is not None:
            task.is_job = True
            task.starts_job = self.load_job is not None
            task.arrival = self.job.created_at
        return task

    def _attach_uploads(self, task: OutputTask) -> None:
        """Give the task the request's pictures, and the exact versions of its added adapters."""
        task.upload = self.upload
        task.loras = list(self.loras.values())
        for position, item in enumerate(self.request.use_lora):
            name, colon, weight = item.partition(":")
            if name in self.loras:
                task.request.use_lora[position] = self.loras[name].name + colon + weight

    def _finish(self, task: OutputTask, index: int, data: bytes, seconds: float) -> Finished:
        """Record an output's times, and describe it."""
        self.model.last_decode.record(task.request, task.timings.get(DECODE, 0.0))
        self._shared.metrics.observe(
            self.model.name,
            self.priority,
            waited=task.timings["queue"] + self._waited_before,
            total=seconds + self._waited_before,
        )
        for part, part_seconds in task.timings.items():
            self._seconds[part] += part_seconds
        for stage, number in task.replica_numbers.items():
            self.model.record_run(stage, task.timings[stage])
            self._replica_numbers[stage].add(number)

        # An output that was resumed from an earlier server's snapshot has skipped some stages.
        timings = dict.fromkeys(self.model.info.stages, 0.0) | task.timings
        output = Output(
            index=index,
            seed=task.request.seed,
            format=task.request.format,
            size=len(data),
            crc32=checksum(data),
            timings=timings | {"total": seconds},
            request_id=self.name,
            model=self.model.name,
            cached_steps=task.cached_steps,
            revised_prompt=task.revised_prompt,
        )
        return Finished(output, data)
