"""Weight-only INT4 with zero points: W[n, k] = codes[n, k] · scales[n, k // 64] + zeros[n, k // 64], codes unsigned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numbers import divide, pack_nibbles, spread, unpack_nibbles
from .base import FULL, OUT, Axis, Field, Scheme, Tensors

GROUP = 64


@dataclass(frozen=True)
class Awq(Scheme):
    """4-bit weights with a scale and a zero point for each 64 inputs. Activations are never quantized."""

    name = "awq"
    weight_bits = 4
    activation_choices = (FULL,)

    activation_bits: int = FULL
    scale_dtype: torch.dtype = torch.bfloat16  # or float16

    @property
    def fields(self) -> dict[str, Field]:
        per_group = Field((OUT, Axis("in", GROUP)), self.scale_dtype)
        return {"codes": Field((OUT, Axis("in", 2)), torch.uint8), "scales": per_group, "zeros": per_group}

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        groups = weight.unflatten(-1, (-1, GROUP))
        zeros = groups.amin(-1).to(self.scale_dtype)
        scales = ((groups.amax(-1) - zeros) / 15).to(self.scale_dtype)
        codes = divide(groups - zeros[..., None], scales[..., None]).round().clamp(0, 15)
        return {"codes": pack_nibbles(codes.flatten(-2).to(torch.uint8)), "scales": scales, "zeros": zeros}

    def dequantize(self, tensors: Tensors) -> Tensor:
        codes = unpack_nibbles(tensors["codes"]).float()
        scales, zeros = (spread(tensors[name].float(), GROUP, codes.shape[-1]) for name in ("scales", "zeros"))
        return codes * scales + zeros
