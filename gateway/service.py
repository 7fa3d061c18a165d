"""The service that every transport calls. It holds no model, and knows nothing of how a caller reached it."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from importlib.metadata import version

from ..api.config import Config
from ..api.errors import QueueFull, ServiceError, Unavailable
from ..api.events import Event, Finished
from ..api.model_info import ModelInfo
from ..api.options import OPTIONS, STAGES
from ..api.request import resolve, single
from ..protos.transport import QUEUE_FULL
from ..protos.v1.api_pb2 import GenerateRequest, InfoResponse, Output, Progress
from ..protos.wire import checksum
from .metrics import Metrics
from .pool import Pool
from .router import OutputTask, Router

log = logging.getLogger(__name__)


class Service:
    """Checks and queues requests, and yields their events. It fails only with the errors of `api/errors.py`."""

    def __init__(self, config: Config, model: ModelInfo, secret: str) -> None:
        self._config, self._model, self._version = config, model, version("quadtone")
        self.metrics = Metrics()
        self.router = Router(secret, config.max_tries, _warm_up_request(config, model), self.metrics)
        # Enough outputs to keep every replica busy, and no more: each may leave a result held between stages.
        self._width = sum(stage.replicas for _, stage in config.stages.items()) + 1
        self._slots = Pool(range(self._width))
        self._requests, self.draining, self.idle = 0, False, asyncio.Event()
        self.idle.set()
        self.metrics.ready.set_function(lambda: self.ready)
        self.metrics.queue_depth.set_function(lambda: self._slots.waiting)
        self.metrics.running.set_function(lambda: self._slots.in_use)

    @property
    def ready(self) -> bool:
        return self.router.ready and not self.draining

    def info(self) -> InfoResponse:
        topology = self.router.topology
        workers = (worker for replica in topology.replicas for worker in replica.workers)
        failures = [*(failure.message for failure in topology.failures.values()), self.router.readiness.failure]
        return InfoResponse(
            ready=self.ready,
            model=self._model.name,
            family=self._model.family,
            defaults=GenerateRequest(**self._model.defaults, format=self._model.formats[0]),
            workers=sorted(workers, key=lambda worker: (STAGES.index(worker.stage), worker.replica, worker.rank)),
            loras=self._model.loras,
            queued=self._slots.waiting,
            running=self._slots.in_use,
            restarts=topology.restarts,
            notices=[*topology.notices, *filter(None, failures)],
            version=self._version,
            options=[name for name in OPTIONS if name in self._model.fields],
            schedulers=self._model.schedulers,
        )

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[AsyncIterator[Event]]:
        """Entering admits the request, or raises. Leaving cancels what is left of it, and logs how it ended."""
        name, code, detail, start = secrets.token_hex(6), "UNKNOWN", "", time.monotonic()
        self._requests += 1
        self.idle.clear()
        try:
            async with aclosing(self._events(name, await self._admit(name, request))) as events:
                yield events
            code = "OK"
        except ServiceError as error:
            code, detail, error.request_id = error.code, str(error), name
            raise
        except asyncio.CancelledError:
            code = "CANCELLED"
            raise
        finally:
            self._requests -= 1
            if not self._requests:
                self.idle.set()
            self.metrics.requests.labels(code).inc()
            log.info("%s: %s after %.2f s %s", name, code, time.monotonic() - start, detail)

    async def _admit(self, name: str, request: GenerateRequest) -> GenerateRequest:
        if self.draining:
            raise Unavailable("the server is shutting down")
        if self._requests > self._width + self._config.max_queue:
            raise QueueFull(f"{QUEUE_FULL} ({self._config.max_queue}); try again later")
        request = await asyncio.to_thread(resolve, request, self._model)
        for obstacle in self.router.obstacles().values():
            raise obstacle
        prompt = f", prompt {request.prompt!r}" if self._config.log_prompts else ""
        size = f"{request.count} × {request.width}x{request.height}"
        log.info("%s: %s, %d steps, seed %d%s", name, size, request.steps, request.seed, prompt)
        return request

    async def _events(self, name: str, request: GenerateRequest) -> AsyncGenerator[Event, None]:
        """Each output runs as a task of its own, so a client that stops reading holds no slot and no replica."""
        events: asyncio.Queue[Progress | None] = asyncio.Queue()
        running: deque[asyncio.Task[Finished]] = deque()

        try:
            for index in range(request.count):
                for ahead in range(index + len(running), min(index + self._width, request.count)):
                    running.append(asyncio.create_task(self._produce(name, request, ahead, events.put_nowait)))
                    running[-1].add_done_callback(lambda _: events.put_nowait(None))
                while not (running[0].done() and events.empty()):
                    if (progress := await events.get()) is not None:
                        yield progress
                yield running.popleft().result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _produce(
        self, name: str, request: GenerateRequest, index: int, emit: Callable[[Progress], None]
    ) -> Finished:
        def report(progress: Progress) -> None:
            progress.index = index
            emit(progress)

        start, task = time.monotonic(), OutputTask(f"{name}.{index}", single(request, index), report)
        if not self.router.ready:
            report(Progress(stage="queued", queue_position=self._slots.waiting + 1))
        slot = await self._slots.acquire(lambda place: report(Progress(stage="queued", queue_position=place)))
        try:
            task.timings["queue"] = time.monotonic() - start
            data = await self.router.run(task)
        finally:
            self._slots.release(slot)
        output = Output(
            index=index,
            seed=task.request.seed,
            format=request.format,
            size=len(data),
            crc32=checksum(data),
            timings={**task.timings, "total": time.monotonic() - start},
            request_id=name,
        )
        return Finished(output, data)


def _warm_up_request(config: Config, model: ModelInfo) -> GenerateRequest | None:
    if not config.warm_up:
        return None
    # Compiled code is specific to the size, so then it is worth warming up at the default one.
    kept = ("steps", *model.required)
    settings = {key: value for key, value in model.warm_up.items() if key in kept or not config.compile}
    return resolve(GenerateRequest(prompt="warm-up", seed=0, **settings), model)
