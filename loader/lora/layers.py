"""LoRA on a layer of any scheme: a low-rank branch beside it, in the compute dtype. No weight is ever changed."""

import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...kernels.schemes.base import IN, OUT
from ..errors import CheckpointError
from ..layers import ParallelLinear, StandIn
from ..planning.plan import Plan
from .file import Pair

Factors = tuple[Tensor, Tensor]  # down (inputs, rank) and up (outputs, rank), of one rank's shard


class Adapted(StandIn):
    """`base(x) + (x down) upᵀ`, where `down` and `up` hold the selected adapters side by side.

    The factors are not buffers: they change between requests, so they stay on the device when a block is offloaded.
    """

    def __init__(self, base: nn.Module, adapters: Mapping[str, Factors]) -> None:
        down, up = next(iter(adapters.values()))
        super().__init__(len(down), len(up), down.dtype, down.device)
        self.base, self.adapters = base, adapters
        self.selected: Factors | None = None

    def select(self, weights: Mapping[str, float], fixed_shape: bool = False) -> None:
        """With `fixed_shape`, adapters that are not wanted stay in as zeros, so that compiled code is reused."""
        downs, ups = [], []
        for name, (down, up) in self.adapters.items():
            if (weight := weights.get(name, 0.0)) or fixed_shape:
                downs.append(down if weight else torch.zeros_like(down))
                ups.append(up if weight == 1 else up * weight)
        self.selected = (_beside(downs), _beside(ups)) if downs else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        if self.selected is None:
            return y
        down, up = self.selected
        low = x.reshape(-1, x.shape[-1]).to(down.dtype) @ down
        return y.reshape(-1, y.shape[-1]).addmm_(low, up.T).view(y.shape)


def attach(
    plan: Plan, adapters: Mapping[str, Mapping[str, Pair]], device: torch.device, fixed_shape: bool = False
) -> list[Adapted]:
    """Give the layers of a filled model their branches. `adapters` has each adapter's pairs by layer.

    With `fixed_shape`, zeros give a layer the same rank in every block. Blocks that differ are compiled separately,
    and torch gives up at the ninth.
    """
    attached, padding = [], _padding(plan, adapters) if fixed_shape else {}
    for name, layer in plan.layers.items():
        factors = {key: _read(pairs[name], plan, name, device) for key, pairs in adapters.items() if name in pairs}
        if rank := padding.get(name):
            up, down = (
                torch.zeros(n, rank, dtype=layer.choice.problem.dtype, device=device) for n in layer.window.shape
            )
            factors[""] = down, up  # no adapter has that name
        if not factors:
            continue
        # Inside a parallel layer, so that the branch sees this rank's inputs and shares the layer's one collective.
        place = f"{name}.kernel" if isinstance(plan.model.get_submodule(name), ParallelLinear) else name
        attached.append(Adapted(plan.model.get_submodule(place), factors).eval())
        plan.model.set_submodule(place, attached[-1])
    return attached


def _padding(plan: Plan, adapters: Mapping[str, Mapping[str, Pair]]) -> dict[str, int]:
    """By how much each layer's rank falls short of the highest that it has in any block."""
    ranks = {
        name: sum(pairs[name].down.shape[0] for pairs in adapters.values() if name in pairs) for name in plan.layers
    }
    roles = {name: re.sub(r"\.\d+\.", ".", name, count=1) for name in ranks}
    highest: Counter[str] = Counter()
    for name, role in roles.items():
        highest[role] = max(highest[role], ranks[name])
    return {name: highest[role] - ranks[name] for name, role in roles.items()}


def _read(pair: Pair, plan: Plan, name: str, device: torch.device) -> Factors:
    window, dtype = plan.layers[name].window, plan.layers[name].choice.problem.dtype
    down = window.cut(pair.down.transposed(), (IN, None), dtype, device)
    up = (window.cut(pair.up, (OUT, None), torch.float32, device) * pair.scale).to(dtype)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise CheckpointError(f"the LoRA's {pair.up.key}, its partner or its alpha holds NaN or infinity in {dtype}")
    return down, up


def _beside(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim=1)
