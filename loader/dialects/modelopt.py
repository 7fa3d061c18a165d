"""NVIDIA ModelOpt's exports: FP8, INT8, and NVFP4 with or without a low-rank branch.

NVFP4 has `weight` (N, K/2), `weight_scale` (N, K/16), `weight_scale_2` and `input_scale`.
`NVFP4_SVD` adds `pre_quant_scale`, which multiplies the input, and `svdquant_lora_a` and
`svdquant_lora_b`, which see the input smoothed. INT8 is `W8A8_SQ_PER_CHANNEL` or `W8A16`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.numbers import E4M3
from ...kernels.schemes.base import FULL
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..files.lazy import Index, Lazy
from ..names import join
from ..stored import StoredLinear, StoredModel
from .base import (
    Config,
    Dialect,
    drop_input_scales,
    names_in,
    quantization_config,
    section,
    setting,
    with_input_factors,
)
from .fp8 import fp8_layer
from .ignored import cross_check
from .int8 import int8_layer
from .nvfp4 import nvfp4_layer

LAYOUT = "checkpoint_weight_scale_layout"  # SGLang's name for it
# The type of the weights, by `quant_algo`.
WEIGHTS = {
    "FP8": E4M3,
    "NVFP4": torch.uint8,
    "NVFP4_SVD": torch.uint8,
    "W8A8_SQ_PER_CHANNEL": torch.int8,
    "W8A16": torch.int8,
}


def _config(checkpoint: Checkpoint) -> Config:
    config = quantization_config(checkpoint) or checkpoint.side_file("hf_quant_config.json")
    return config | section(config, "quantization")


def _detect(checkpoint: Checkpoint) -> bool:
    config = _config(checkpoint)
    if "quant_method" in config:
        return str(config["quant_method"]).startswith("modelopt")
    return "quant_algo" in config or section(config, "producer").get("name") == "modelopt"


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    config = _config(checkpoint)
    algorithm = setting(config, "quant_algo", *WEIGHTS)
    if not config.get("quant_algo"):
        raise CheckpointError(
            f"{checkpoint.path} has no quant_algo; "
            "only ModelOpt's export_hf_checkpoint is supported"
        )
    contents.discard("*_amax", "a calibration statistic")
    if WEIGHTS[algorithm] == torch.uint8:
        _check_nvfp4_layout(checkpoint, config)
    for name in contents.quantized(WEIGHTS[algorithm], "weight_scale"):
        if algorithm == "FP8":
            layer = _fp8(contents, name)
        elif algorithm == "NVFP4":
            layer = _nvfp4(contents, name, config)
        elif algorithm == "NVFP4_SVD":
            layer = _with_low_rank(_nvfp4(contents, name, config), contents, name)
        else:
            layer = _int8(contents, name, weight_only=algorithm == "W8A16")
        contents.linears[name] = layer
    cross_check(contents, names_in(config, "ignore", "exclude_modules"))


def _fp8(contents: StoredModel, name: str) -> StoredLinear:
    weight, scale, input_scale = contents.take_all(name, "weight", "weight_scale", "input_scale")
    return fp8_layer(weight, scale, input_scale=input_scale)


def _int8(contents: StoredModel, name: str, weight_only: bool) -> StoredLinear:
    drop_input_scales(contents, name, "input_scale")
    weight, scale = contents.take_all(name, "weight", "weight_scale")
    if weight_only:
        return int8_layer(weight, scale, FULL)
    layer = int8_layer(weight, scale)
    return with_input_factors(layer, contents.take(join(name, "pre_quant_scale")))


def _nvfp4(contents: StoredModel, name: str, config: Config) -> StoredLinear:
    weight, scales, input_scale, outer = contents.take_all(
        name, "weight", "weight_scale", "input_scale", "weight_scale_2"
    )
    swizzled = setting(config, LAYOUT, "linear", "swizzled") == "swizzled"
    high_first = setting(config, "swap_weight_nibbles", False, True)
    return nvfp4_layer(weight, scales, outer, input_scale, high_first=high_first, swizzled=swizzled)


def _check_nvfp4_layout(checkpoint: Checkpoint, config: Config) -> None:
    """Refuse scales whose order is not known.

    ModelOpt does not record that it swizzled them. The export step that can do so also copies the
    config into the header.
    """
    setting(config, "group_size", 16)
    may_be_swizzled = (
        "quantization_config" in checkpoint.metadata
        or config.get("weight_scale_layout", "linear") != "linear"
    )
    if may_be_swizzled and LAYOUT not in config:
        raise CheckpointError(
            f"{checkpoint.path} may have been exported with enable_swizzle_layout, "
            f"and does not say. Set {LAYOUT} to 'linear' or 'swizzled' "
            "in the quantization_config of a config.json beside it"
        )


def _with_low_rank(layer: StoredLinear, contents: StoredModel, name: str) -> StoredLinear:
    """Add the smoothing and the low-rank branch.

    ModelOpt's branch sees smoothed inputs and the schemes' sees raw ones, so `down` is smoothed.
    """
    factors, lora_a, lora_b = contents.take_all(
        name, "pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b"
    )
    layer = with_input_factors(layer, factors)
    rank, _ = lora_a.matrix()
    down = lora_a.expect((rank, layer.in_features)).transposed()

    def smoothed_down(index: Index) -> Tensor:
        return down.read(index).float() * factors.read(index[:1])[:, None]

    branch = {
        "down": Lazy(down.key, down.shape, torch.float32, smoothed_down),
        "up": lora_b.expect((layer.out_features, rank)),
    }
    return replace(layer, tensors={**layer.tensors, **branch})


DIALECT = Dialect("modelopt", _detect, _read)
