"""Weights that are not quantized."""

from dataclasses import dataclass

from torch import Tensor

from .base import FULL, IN, OUT, Field, Scheme, Tensors


@dataclass(frozen=True)
class Dense(Scheme):
    """A plain weight matrix, as a scheme, so that sharding treats every layer alike."""

    name = "dense"
    weight_bits = FULL
    activation_choices = (FULL,)

    activation_bits: int = FULL

    @property
    def fields(self) -> dict[str, Field]:
        return {"weight": Field((OUT, IN))}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight}

    def dequantize(self, tensors: Tensors) -> Tensor:
        return tensors["weight"].float()
