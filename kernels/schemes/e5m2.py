"""Weight-only FP8 with two bits of mantissa: W[n, k] = codes[n, k] · scales[n]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numbers import E5M2, divide
from .base import FULL, IN, OUT, Field, Scheme, Tensors


@dataclass(frozen=True)
class E5m2(Scheme):
    """8-bit floats that are the upper half of a float16, with a scale for each output."""

    name = "e5m2"
    weight_bits = 8
    activation_choices = (FULL,)

    activation_bits: int = FULL

    @property
    def fields(self) -> dict[str, Field]:
        return {"codes": Field((OUT, IN), E5M2), "scales": Field((OUT, None), torch.float32)}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        scales = weight.abs().amax(-1, keepdim=True) / torch.finfo(E5M2).max
        return {"codes": divide(weight, scales).to(E5M2), "scales": scales}

    def dequantize(self, tensors: Tensors) -> Tensor:
        return tensors["codes"].float() * tensors["scales"]
