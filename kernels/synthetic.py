"""Random layers of any scheme, for checking and timing back ends."""

import torch
from torch import Tensor

from .backend import Problem
from .schemes.base import Weight


def random_weight(problem: Problem, device: torch.device | str = "cpu", seed: int = 0, bias: bool = True) -> Weight:
    """A layer in which every tensor matters. One with a low-rank branch is smoothed too, as SVDQuant's are."""
    generator = torch.Generator(device).manual_seed(seed)
    n, k, rank = problem.out_features, problem.in_features, problem.svd_rank

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    tensors = problem.scheme.quantize(normal(n, k) * (0.5 * normal(n, 1)).exp() * k**-0.5)
    if "input_scale" in problem.scheme.fields:
        tensors["input_scale"] = torch.tensor([0.03], device=device)
    if bias:
        tensors["bias"] = normal(n)
    if rank:
        tensors["smooth"] = (0.3 * normal(k)).exp().bfloat16()
        tensors["down"] = (normal(k, rank) * k**-0.5).bfloat16()
        tensors["up"] = (normal(n, rank) * 0.3 * rank**-0.5).bfloat16()
    layout = problem.scheme.layout
    typed = {name: tensor.to(layout[name].dtype or problem.dtype) for name, tensor in tensors.items()}
    return Weight(problem.scheme, n, k, typed)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error. NaN where either holds one, so `error <= limit` fails."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
