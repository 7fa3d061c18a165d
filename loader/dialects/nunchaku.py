"""Nunchaku's single files, and its older folders of two files.

They hold tile-packed SVDQuant layers, and AWQ modulation layers.

A packed layer has the tensors of `svdquant.py`, but all are in the kernel's tile order, biases
included, and padded to 128. An AWQ layer has `qweight` in int32, `wscales` and `wzeros`.
"""

import torch
from torch import Tensor

from ...kernels.numbers import E4M3
from ..errors import CheckpointError
from ..files.checkpoint import Checkpoint
from ..names import join
from ..stored import StoredModel
from .base import Config, Dialect, quantization_config, section, setting
from .packed import awq_layer, w4a4_layer

FOLDER = {"transformer_blocks.safetensors", "unquantized_layers.safetensors"}
# INT4 layers that follow a GELU take shifted, unsigned activations. Only their names mark them.
AFTER_GELU = (".mlp_fc2", ".mlp_context_fc2", ".img_mlp.net.2", ".txt_mlp.net.2")
# FLUX.2 has an `mlp_fc2` too, inside its single blocks' attention. Its activations are signed.
AFTER_SWIGLU = ".attn.mlp_fc2"
# How many chunks a modulation layer interleaves: shift, scale and gate, once or twice.
CHUNKS = {
    ".norm1.linear": 6,
    ".norm1_context.linear": 6,
    ".norm.linear": 3,
    ".img_mod.1": 6,
    ".txt_mod.1": 6,
}


def _is_declared(checkpoint: Checkpoint) -> bool:
    """Whether a config or the names of the files say that this is Nunchaku's."""
    config = quantization_config(checkpoint)
    if config:
        return config.get("method") == "svdquant"
    return checkpoint.files.keys() >= FOLDER


def _detect(checkpoint: Checkpoint) -> bool:
    if _is_declared(checkpoint):
        return True
    if quantization_config(checkpoint):
        return False
    # Modulation layers alone need no header, because their biases show the layout.
    packed = [
        key.removesuffix(".qweight") for key in checkpoint.tensors if key.endswith(".qweight")
    ]
    if not packed:
        return False
    return all(_chunk_count(name) and f"{name}.wzeros" in checkpoint.tensors for name in packed)


def _read(checkpoint: Checkpoint, contents: StoredModel) -> None:
    if checkpoint.files.keys() >= FOLDER:
        for file in checkpoint.files.keys() - FOLDER:
            for key in checkpoint.files[file]:
                contents.unused[contents.take(key).key] = f"{file} is not one of its files"
    for suffix in ("smooth_orig", "smooth_factor_orig"):
        contents.discard(suffix, "the smoothing before it was folded into other layers")
    nvfp4 = _is_nvfp4(quantization_config(checkpoint), contents)
    for name in contents.modules_with("qweight", "wscales", "wzeros"):
        codes = contents.tensors.get(join(name, "qweight"))
        if join(name, "wzeros") in contents.tensors or (codes and codes.dtype == torch.int32):
            _read_modulation(contents, name, verify=not _is_declared(checkpoint))
        else:
            contents.linears[name] = w4a4_layer(contents, name, nvfp4, _follows_gelu(name))


def _follows_gelu(name: str) -> bool:
    dotted = f".{name}"
    return dotted.endswith(AFTER_GELU) and not dotted.endswith(AFTER_SWIGLU)


def _is_nvfp4(config: Config, contents: StoredModel) -> bool:
    weight = section(config, "weight")
    if not weight:
        names = contents.modules_with("wscales")
        return any(contents.tensors[join(name, "wscales")].dtype == E4M3 for name in names)
    nvfp4 = setting(weight, "dtype", "int4", "fp4_e2m1_all") != "int4"
    setting(weight, "group_size", 16 if nvfp4 else 64)
    return nvfp4


def _chunk_count(name: str) -> int | None:
    for ending, count in CHUNKS.items():
        if f".{name}".endswith(ending):
            return count
    return None


def _read_modulation(contents: StoredModel, name: str, verify: bool) -> None:
    """Read an AWQ layer, put its chunks one after another, and take the added 1 off its scales.

    With `verify`, reading the bias checks that it does show the added 1.
    """
    count = _chunk_count(name)
    if count is None:
        raise CheckpointError(f"{name} is an AWQ layer whose order of outputs is not known")
    layer = awq_layer(contents, name)
    contents.linears[name] = layer
    bias = contents.take(join(name, "bias")).expect((layer.out_features,))

    def without_one(stored: Tensor) -> Tensor:
        values = stored.float()
        is_scale = torch.arange(len(values)) % 3 == 1
        if verify and not 0.5 < values[is_scale].mean() - values[~is_scale].mean() < 1.5:
            raise CheckpointError(
                f"{bias.key} is not in Nunchaku's order, and no quantization_config gives another"
            )
        return values - is_scale.float()

    contents.tensors[join(name, "bias")] = bias.derive(bias.shape, torch.float32, without_one)
    contents.deinterleave_outputs(name, count)


DIALECT = Dialect("nunchaku", _detect, _read)
