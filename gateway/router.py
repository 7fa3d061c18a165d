"""Takes each output through the stages, on whichever replicas are free, and tries again when one is lost."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import grpc

from ..api.errors import GaveUp, ResultLost, ServiceError, Unavailable, error_named
from ..api.options import PREVIEW, STAGES
from ..api.request import pictures_of, single
from ..protos.internal.stage_pb2 import RunRequest, RunResponse
from ..protos.link import StageLink
from ..protos.v1.api_pb2 import GenerateRequest, Preview, Progress
from ..protos.wire import WireError
from .metrics import Metrics
from .pool import Pool
from .topology import Readiness, Replica, Topology

log = logging.getLogger(__name__)

BENCH = 1.0  # seconds that a replica sits out after an error, while the controller finds out whether it is dead
MOST_LOST_RESULTS = 10

WarmUp = Callable[[Replica], GenerateRequest | None]  # gives the request that a new replica runs before it serves


@dataclass
class OutputTask:
    """One output of a request."""

    name: str
    request: GenerateRequest
    report: Callable[[Progress | Preview], None] = lambda event: None
    # The caller's message, for its pictures. All outputs share it.
    upload: GenerateRequest = field(default_factory=GenerateRequest)
    timings: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    workers_lost: int = 0
    cached_steps: int = 0
    previews: list[asyncio.Task[None]] = field(default_factory=list)
    previewed_step: int = 0

    def message(self, key: str, source: "Held | None") -> RunRequest:
        message = RunRequest(
            key=key, request=self.request.SerializeToString() + pictures_of(self.upload).SerializeToString()
        )
        if source:
            message.source_address, message.source_key = source.link.address, source.key
        return message


@dataclass(frozen=True)
class Held:
    """A result that a stage keeps until `call` is cancelled."""

    link: StageLink
    key: str
    call: grpc.aio.UnaryStreamCall


class Router:
    """Knows the replicas that are serving, warms up new ones, and runs outputs through them."""

    def __init__(self, secret: str, max_tries: int, warm_up: WarmUp, metrics: Metrics) -> None:
        self._secret, self._max_tries, self._warm_up, self._metrics = secret, max_tries, warm_up, metrics
        self.topology = Topology()
        self.slowdowns: dict[str, list[str]] = {}  # by address, as of each replica's latest job
        self._cold: dict[str, str] = {}  # by address: why a replica's warm-up failed
        self._pools: dict[str, Pool[StageLink]] = {stage: Pool() for stage in STAGES}
        self._lives: dict[str, asyncio.Task[None]] = {}  # by address

    @property
    def ready(self) -> bool:
        return all(pool.members for pool in self._pools.values())

    @property
    def readiness(self) -> Readiness:
        warm = sum(len(pool.members) for pool in self._pools.values())
        return Readiness(self.ready, warm, next(iter(self._cold.values()), None))

    def obstacles(self) -> dict[str, ServiceError]:
        """For each stage that has no replica serving, and none on its way, the reason."""
        found: dict[str, ServiceError] = {}
        for stage in STAGES:
            reasons = [self._cold.get(one.address) for one in self.topology.replicas if one.stage == stage]
            if failure := self.topology.failures.get(stage):
                reasons.append(failure.message)
            if reasons and all(reasons):
                found[stage] = Unavailable(str(reasons[0]))
        return found

    async def update(self, topology: Topology) -> None:
        self.topology = topology
        replicas = {replica.address: replica for replica in topology.replicas}
        gone = [self._lives.pop(address) for address in self._lives.keys() - replicas.keys()]
        for address in replicas.keys() - self._lives.keys():
            self._lives[address] = asyncio.create_task(self._live(replicas[address]))
        for life in gone:
            life.cancel()
        await asyncio.gather(*gone, return_exceptions=True)
        for stage, failure in self.obstacles().items():
            self._pools[stage].turn_away(failure)

    async def run(self, task: OutputTask, pools: Mapping[str, Pool[StageLink]] | None = None) -> bytes:
        for _ in range(MOST_LOST_RESULTS):
            try:
                return await self._through(task, pools or self._pools)
            except ResultLost as failure:
                reason = str(failure)
                log.warning("%s: starting again: %s", task.name, reason)
        raise GaveUp(f"gave up after losing {MOST_LOST_RESULTS} results between stages: {reason}")

    async def _live(self, replica: Replica) -> None:
        """A replica's whole time with this gateway: it is warmed up, serves, and is cancelled when it is gone."""
        stage, address, warm_up = replica.stage, replica.address, self._warm_up(replica)
        link = StageLink(address, self._secret)
        try:
            while warm_up is not None:
                earlier = {name: self._pools[name] for name in STAGES[: STAGES.index(stage)]}
                try:
                    await self.run(OutputTask("warm-up", warm_up), earlier | {stage: Pool([link])})
                    self._cold.pop(address, None)
                    break
                except ServiceError as failure:
                    self._cold[address] = f"warming up failed: {failure}"
                    log.error("%s", self._cold[address])
                    await asyncio.sleep(5 * BENCH)
            self._pools[stage].add(link)
            await asyncio.Future()
        finally:
            self._cold.pop(address, None)
            self.slowdowns.pop(address, None)
            self._pools[stage].discard(link)
            await link.close()

    async def _through(self, task: OutputTask, pools: Mapping[str, Pool[StageLink]]) -> bytes:
        held: Held | None = None
        try:
            for stage, pool in pools.items():
                source, held = held, await self._stage(task, stage, pool, held)
                if source:
                    source.call.cancel()
                if task.previews:
                    await asyncio.wait(task.previews)
            assert held is not None
            return await held.link.fetch(held.key)
        except (ConnectionError, WireError) as error:
            raise ResultLost(f"the result could not be fetched: {error}") from None
        finally:
            for preview in task.previews:
                preview.cancel()
            if held:
                held.call.cancel()

    async def _stage(self, task: OutputTask, stage: str, pool: Pool[StageLink], source: Held | None) -> Held:
        again = False
        while True:
            asked = time.monotonic()
            link = await pool.acquire(first=again)
            began, rest = time.monotonic(), 0.0
            task.timings["queue"] += began - asked
            try:
                held = await self._attempt(task, stage, link, source)
                task.timings[stage] = time.monotonic() - began
                self._metrics.latency.labels(stage).observe(task.timings[stage])
                return held
            except Unavailable as failure:
                again, rest = True, BENCH
                log.warning("%s: lost a %s worker: %s", task.name, stage, failure)
                if task.workers_lost >= self._max_tries:
                    cause = self.topology.last_faults.get(stage, failure)
                    message = f"gave up after losing a worker {task.workers_lost} times, the last in {stage}: {cause}"
                    raise GaveUp(message) from None
            finally:
                self._metrics.busy.labels(stage).inc(time.monotonic() - began)
                if rest:
                    asyncio.get_running_loop().call_later(rest, pool.release, link)
                else:
                    pool.release(link)

    async def _attempt(self, task: OutputTask, stage: str, link: StageLink, source: Held | None) -> Held:
        key, call, last_step = f"{task.name}/{secrets.token_hex(4)}", None, None
        try:
            call = link.run(task.message(key, source))
            while not (event := await link.next_event(call)).done:
                if event.failure_kind:
                    raise error_named(event.failure_kind, event.failure)
                now = time.monotonic()
                if last_step is not None:
                    self._metrics.steps.inc()
                    self._metrics.step_rate.set(1 / max(now - last_step, 1e-6))
                last_step = now
                if event.steps:
                    task.cached_steps = event.cached_steps
                task.report(Progress(stage=stage, step=event.step, steps=event.steps))
                if event.prediction_key and event.step > task.previewed_step:  # a second try repeats none
                    preview = self._preview(task, Held(link, event.prediction_key, call), event, task.previews[-1:])
                    task.previews.append(asyncio.create_task(preview))
                    task.previewed_step = event.step
            self.slowdowns[link.address] = list(event.slowdowns)
            return Held(link, key, call)
        except BaseException as error:
            if call:
                call.cancel()
            if not isinstance(error, ConnectionError | Unavailable):
                raise
            # Only a worker that had begun this task can have been killed by it.
            task.workers_lost += last_step is not None
            raise Unavailable(str(error)) from None

    async def _preview(self, task: OutputTask, source: Held, at: RunResponse, after: list[asyncio.Task[None]]) -> None:
        """Has a decoder draw a prediction while the denoiser carries on. One that is lost is not tried again."""
        await asyncio.gather(*after)
        drawing = OutputTask(task.name, single(task.request, 0), upload=task.upload)
        drawing.request.format, pool = PREVIEW, self._pools["decode"]
        try:
            link = await pool.acquire()
            try:
                held = await self._attempt(drawing, "decode", link, source)
            finally:
                pool.release(link)
            try:
                task.report(Preview(step=at.step, steps=at.steps, data=await link.fetch(held.key)))
            finally:
                held.call.cancel()
        except (ServiceError, ConnectionError, WireError) as error:
            log.warning("%s: no preview of step %d: %s", task.name, at.step, error)
