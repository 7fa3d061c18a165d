"""What a controller is given, and what it leaves for the one that replaces it."""

import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..api.config import Config
from ..gateway.topology import Replica
from .placement import Layout, Placed
from .worker import LoadEngine, RankActor


class Rank(NamedTuple):
    """A worker's actor, and the name by which another controller can find it."""

    name: str
    actor: Any


@dataclass(frozen=True)
class Blueprint:
    """All that a controller needs to start workers."""

    name: str  # unique in the cluster. It begins the names of the placement groups, and is the workers' namespace
    config: Config
    load: LoadEngine
    prepare: Callable[[], object]  # what a spare can do before it knows its stage
    log_level: int
    secret: str = field(repr=False)

    def spawn(self, group: PlacementGroup, bundle: int, gpu_share: float = 0) -> Rank:
        """It outlives the controller, and dies with its placement group. The bundle has booked its CPUs."""
        name, place = secrets.token_hex(8), PlacementGroupSchedulingStrategy(group, bundle)
        kind: Any = ray.remote(RankActor)
        options = {"num_cpus": 0, "num_gpus": gpu_share, "scheduling_strategy": place}
        kind = kind.options(name=name, namespace=self.name, lifetime="detached", **options)
        return Rank(name, kind.remote(self.secret, self.config.stall_timeout, self.log_level))


class Loaded(NamedTuple):
    replica: Replica
    ranks: tuple[str, ...]  # their actors' names


@dataclass
class Ledger:
    """A controller's state. The command's process keeps the latest copy, and a new controller goes on from that."""

    layout: Layout
    loaded: dict[Placed, Loaded] = field(default_factory=dict)
    restarts: Counter[str] = field(default_factory=Counter)
    last_faults: dict[str, str] = field(default_factory=dict)  # by stage
