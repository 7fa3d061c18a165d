"""ComfyUI's quantized files.

The old form has one `scaled_fp8` marker for a whole model. The new form gives each layer a format,
in the header or in a `comfy_quant` tensor.

FP8 has scalar scales, and an input scale of 1 where the file has none. NVFP4 has ModelOpt's names,
the even input in the high nibble, and swizzled scales. With no input scale it runs as W4A8.
A `pre_quant_scale` multiplies the input.
"""

import re
from collections.abc import Container
from dataclasses import dataclass

import torch

from ...kernels.numbers import E4M3, E5M2
from ...kernels.schemes.base import FULL
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..files.lazy import FLOATS
from ..names import join
from ..stored import DENOISER_PREFIXES, StoredLinear, StoredModel
from .base import (
    Config,
    Dialect,
    drop_input_scales,
    json_in,
    quantization_config,
    read_each,
    section,
    with_input_factors,
)
from .comfy_packed import convrot_w4a4_layer, group_size, grouped_int8_layer
from .fp8 import e5m2_layer, fp8_layer, fp8_type, unit_scale
from .int8 import ROTATIONS, int8_layer
from .microscaling import mxfp8_layer
from .nvfp4 import nvfp4_layer

HEADER = "_quantization_metadata"

FP8 = "float8_e4m3fn"
FP8_E5M2 = "float8_e5m2"
MXFP8 = "mxfp8"
NVFP4 = "nvfp4"
INT8 = "int8_tensorwise"
W4A4 = "convrot_w4a4"
W4A8 = "asym_w4a8_int8"
W6A8 = "w6a8_int8"
FORMATS = (FP8, NVFP4, FP8_E5M2, MXFP8, INT8, W4A4, W4A8, W6A8)
ALWAYS_ROTATED = (W4A4, W4A8, W6A8)


@dataclass(frozen=True)
class LayerSettings:
    """What a ComfyUI file says of one layer."""

    format: str
    weight_only: bool
    scale: str = "weight_scale"  # the suffix of its scale
    input_scale: str = "input_scale"  # the suffix of its input scale
    rotation: int = 1
    group: int = 16  # for W4A8 and W6A8


def _detect(checkpoint: Checkpoint) -> bool:
    if quantization_config(checkpoint):
        return False
    suffixes = {key.rpartition(".")[2] for key in checkpoint.tensors}
    return HEADER in checkpoint.metadata or "comfy_quant" in suffixes or "scaled_fp8" in suffixes


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    layers = _old_layers(contents) | _new_layers(checkpoint, contents)
    contents.weight_only_in_encoders = True
    for name in list(layers):
        settings = layers[name]
        if _is_dense(contents, name, settings):
            del layers[name]
            contents.discard(
                join(name, settings.scale), "is 1, beside a weight that is not quantized"
            )
            contents.discard(
                join(name, settings.input_scale), "belongs to a layer that is not quantized"
            )
    _refuse_lost_tensors(contents, layers)
    for name, settings in layers.items():
        layer = _layer(contents, name, settings)
        if layer.in_features % settings.rotation:
            raise CheckpointError(
                f"{name}.weight has {layer.in_features} inputs, "
                f"which its rotation of {settings.rotation} does not divide"
            )
        input_factors = contents.tensors.pop(join(name, "pre_quant_scale"), None)
        if input_factors:
            layer = with_input_factors(layer, input_factors)
        contents.linears[name] = layer


def _is_dense(contents: StoredModel, name: str, settings: LayerSettings) -> bool:
    """Some writers give a scale of 1 to the layers that they keep in high precision."""
    weight = contents.tensors.get(join(name, "weight"))
    scale = contents.tensors.get(join(name, settings.scale))
    if weight is None or scale is None or weight.dtype not in FLOATS:
        return False
    return settings.format in (FP8, FP8_E5M2) and scale.scalar().whole().item() == 1


def _refuse_lost_tensors(contents: StoredModel, layers: dict[str, LayerSettings]) -> None:
    """A file may have no input scales or codebooks. One that is absent among others was lost."""
    for layer_format in (FP8, NVFP4, W4A8):
        keys = []
        for name, settings in layers.items():
            if settings.format != layer_format:
                continue
            if layer_format == W4A8:
                keys.append(join(name, "weight_codebook"))
            elif not settings.weight_only or join(name, settings.input_scale) in contents.tensors:
                keys.append(join(name, settings.input_scale))
        if any(key in contents.tensors for key in keys):
            for key in keys:
                contents.require(key)


def _layer(contents: StoredModel, name: str, settings: LayerSettings) -> StoredLinear:
    if settings.format == FP8:
        return _fp8(contents, name, settings)
    if settings.format == NVFP4:
        return _nvfp4(contents, name, settings)

    drop_input_scales(contents, name, settings.input_scale)
    activation_bits = FULL if settings.weight_only else 8
    if settings.format in (W4A8, W6A8):
        bits = 4 if settings.format == W4A8 else 6
        return grouped_int8_layer(
            contents, name, bits, settings.group, settings.rotation, activation_bits
        )
    weight, scale = contents.take_all(name, "weight", settings.scale)
    if settings.format == FP8_E5M2:
        return e5m2_layer(weight, scale.scalar())
    if settings.format == MXFP8:
        return mxfp8_layer(weight, scale, swizzled=True)
    if settings.format == W4A4:
        return convrot_w4a4_layer(weight, scale, settings.rotation, activation_bits)
    return int8_layer(weight, scale, activation_bits, settings.rotation)


def _fp8(contents: StoredModel, name: str, settings: LayerSettings) -> StoredLinear:
    weight, scale = contents.take_all(name, "weight", settings.scale)
    input_scale = contents.tensors.pop(join(name, settings.input_scale), None)
    if settings.weight_only:
        return fp8_layer(weight, scale.scalar(), input_scale=input_scale, bits=FULL)
    return fp8_layer(weight, scale.scalar(), input_scale=input_scale or unit_scale(weight.key))


def _nvfp4(contents: StoredModel, name: str, settings: LayerSettings) -> StoredLinear:
    weight, scales, outer = contents.take_all(name, "weight", settings.scale, "weight_scale_2")
    input_scale = contents.tensors.pop(join(name, settings.input_scale), None)
    if settings.weight_only:
        bits = FULL
    elif input_scale:
        bits = 4
    else:
        # ComfyUI would find an input scale on each call. A scale of 1 would clip 4-bit activations.
        bits = 8
    return nvfp4_layer(weight, scales, outer, input_scale, bits, high_first=True, swizzled=True)


def _old_layers(contents: StoredModel) -> dict[str, LayerSettings]:
    """The FP8 layers of each model that has a `scaled_fp8` marker."""
    layers = {}
    for model in contents.modules_with("scaled_fp8"):
        marker = contents.take(join(model, "scaled_fp8"))
        if marker.dtype not in (E4M3, E5M2, torch.float32):
            raise CheckpointError(
                f"{marker.key} says that the weights are {marker.dtype}; only FP8 is supported"
            )
        prefix = join(model, "")
        dtype = fp8_type(
            tensor for key, tensor in contents.tensors.items() if key.startswith(prefix)
        )
        settings = LayerSettings(
            format=FP8 if dtype == E4M3 else FP8_E5M2,
            weight_only=marker.shape == (2,),
            scale="scale_weight",
            input_scale="scale_input",
        )
        for name in contents.quantized(dtype, settings.scale):
            if name.startswith(prefix):
                layers[name] = settings
    return layers


def _new_layers(checkpoint: Checkpoint, contents: StoredModel) -> dict[str, LayerSettings]:
    """The layers that have a `comfy_quant` tensor or an entry in the header. The header wins."""
    header = checkpoint.header_json(HEADER)
    if str(header.get("format_version", "1")).partition(".")[0] != "1":
        raise CheckpointError(
            f"{HEADER} has format_version={header['format_version']!r}; supported: '1.0'"
        )
    markers = {}
    for name in contents.modules_with("comfy_quant"):
        markers[name] = contents.take(join(name, "comfy_quant"))
    entries = read_each(json_in, markers)
    for name, entry in section(header, "layers").items():
        if not isinstance(entry, dict):
            entry = {"format": entry}
        entries[stored_name(contents.tensors, name)] = entry
    return {name: _settings(contents, name, entry) for name, entry in entries.items()}


def _settings(contents: StoredModel, name: str, entry: Config) -> LayerSettings:
    if isinstance(entry.get("params"), dict):
        entry = entry["params"] | entry
    layer_format = entry.get("format")
    weight = contents.tensors.get(join(name, "weight"))
    if "format" not in entry and weight and weight.dtype == torch.int8:
        layer_format = INT8  # the nodes that came before ComfyUI's own support name no format
    if layer_format not in FORMATS:
        raise CheckpointError(
            f"{name} has ComfyUI's format {layer_format!r}; supported: {', '.join(FORMATS)}"
        )
    group = 16
    if layer_format in (W4A8, W6A8):
        group = group_size(name, entry.get("group_size", group))
    return LayerSettings(
        format=layer_format,
        weight_only=bool(entry.get("full_precision_matrix_mult")),
        rotation=_rotation(name, layer_format, entry),
        group=group,
    )


def _rotation(name: str, layer_format: str, entry: Config) -> int:
    """How many inputs ConvRot mixes. Forks add other rotations under the same format names."""
    may_rotate = layer_format == INT8 or layer_format in ALWAYS_ROTATED
    for key, value in entry.items():
        known = may_rotate and key in ("convrot", "convrot_groupsize")
        if value and not known and re.search("rot(?!e)|hadamard", key):
            raise CheckpointError(f"{name} has ComfyUI's setting {key}, which is not supported")
    if not entry.get("convrot", layer_format in ALWAYS_ROTATED):
        if layer_format in ALWAYS_ROTATED:
            raise CheckpointError(f"{name} turns convrot off, which {layer_format} does not allow")
        return 1
    size = entry.get("convrot_groupsize", 256)
    if size not in ROTATIONS:
        raise CheckpointError(
            f"{name} has convrot_groupsize={size!r}; supported: {', '.join(map(str, ROTATIONS))}"
        )
    return int(size)


def stored_name(keys: Container[str], name: str) -> str:
    """A layer's full name. Some writers leave the tensors' prefix out of the header."""
    for prefix in ("", *DENOISER_PREFIXES):
        full_name = join(prefix, name)
        if join(full_name, "weight") in keys:
            return full_name
    return name


DIALECT = Dialect("comfyui", _detect, _read)
