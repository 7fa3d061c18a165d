"""Precise steps: the denoisers' quantized layers take their activations unrounded.

In such a step, each kernel that rounds activations is pointed at its `forward_unrounded`. Compiled
blocks then run eagerly, and modulation is not computed ahead.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ...api.errors import InvalidRequest
from ...kernels.backend import Kernel
from ...kernels.schemes.base import FULL


class RoundingLayers:
    """The layers of a stage's denoisers that round their activations."""

    def __init__(self, denoisers: Iterable[nn.Module]) -> None:
        self.layers: list[Kernel] = []
        for denoiser in denoisers:
            for layer in denoiser.modules():
                if isinstance(layer, Kernel) and _rounds(layer):
                    self.layers.append(layer)

    def check(self) -> None:
        """Refuse precise steps if a layer's weights are in a form that needs rounded inputs."""
        for layer in self.layers:
            if not layer.can_skip_rounding():
                problem = layer.problem
                raise InvalidRequest(
                    f"precise_steps cannot be used with {problem.scheme.name} "
                    f"{problem.precision} layers on {problem.target}, whose back end reads only "
                    "rounded activations. Load the model with --activations 8 or full"
                )

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Leave the activations unrounded inside. Compiled blocks must run eagerly meanwhile."""
        for layer in self.layers:
            vars(layer)["forward"] = layer.forward_unrounded
        try:
            yield
        finally:
            for layer in self.layers:
                del vars(layer)["forward"]


def _rounds(layer: Kernel) -> bool:
    wraps_another = any(isinstance(child, Kernel) for child in layer.children())
    return layer.problem.activation_bits != FULL and not wraps_another
