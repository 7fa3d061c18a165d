"""`quant_method: fp8`: e4m3 weights, times scales for the tensor, each row or each block.

`weight_scale` is for the tensor or each row. `weight_scale_inv` is for each block of
`weight_block_size`, in floats or ue8m0, and edge blocks may be short. Both multiply. Static
activations have an `input_scale`.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...kernels.numbers import E4M3, E5M2, from_e8m0
from ...kernels.schemes import E5m2, Fp8
from ...kernels.schemes.base import Weight
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..files.lazy import FLOATS, Lazy
from ..files.limits import LARGEST_BLOCK, check_limit
from ..names import join
from ..stored import StoredLinear, StoredModel
from .base import (
    Config,
    Dialect,
    drop_input_scales,
    names_in,
    quantization_config,
    round_up,
    setting,
)
from .ignored import cross_check

FORMAT_VERSION = 1
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


def _detect(checkpoint: Checkpoint) -> bool:
    config = quantization_config(checkpoint)
    if config:
        return config.get("quant_method") == "fp8"
    return any(
        key.rpartition(".")[2] in ("weight_scale", "weight_scale_inv") for key in checkpoint.tensors
    )


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    config = quantization_config(checkpoint)
    setting(config, "format_version", FORMAT_VERSION)
    setting(config, "fmt", "e4m3")
    block = block_size(config, "weight_block_size")
    blocked = contents.modules_with("weight_scale_inv")
    if blocked and block is None:
        raise CheckpointError(
            f"{blocked[0]}.weight_scale_inv needs weight_block_size "
            "in config.json's quantization_config"
        )
    if config.get("activation_scheme") is None:
        static = bool(contents.modules_with("input_scale"))
    else:
        static = setting(config, "activation_scheme", "dynamic", "static") == "static"
    suffix = "weight_scale_inv" if block else "weight_scale"
    dtype = E4M3 if config else fp8_type(contents.tensors.values())
    for name in contents.quantized(dtype, suffix):
        weight, scale = contents.take_all(name, "weight", suffix)
        if dtype == E5M2:
            contents.linears[name] = e5m2_layer(weight, scale)
            drop_input_scales(contents, name, "input_scale")
            continue
        input_scale = contents.take(join(name, "input_scale")) if static else None
        contents.linears[name] = fp8_layer(weight, scale, block, input_scale)
    cross_check(contents, names_in(config, "ignored_layers", "modules_to_not_convert"))


def fp8_layer(
    weight: Lazy,
    scale: Lazy,
    block: tuple[int, int] | None = None,
    input_scale: Lazy | None = None,
    bits: int = 8,
) -> StoredLinear:
    n, k = weight.matrix()
    tensors = {"codes": weight.expect((n, k), (E4M3,)), "scales": scale_rows(scale, n, k, block)}
    if input_scale:
        tensors["input_scale"] = input_scale.scalar()
    group = block[1] if block else None
    return StoredLinear(Fp8(bits, group, static=input_scale is not None), n, k, tensors)


def e5m2_layer(weight: Lazy, scale: Lazy) -> StoredLinear:
    n, k = weight.matrix()
    tensors = {"codes": weight.expect((n, k), (E5M2,)), "scales": scale_rows(scale, n, k)}
    return StoredLinear(E5m2(), n, k, tensors)


def fp8_type(tensors: Iterable[Lazy]) -> torch.dtype:
    """The type of scaled weights, where nothing states it."""
    found = {tensor.dtype for tensor in tensors}
    return E5M2 if E5M2 in found and E4M3 not in found else E4M3


def unit_scale(key: str) -> Lazy:
    return Lazy(key, (1,), torch.float32, torch.ones(1).__getitem__)


def scale_rows(scale: Lazy, n: int, k: int, block: tuple[int, int] | None = None) -> Lazy:
    """The scales with one row for each output."""
    if block is None:
        if scale.shape in ((), (1,)):
            return scale.scalar().derive((n, 1), scale.dtype, lambda value: value.expand(n, 1))
        scale.expect((n,) if len(scale.shape) == 1 else (n, 1))
        return scale.derive((n, 1), scale.dtype, lambda values: values.reshape(n, 1))
    height, width = block

    def repeat(values: Tensor) -> Tensor:
        if values.dtype in EXPONENTS:
            values = from_e8m0(values)
        return values.float().repeat_interleave(height, 0)[:n]

    grid = (round_up(n, height) // height, round_up(k, width) // width)
    scale.expect(grid, FLOATS + EXPONENTS)
    return scale.derive((n, scale.shape[1]), torch.float32, repeat)


def block_size(config: Config, key: str) -> tuple[int, int] | None:
    match config.get(key):
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            check_limit(
                f"quantization_config's {key}",
                max(height, width),
                LARGEST_BLOCK,
                "weights along one side",
            )
            return int(height), int(width)
    raise CheckpointError(
        f"quantization_config has {key}={config[key]!r:.80}; expected two sizes, such as [128, 128]"
    )


def write_config(dense: Iterable[str]) -> Config:
    return {
        "quant_method": "fp8",
        "format_version": FORMAT_VERSION,
        "activation_scheme": "dynamic",
        "ignored_layers": sorted(dense),
    }


def write_layer(weight: Weight) -> dict[str, Tensor]:
    """The tensors to store for a layer with a scale for each output, by suffix. No bias."""
    stored = {"weight": weight.tensors["codes"], "weight_scale": weight.tensors["scales"]}
    return {suffix: tensor.cpu().clone() for suffix, tensor in stored.items()}


DIALECT = Dialect("fp8", _detect, _read)
