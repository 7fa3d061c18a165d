"""The service that every transport calls. It holds no model, and knows nothing of how a caller reached it."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from importlib.metadata import version

from ..api.config import Config
from ..api.errors import QueueFull, ServiceError, Unavailable
from ..api.model_info import ModelInfo
from ..api.options import OPTIONS, STAGES
from ..api.request import has_pictures, resolve, settings_of
from ..protos.transport import QUEUE_FULL
from ..protos.v1.api_pb2 import GenerateRequest, InfoResponse
from .admission import Uploads
from .credentials import Caller
from .generation import Generation, Pipeline
from .metrics import Metrics
from .pool import Pool
from .router import Router
from .slowdowns import slowdowns
from .topology import Replica

log = logging.getLogger(__name__)

MAX_UNREAD_BYTES = 1 << 30  # of finished outputs that their callers have yet to read


class Service:
    """Checks and queues requests, and yields their events. It fails only with the errors of `api/errors.py`."""

    def __init__(self, config: Config, model: ModelInfo, secret: str) -> None:
        self._config, self.model, self._version = config, model, version("quadtone")
        self.metrics = Metrics()
        self.router = Router(secret, config.max_tries, partial(_warm_up_request, config, model), self.metrics)
        # Enough outputs to keep every replica busy, and no more: each may leave a result held between stages.
        self.width = sum(stage.replicas for _, stage in config.stages.items()) + 1
        self._slots = Pool(range(self.width))
        self._pipeline, self._generations = Pipeline(self._slots, self.router), set[Generation]()
        self.uploads = Uploads(config.max_upload_mib << 20)
        self.draining, self.idle = False, asyncio.Event()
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
            model=self.model.name,
            family=self.model.family,
            defaults=GenerateRequest(**self.model.defaults, format=self.model.formats[0]),
            workers=sorted(workers, key=lambda worker: (STAGES.index(worker.stage), worker.replica, worker.rank)),
            loras=self.model.loras,
            queued=self._slots.waiting,
            running=self._slots.in_use,
            restarts=topology.restarts,
            notices=[*topology.notices, *filter(None, failures)],
            version=self._version,
            slowdowns=slowdowns(topology.replicas, self.router.slowdowns, self._config.device),
            draining=self.draining,
            options=[name for name in OPTIONS if name in self.model.fields],
            schedulers=self.model.schedulers,
        )

    @asynccontextmanager
    async def generate(
        self, request: GenerateRequest, caller: Caller, job: str | None = None, first: int = 0
    ) -> AsyncIterator[Generation]:
        """Entering admits the request, or raises. Leaving cancels what is left of it, and logs how it ended.

        A job gives its id, and the first output that it still lacks. It has had its own queue, so this one takes it.
        """
        name, code, detail, start = job or secrets.token_hex(6), "UNKNOWN", "", time.monotonic()
        generation = Generation(name, request, self._pipeline, first)
        try:
            if job:
                self.check_open()
            else:
                self.check_queue()
            self._generations.add(generation)
            self.idle.clear()
            generation.request = await self.resolve(request)
            self._admit(generation, caller)
            async with aclosing(generation.events):
                yield generation
            code = "OK"
        except ServiceError as error:
            code, detail, error.request_id = error.code, str(error), name
            raise
        except asyncio.CancelledError:
            code = "CANCELLED"
            raise
        finally:
            self._generations.discard(generation)
            if not self._generations:
                self.idle.set()
            self.metrics.requests.labels(code).inc()
            log.info("%s: %s after %.2f s %s", name, code, time.monotonic() - start, detail)

    def check_open(self) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")

    def check_queue(self) -> None:
        """Raises if no request would be admitted now. One that waits only for its reader takes no place."""
        self.check_open()
        if sum(one.has_work for one in self._generations) >= self.width + self._config.max_queue:
            raise QueueFull(f"{QUEUE_FULL} ({self._config.max_queue}); try again later")
        if sum(one.unread_bytes for one in self._generations) > MAX_UNREAD_BYTES:
            raise QueueFull(f"{QUEUE_FULL} of results that their callers are not reading; try again later")

    async def resolve(self, request: GenerateRequest) -> GenerateRequest:
        """Checks a request, and gives its settings with every default and a seed."""

        def check() -> GenerateRequest:
            return settings_of(resolve(request, self.model))

        return await self.uploads.decode(check) if has_pictures(request) else check()

    def _admit(self, generation: Generation, caller: Caller) -> None:
        for obstacle in self.router.obstacles().values():
            raise obstacle
        request = generation.request
        prompt = f", prompt {request.prompt!r}" if self._config.log_prompts else ""
        size = f"{request.count} × {request.width}x{request.height}, {request.steps} steps"
        log.info("%s: %s, seed %d, key %s%s", generation.name, size, request.seed, caller.name, prompt)


def _warm_up_request(config: Config, model: ModelInfo, replica: Replica) -> GenerateRequest | None:
    if not config.warm_up:
        return None
    # Compiled code serves every size, but its kernels are tuned for the first that it sees.
    devices = (worker.device.partition(":")[0] for worker in replica.workers)
    full_size = replica.stage == "denoise" and any(map(config.compiles, devices))
    kept = ("steps", *model.required)
    settings = {key: value for key, value in model.warm_up.items() if key in kept or not full_size}
    return resolve(GenerateRequest(prompt="warm-up", seed=0, **settings), model)
