"""Lays the replicas out on GPUs or CPUs. Pure arithmetic: no Ray.

Ray packs fractional GPU requests onto one card, and NCCL refuses two ranks of a group on one card. So Quadtone
reserves whole GPUs, one in each bundle of a placement group, and decides for itself which ranks share a bundle.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..api.config import Stages
from ..api.mesh import Mesh

Resources = Mapping[str, float]

# Reserved for a rank that states no `cpus`. Stages mostly take turns, so they need not have a core each.
TOKEN_CPU = 0.1
LARGEST_USUAL_NODE = 8  # GPUs


class PlacementError(ValueError):
    pass


@dataclass(frozen=True)
class Placed:
    """One replica. Rank r sits in bundle `bundles[r]` of placement group `group`."""

    stage: str
    replica: int
    group: int
    bundles: tuple[int, ...]
    mesh: Mesh
    cpus: float
    gpu_share: float  # 0 on a CPU

    def __str__(self) -> str:
        return f"{self.stage} replica {self.replica}"


@dataclass
class Layout:
    """The resources to reserve, and which of them each replica takes."""

    groups: list[list[dict[str, float]]] = field(default_factory=list)  # the bundles of each placement group
    replicas: list[Placed] = field(default_factory=list)

    def total(self, resource: str) -> float:
        return round(sum(bundle.get(resource, 0) for group in self.groups for bundle in group), 4)

    def sharing(self) -> set[tuple[str, ...]]:
        """The tenants of each kind of GPU: a stage's name for each of its ranks there."""
        tenants: dict[tuple[int, int], list[str]] = {}
        for placed in self.replicas:
            for bundle in placed.bundles:
                tenants.setdefault((placed.group, bundle), []).append(placed.stage)
        return {tuple(sorted(stages)) for stages in tenants.values()}


def lay_out(stages: Stages, gpus: float | None) -> Layout:
    """The roomiest layout within `gpus`, else the tightest. None means CPUs."""
    if gpus is None:
        return _pack(stages, {name: 0.0 for name, _ in stages.items()})
    layouts = [
        _pack(stages, {name: stage.gpu_share or shares[name] for name, stage in stages.items()})
        for shares in _default_shares(stages)
    ]
    return next((layout for layout in layouts if layout.total("GPU") <= gpus), layouts[-1])


def shortfall(layout: Layout, nodes: Sequence[Resources]) -> str | None:
    """What is needed and what there is, if the layout does not fit on the nodes."""
    free = [dict(node) for node in nodes]
    for bundle in sorted((bundle for group in layout.groups for bundle in group), key=lambda b: -b["CPU"]):
        node = next((node for node in free if _holds(node, [bundle])), None)
        if node is None:
            have = {name: sum(node.get(name, 0) for node in nodes) for name in ("GPU", "CPU")}
            counts = {(one.stage, one.mesh): one.replica + 1 for one in layout.replicas}
            wanted = ", ".join(f"{stage} {count} × {mesh}" for (stage, mesh), count in counts.items())
            return (
                f"this deployment ({wanted}) needs {layout.total('GPU'):g} GPUs and {layout.total('CPU'):g} CPUs; "
                f"{have['GPU']:g} GPUs and {have['CPU']:g} CPUs are free, on {len(nodes)} nodes"
            )
        for name, amount in bundle.items():
            node[name] -= amount
    return None


def strategy(group: Sequence[Resources], free: Sequence[Resources], sizes: Sequence[Resources]) -> str:
    """One node for the whole group wherever that is possible. `sizes` is the nodes' totals."""
    if any(_holds(node, group) for node in free):
        return "STRICT_PACK"
    if shortfall(Layout([[dict(bundle) for bundle in group]]), free) is None:
        return "PACK"
    # The nodes are yet to come. They will probably be like those that there are.
    alike = [node for node in sizes if _holds(node, group[:1])]
    fits = any(_holds(node, group) for node in alike) if alike else len(group) <= LARGEST_USUAL_NODE
    return "STRICT_PACK" if fits else "PACK"


def _holds(node: Resources, bundles: Sequence[Resources]) -> bool:
    return all(sum(bundle.get(name, 0) for bundle in bundles) <= node.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def _default_shares(stages: Stages) -> Iterator[dict[str, float]]:
    """From a GPU for every rank down to all stages on the denoiser's. Denoiser ranks never share with each other."""
    yield {"encode": 1, "denoise": 1, "decode": 1}
    yield {"encode": 0.5, "denoise": 1, "decode": 0.5}
    rest = 4000 // (stages.encode.replicas + stages.decode.replicas) / 10_000  # Ray counts in ten-thousandths
    yield {"encode": 0.4, "denoise": 0.6, "decode": 0.4}
    yield {"encode": rest, "denoise": 0.6, "decode": rest}


def _pack(stages: Stages, shares: Mapping[str, float]) -> Layout:
    """Widest first, each on the emptiest GPUs: a share books no memory, so crowding one card would fill it."""
    layout, room = Layout(), list[list[float]]()
    for name, stage in sorted(stages.items(), key=lambda item: (-item[1].mesh.size, -shares[item[0]])):
        share, cpus, size = shares[name], stage.cpus or TOKEN_CPU, stage.mesh.size
        for replica in range(stage.replicas):
            fitting = ([i for i, left in enumerate(group) if share and left >= share - 1e-6] for group in room)
            options = [(i, b) for i, b in enumerate(fitting) if len(b) >= size]
            index, bundles = max(options, key=lambda option: max(room[option[0]]), default=(len(room), []))
            if not bundles:
                room.append([1.0] * size)
                layout.groups.append([{"CPU": 0.0, "GPU": 1.0} if share else {"CPU": 0.0} for _ in range(size)])
                bundles = list(range(size))
            bundles = sorted(bundles, key=lambda i: -room[index][i])[:size]
            for bundle in bundles:
                room[index][bundle] -= share
                layout.groups[index][bundle]["CPU"] = round(layout.groups[index][bundle]["CPU"] + cpus, 4)
            layout.replicas.append(Placed(name, replica, index, tuple(bundles), stage.mesh, cpus, share))
    return layout
