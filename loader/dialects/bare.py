"""Weights that were simply cast to e4m3, with no scales and no config."""

from torch import Tensor

from ...kernels.numbers import E4M3, E4M3_MAX
from ...kernels.schemes.base import FULL
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..files.lazy import Lazy
from ..stored import StoredLinear, StoredModel
from .base import Dialect, quantization_config
from .fp8 import fp8_layer, unit_scale


def _detect(checkpoint: Checkpoint) -> bool:
    return not quantization_config(checkpoint) and any(tensor.dtype == E4M3 for tensor in checkpoint.tensors.values())


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    """Only the model knows which tensors belong to linears, so the plan calls `bare_layer` and upcasts the rest."""


def bare_layer(weight: Lazy) -> StoredLinear:
    def checked(codes: Tensor) -> Tensor:
        # Scaled weights fill e4m3's range, and real ones stay near zero.
        sample = codes[:: max(1, len(codes) // 64)].float().abs()
        if sample.mean() > E4M3_MAX / 64 and sample.max() > E4M3_MAX / 2:
            raise CheckpointError(
                f"{weight.key} fills the FP8 range, so it was scaled, but {weight.key}_scale is missing"
            )
        return codes

    return fp8_layer(weight.map(E4M3, checked), unit_scale(weight.key), bits=FULL)


DIALECT = Dialect("bare fp8", _detect, _read)
