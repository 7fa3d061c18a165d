"""One admitted request, from its place in the queue to its last output."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from ..api.events import Event, Finished
from ..api.request import single
from ..protos.v1.api_pb2 import GenerateRequest, Output, Preview, Progress
from ..protos.wire import checksum
from .pool import Pool
from .router import OutputTask, Router

HEARTBEAT = 10.0  # seconds. Load balancers cut a stream that is silent, often after 60


@dataclass
class Pipeline:
    """What all requests share: the places for outputs in the pipeline, and the way through it."""

    slots: Pool[int]
    router: Router
    last_decode: tuple[tuple[int, int, int], float] = ((0, 0, 0), 0.0)  # its shape, and the seconds that it took


class Generation:
    """Iterating gives its events. Each output is a task of its own, so a reader that stalls holds no replica."""

    def __init__(self, name: str, upload: GenerateRequest, pipeline: Pipeline, first: int) -> None:
        self.name, self._upload, self._pipeline = name, upload, pipeline
        self.request = GenerateRequest()  # once it is checked: with its defaults, and without its pictures
        self._running: deque[asyncio.Task[Finished]] = deque()
        self._updates: asyncio.Queue[Progress | Preview | None] = asyncio.Queue()  # None: an output has ended
        self._latest = Progress(stage="queued", request_id=name, index=first)
        self._begun = False
        self.events = self._events(first)

    def __aiter__(self) -> AsyncGenerator[Event, None]:
        return self.events

    @property
    def has_work(self) -> bool:
        """False while it waits only for its reader."""
        return not self._begun or not all(task.done() for task in self._running)

    @property
    def unread_bytes(self) -> int:
        done = (task for task in self._running if task.done() and not task.cancelled() and not task.exception())
        return sum(len(task.result().data) for task in done)

    async def _events(self, first: int) -> AsyncGenerator[Event, None]:
        self._begun, running, count = True, self._running, self.request.count
        try:
            for index in range(first, count):
                for ahead in range(index + len(running), min(index + len(self._pipeline.slots.members), count)):
                    running.append(asyncio.create_task(self._produce(ahead)))
                    running[-1].add_done_callback(lambda _: self._updates.put_nowait(None))
                while not (running[0].done() and self._updates.empty()):
                    if (update := await self._next_update()) is not None:
                        yield update
                yield running[0].result()
                running.popleft()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _next_update(self) -> Progress | Preview | None:
        try:
            async with asyncio.timeout(HEARTBEAT):
                return await self._updates.get()
        except TimeoutError:
            return self._latest

    async def _produce(self, index: int) -> Finished:
        request, slots, router = single(self.request, index), self._pipeline.slots, self._pipeline.router
        clock = _Clock(self._pipeline, (request.width, request.height, request.frames))

        def report(update: Progress | Preview) -> None:
            update.index = index
            if isinstance(update, Progress):
                update.request_id, self._latest = self.name, update
                clock.estimate(update)
            self._updates.put_nowait(update)

        start, task = time.monotonic(), OutputTask(f"{self.name}.{index}", request, report, self._upload)
        if not router.ready:
            report(Progress(stage="queued", queue_position=slots.waiting + 1))
        slot = await slots.acquire(lambda place: report(Progress(stage="queued", queue_position=place)))
        try:
            task.timings["queue"] = time.monotonic() - start
            data = await router.run(task)
        finally:
            slots.release(slot)
        self._pipeline.last_decode = clock.shape, task.timings["decode"]
        output = Output(
            index=index,
            seed=request.seed,
            format=request.format,
            size=len(data),
            crc32=checksum(data),
            timings={**task.timings, "total": time.monotonic() - start},
            request_id=self.name,
            cached_steps=task.cached_steps,
        )
        return Finished(output, data)


@dataclass
class _Clock:
    """Estimates an output's time left from the pace of its steps, and the last decode if that was of its size."""

    pipeline: Pipeline
    shape: tuple[int, int, int]
    since: tuple[int, float] = (0, 0.0)  # a step, and when it ended

    def estimate(self, progress: Progress) -> None:
        now, (step, then), (shape, seconds) = time.monotonic(), self.since, self.pipeline.last_decode
        decode = seconds if shape == self.shape else 0.0
        if progress.steps and progress.step > step:
            progress.seconds_left = (now - then) / (progress.step - step) * (progress.steps - progress.step) + decode
        elif progress.stage == "decode" and decode:
            progress.seconds_left = decode
        if progress.step <= 1:  # the first step also sets the request up, so it counts only until there is a second
            self.since = progress.step, now
