"""ComfyUI's files: the old form with one `scaled_fp8` marker, and the new one with a format for each layer."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.numbers import E4M3
from ...kernels.schemes.base import FULL
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint, parse_json
from ..files.lazy import FLOATS, Lazy
from ..names import join
from ..stored import DENOISER_PREFIXES, OTHER_MODELS, StoredLinear, StoredModel
from .base import Dialect, quantization_config, section
from .fp8 import fp8_layer, unit_scale
from .nvfp4 import nvfp4_layer

HEADER = "_quantization_metadata"
FP8, NVFP4 = "float8_e4m3fn", "nvfp4"


@dataclass(frozen=True)
class Layer:
    """What a ComfyUI file says of one layer: its format, and the names of its scales."""

    format: str
    weight_only: bool
    scale: str = "weight_scale"
    input_scale: str = "input_scale"


def _detect(checkpoint: Checkpoint) -> bool:
    marked = any(key.rpartition(".")[2] in ("comfy_quant", "scaled_fp8") for key in checkpoint.tensors)
    return not quantization_config(checkpoint) and (marked or HEADER in checkpoint.metadata)


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    layers = _old_layers(contents) | _new_layers(checkpoint, contents)
    contents.weight_only_in_encoders = True
    # The models of an all-in-one file are calibrated apart.
    own = {name: layer for name, layer in layers.items() if name.partition(".")[0] not in OTHER_MODELS}
    calibrated = {layer.format for name, layer in own.items() if join(name, layer.input_scale) in contents.tensors}
    for name, layer in layers.items():
        if _is_dense(contents, name, layer):
            contents.discard(join(name, layer.scale), "is 1, beside a weight that is not quantized")
            contents.discard(join(name, layer.input_scale), "belongs to a layer that is not quantized")
            continue
        # A file may have no input scales at all. One that is absent among others has been lost.
        if name in own and layer.format in calibrated and not layer.weight_only:
            contents.require(join(name, layer.input_scale))
        contents.linears[name] = _layer(contents, name, layer)


def _is_dense(contents: StoredModel, name: str, layer: Layer) -> bool:
    """Some writers give a scale of 1 to the layers that they keep in high precision."""
    weight, scale = (contents.tensors.get(join(name, leaf)) for leaf in ("weight", layer.scale))
    if weight is None or scale is None or weight.dtype not in FLOATS:
        return False
    return layer.format == FP8 and scale.scalar().whole().item() == 1


def _layer(contents: StoredModel, name: str, layer: Layer) -> StoredLinear:
    weight, scale = contents.take_all(name, "weight", layer.scale)
    input_scale = contents.tensors.pop(join(name, layer.input_scale), None)
    if layer.format == NVFP4:
        # Without a stored input scale ComfyUI finds one on each call. Taking it as 1 would clip, so 8 bits stand in.
        outer, bits = (
            contents.take(join(name, "weight_scale_2")),
            FULL if layer.weight_only else 4 if input_scale else 8,
        )
        return nvfp4_layer(weight, scale, outer, input_scale, bits, high_first=True, swizzled=True)
    if layer.weight_only:
        return fp8_layer(weight, scale.scalar(), input_scale=input_scale, bits=FULL)
    return fp8_layer(weight, scale.scalar(), input_scale=input_scale or unit_scale(weight.key))


def _old_layers(contents: StoredModel) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for scope in contents.modules_with("scaled_fp8"):
        marker = contents.take(join(scope, "scaled_fp8"))
        if marker.dtype not in (E4M3, torch.float32):
            raise CheckpointError(f"{marker.key} says that the weights are {marker.dtype}; only e4m3 is supported")
        layer = Layer(FP8, marker.shape == (2,), "scale_weight", "scale_input")
        layers |= {name: layer for name in contents.quantized(E4M3, layer.scale) if name.startswith(join(scope, ""))}
    return layers


def _new_layers(checkpoint: Checkpoint, contents: StoredModel) -> dict[str, Layer]:
    header = checkpoint.header_json(HEADER)
    if str(header.get("format_version", "1")).partition(".")[0] != "1":
        raise CheckpointError(f"{HEADER} has format_version={header['format_version']!r}; supported: '1.0'")
    settings = {_stored_name(contents, name): entry for name, entry in section(header, "layers").items()}
    markers = {name: contents.take(join(name, "comfy_quant")) for name in contents.modules_with("comfy_quant")}
    with ThreadPoolExecutor(16) as pool:  # each is a request of its own while the file is still on the hub
        settings = dict(zip(markers, pool.map(_read_marker, markers.values()), strict=True)) | settings
    layers = {}
    for name, entry in settings.items():
        entry = entry if isinstance(entry, dict) else {"format": entry}
        if entry.get("format") not in (FP8, NVFP4):
            raise CheckpointError(f"{name} has ComfyUI's format {entry.get('format')!r}; supported: {FP8}, {NVFP4}")
        # Forks add rotations and the like under the same format names.
        if others := [key for key in entry if key.startswith("convrot") and entry[key]]:
            raise CheckpointError(f"{name} has ComfyUI's setting {others[0]}, which is not supported")
        layers[name] = Layer(entry["format"], bool(entry.get("full_precision_matrix_mult")))
    return layers


def _stored_name(contents: StoredModel, name: str) -> str:
    """Some writers leave the tensors' prefix out of the header."""
    names = (join(prefix, name) for prefix in ("", *DENOISER_PREFIXES))
    return next((full for full in names if join(full, "weight") in contents.tensors), name)


def _read_marker(marker: Lazy) -> dict[str, Any]:
    marker.expect(marker.shape[:1] or (1,), (torch.uint8,))
    return parse_json(marker.whole().numpy().tobytes(), marker.key)


DIALECT = Dialect("comfyui", _detect, _read)
