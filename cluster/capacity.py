"""What a Ray cluster has, and could have."""

import ray

from ..api.config import Config
from .placement import Layout, PlacementError, Resources, lay_out, shortfall
from .ray_private import autoscaler_ceiling, free_resources


def node_sizes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def place(config: Config) -> Layout:
    """The layout for this cluster. One that cannot fit is an error, unless nodes may yet come."""
    free = free_resources()
    ceiling = autoscaler_ceiling()
    present = sum(node.get("GPU", 0) for node in node_sizes())
    gpus: float | None = None
    if config.device == "cuda" or (config.device == "auto" and (present or ceiling.get("GPU"))):
        free_gpus = sum(node.get("GPU", 0) for node in free)
        gpus = free_gpus + max(0, ceiling.get("GPU", 0) - present)
    layout = lay_out(config.stages, gpus)
    reason = shortfall(layout, free)
    may_grow = bool(ceiling) and shortfall(layout, [ceiling]) is None
    if reason and not (may_grow if config.wait_for_resources is None else config.wait_for_resources):
        raise PlacementError(f"{reason}. Lower --tp, --sp, --encoder-tp, --decoder-tp or --replicas, or add nodes")
    return layout
