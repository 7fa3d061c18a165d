"""Reads and writes `quant_method: svdquant`.

It is row-major NVFP4 or INT4, with smoothing and a low-rank branch.

For a layer of N outputs, K inputs and rank R:

- `qweight` is (N, K/2), with the even input in the low nibble.
- NVFP4 has `wscales` (K/16, N) in e4m3, `wcscales` and `wtscale`.
- INT4 has `wscales` (K/64, N) in bfloat16.
- `smooth_factor` divides the input. `proj_down` (K, R) and `proj_up` (N, R) see it unsmoothed.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...kernels.numbers import E4M3
from ...kernels.schemes import Int4, Nvfp4
from ...kernels.schemes.base import Scheme, Weight
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..files.lazy import Lazy
from ..names import join
from ..stored import StoredLinear, StoredModel
from .base import Config, Dialect, names_in, outer_scale, quantization_config, setting
from .ignored import cross_check

FORMAT_VERSION = 1
SCHEMES = {"nvfp4": Nvfp4, "int4": Int4}


def _detect(checkpoint: Checkpoint) -> bool:
    return quantization_config(checkpoint).get("quant_method") == "svdquant"


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    config = quantization_config(checkpoint)
    setting(config, "format_version", FORMAT_VERSION)
    setting(config, "act_unsigned", False)
    precision = setting(config, "precision", *SCHEMES)
    scheme = SCHEMES[precision](setting(config, "activation_bits", 4, 16))
    rank = config.get("rank", 32)
    if not isinstance(rank, int) or rank <= 0:
        raise CheckpointError(
            f"quantization_config has rank={rank!r}; it must be a positive integer"
        )
    for name in contents.modules_with("qweight", "wscales", "smooth_factor"):
        contents.linears[name] = _layer(contents, name, scheme, rank)
    cross_check(contents, names_in(config, "modules_to_not_convert"))


def _layer(contents: StoredModel, name: str, scheme: Scheme, rank: int) -> StoredLinear:
    def take(suffix: str) -> Lazy:
        return contents.take(join(name, suffix))

    codes = take("qweight")
    n, half = codes.matrix()
    k = 2 * half
    group = scheme.input_step
    if k % group:
        raise CheckpointError(
            f"{codes.key} has {k} inputs, which is not a multiple of its group of {group}"
        )
    nvfp4 = isinstance(scheme, Nvfp4)
    scale_dtype = E4M3 if nvfp4 else torch.bfloat16
    tensors = {
        "codes": codes.expect((n, half), (torch.int8, torch.uint8)).as_bytes(),
        "scales": take("wscales").expect((k // group, n), (scale_dtype,)).transposed(),
        "smooth": take("smooth_factor").expect((k,)),
        "down": take("proj_down").expect((k, rank)),
        "up": take("proj_up").expect((n, rank)),
    }
    if nvfp4:
        tensors["outer"] = outer_scale(n, take("wcscales").expect((n,)), take("wtscale").scalar())
    return StoredLinear(scheme, n, k, tensors)


def write_config(precision: str, rank: int, dense: Iterable[str]) -> Config:
    return {
        "quant_method": "svdquant",
        "format_version": FORMAT_VERSION,
        "precision": precision,
        "rank": rank,
        "act_unsigned": False,
        "modules_to_not_convert": sorted(dense),
    }


def write_layer(weight: Weight) -> dict[str, Tensor]:
    """The stored tensors by suffix, without the bias."""
    tensors = weight.tensors
    stored = {
        "qweight": tensors["codes"].view(torch.int8),
        "wscales": tensors["scales"].T,
        "smooth_factor": tensors["smooth"].bfloat16(),
        "proj_down": tensors["down"].bfloat16(),
        "proj_up": tensors["up"].bfloat16(),
    }
    if "outer" in tensors:
        stored |= {
            "wcscales": tensors["outer"].bfloat16(),
            "wtscale": torch.ones(1, dtype=torch.bfloat16),
        }
    # Copies, because Q, K and V share tensors and safetensors refuses shared storage.
    return {
        suffix: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for suffix, tensor in stored.items()
    }


DIALECT = Dialect("svdquant", _detect, _read)
