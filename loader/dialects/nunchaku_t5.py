"""Nunchaku's 4-bit T5: AWQ in groups of 128, in the same order of codes as its modulation layers."""

import torch

from ..files.checkpoint import Checkpoint
from ..stored import StoredModel
from .base import Dialect
from .packed import awq_from

GROUP, PADDING = 128, 8  # the groups are padded to a multiple of the second


def _detect(checkpoint: Checkpoint) -> bool:
    return any(key.endswith(".scaled_zeros") for key in checkpoint.tensors)


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    for name in contents.modules_with("qweight", "scales", "scaled_zeros"):
        halves, scales, zeros = contents.take_all(name, "qweight", "scales", "scaled_zeros")
        quads, k = halves.matrix()
        halves.expect((quads, k + -k % GROUP), (torch.int16,))
        words = halves.derive((quads, k // 2), torch.int32, lambda values: values.view(torch.int32))
        contents.linears[name] = awq_from(words, scales, zeros, GROUP, PADDING)


DIALECT = Dialect("nunchaku_t5", _detect, _read)
