"""The Ray actor that places the workers, watches them, and replaces a whole group when one of its ranks fails."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..api.config import Config
from ..api.logs import configure_logs
from ..gateway.topology import Replica, StartFailure, Topology
from .capacity import node_sizes
from .placement import Layout, Placed, shortfall, strategy
from .ray_private import free_resources
from .worker import LoadEngine, RankActor, WorkerSpec

log = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_INTERVAL = 0.5
LOADING_PATIENCE = 3  # times the heartbeat timeout: imports hold the interpreter for long stretches
QUIET_RETRIES = 2  # failed starts, before that is reported as a failure
LONGEST_BACKOFF = 30


@dataclass(frozen=True)
class Blueprint:
    """All that a controller needs to start the workers. A replacement is given the same one."""

    name: str  # unique in the cluster
    config: Config
    layout: Layout
    load: LoadEngine
    log_level: int
    secret: str = field(repr=False)

    def group_name(self, index: int) -> str:
        return f"{self.name}-{index}"


class GroupFault(Exception):
    def __init__(self, reason: str, failure: StartFailure | None = None) -> None:
        super().__init__(reason)
        self.failure = failure


class Controller:
    """Keeps every replica running.

    Workers die with it, so nothing is left when it is killed. Its successor finds the placement groups by name.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        configure_logs(blueprint.log_level)
        self._blueprint, self._config = blueprint, blueprint.config
        self._replicas: dict[Placed, Replica] = {}
        self._notices: dict[Placed | None, str] = {}
        self._failures: dict[Placed, StartFailure] = {}
        self._restarts: Counter[str] = Counter()
        self._last_faults: dict[str, str] = {}
        self._task: asyncio.Task[None] | None = None

    async def topology(self) -> Topology:
        """The first call sets the controller going. A fault of its own is raised here."""
        self._task = self._task or asyncio.create_task(self._run())
        if self._task.done():
            self._task.result()
        order = self._blueprint.layout.replicas
        return Topology(
            replicas=tuple(self._replicas[placed] for placed in order if placed in self._replicas),
            complete=len(self._replicas) == len(order),
            notices=tuple(self._notices.values()),
            failures={placed.stage: failure for placed, failure in self._failures.items()},
            restarts=dict(self._restarts),
            last_faults=dict(self._last_faults),
        )

    async def _run(self) -> None:
        layout = self._blueprint.layout
        groups = [await self._reserve(index) for index in range(len(layout.groups))]
        await asyncio.gather(*(self._keep(placed, groups[placed.group]) for placed in layout.replicas))

    async def _reserve(self, index: int) -> PlacementGroup:
        name, bundles = self._blueprint.group_name(index), self._blueprint.layout.groups[index]
        with suppress(ValueError):
            return ray.util.get_placement_group(name)
        free = await asyncio.to_thread(free_resources)
        group = ray.util.placement_group(bundles, strategy(bundles, free, node_sizes()), name=name)
        if shortfall(Layout([bundles]), free) is None:
            await asyncio.to_thread(group.wait, 5)  # so that the next choice sees what this one took
        return group

    async def _keep(self, placed: Placed, group: PlacementGroup) -> None:
        failed_starts, has_served = 0, False
        while True:
            actors = [self._spawn(placed, rank, group) for rank in range(len(placed.bundles))]
            try:
                failed_starts += 1
                replica = await self._start(placed, group, actors)
                failed_starts, has_served, self._replicas[placed] = 0, True, replica
                self._failures.pop(placed, None)
                del self._notices[placed]
                await self._watch(actors, self._config.heartbeat_timeout, replica)
            except GroupFault as fault:
                self._replicas.pop(placed, None)
                self._restarts[placed.stage] += 1
                self._last_faults[placed.stage] = str(fault)
                self._notices[placed] = f"{placed} is being replaced: {fault}"
                log.warning("%s", self._notices[placed])
                # What has loaded before will probably load again.
                if (fault.failure and not has_served) or failed_starts > QUIET_RETRIES:
                    bad_input = bool(fault.failure and fault.failure.bad_input)
                    self._failures[placed] = StartFailure(f"{placed} could not start: {fault}", bad_input)
            for actor in actors:
                ray.kill(actor)
            await asyncio.sleep(min(2 ** min(failed_starts, 10) - 1, LONGEST_BACKOFF))

    def _spawn(self, placed: Placed, rank: int, group: PlacementGroup) -> Any:
        blueprint, threads = self._blueprint, int(placed.cpus) or None
        device = "cuda:0" if placed.gpu_share else "cpu"
        spec = WorkerSpec(placed.stage, placed.replica, rank, placed.mesh, device, threads, placed.gpu_share < 1)
        actor: Any = ray.remote(RankActor)
        return actor.options(
            num_cpus=placed.cpus,
            num_gpus=placed.gpu_share,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, placed.bundles[rank]),
        ).remote(spec, blueprint.load, blueprint.secret, self._config.stall_timeout, blueprint.log_level)

    async def _start(self, placed: Placed, group: PlacementGroup, actors: list[Any]) -> Replica:
        await self._wait_for_processes(placed, group, actors)
        self._notices[placed] = f"{placed} is loading"
        loading = asyncio.create_task(self._load(placed, actors))
        watching = asyncio.create_task(self._watch(actors, LOADING_PATIENCE * self._config.heartbeat_timeout))
        try:
            limit = self._config.load_timeout
            await asyncio.wait([loading, watching], timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                return loading.result()
            if watching.done():
                watching.result()
            raise GroupFault(f"it did not load in {limit:g} s (load_timeout)")
        finally:
            loading.cancel()
            watching.cancel()
            await asyncio.gather(loading, watching, return_exceptions=True)

    async def _wait_for_processes(self, placed: Placed, group: PlacementGroup, actors: list[Any]) -> None:
        """After a node is lost, Ray reserves its bundles again elsewhere, which takes as long as nodes take to come."""
        bundles = Layout([self._blueprint.layout.groups[placed.group]])
        need = ", ".join(f"{bundles.total(name):g} {name}s" for name in ("GPU", "CPU"))
        alive = asyncio.gather(*(_ask(actor.check.remote(), rank) for rank, actor in enumerate(actors)))
        patience = self._config.stall_timeout
        while not alive.done():
            if ray.util.placement_group_table(group)["state"] != "CREATED":
                self._notices[placed] = f"{placed} is waiting for the cluster to provide {need}"
            elif (patience := patience - CHECK_INTERVAL) < 0:
                alive.cancel()
                raise GroupFault("its processes did not start")
            else:
                self._notices[placed] = f"{placed} is starting"
            await asyncio.wait([alive], timeout=CHECK_INTERVAL)
        alive.result()

    async def _load(self, placed: Placed, actors: list[Any]) -> Replica:
        store = await _ask(actors[0].open_store.remote(), 0) if len(actors) > 1 else None

        async def start(rank: int) -> Any:
            reply = await _ask(actors[rank].start.remote(store), rank)
            if isinstance(reply, StartFailure):
                raise GroupFault(reply.message, reply)
            return reply

        replies = await asyncio.gather(*map(start, range(len(actors))))
        return Replica(placed.stage, replies[0][0], tuple(worker for _, worker in replies))

    async def _watch(self, actors: list[Any], patience: float, replica: Replica | None = None) -> None:
        """Returns only by raising GroupFault."""
        while True:
            checks = (_ask(actor.check.remote(), rank, patience) for rank, actor in enumerate(actors))
            for rank, (fault, memory) in enumerate(await asyncio.gather(*checks)):
                if fault:
                    raise GroupFault(f"rank {rank} failed: {fault}")
                if replica:
                    replica.workers[rank].memory_bytes = memory
            await asyncio.sleep(CHECK_INTERVAL)


async def _ask(reply: Awaitable[T], rank: int, patience: float | None = None) -> T:
    try:
        async with asyncio.timeout(patience):
            return await reply
    except TimeoutError:
        raise GroupFault(f"rank {rank} did not answer for {patience:g} s") from None
    except OutOfMemoryError:
        raise GroupFault(f"rank {rank} was killed: its node ran out of memory") from None
    except RayActorError:
        raise GroupFault(f"rank {rank} died") from None
    except RayError as error:
        raise GroupFault(f"rank {rank}: {str(error).strip().splitlines()[-1]}") from None
