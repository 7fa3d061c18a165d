"""Dialects: how a checkpoint's bytes are stored and named. None of them knows a model or a device."""

import torch

from ...kernels.numbers import E4M3
from ..errors import CheckpointError, listing
from ..files.checkpoint import Checkpoint
from ..stored import OTHER_MODELS, StoredModel
from . import bare, comfy, compressed_tensors, fp8, modelopt, nunchaku, nunchaku_lite, svdquant
from .base import Dialect, quantization_config

# In order of detection. Those that can do without a config come last.
DIALECTS: tuple[Dialect, ...] = tuple(
    module.DIALECT for module in (svdquant, nunchaku_lite, compressed_tensors, modelopt, nunchaku, comfy, fp8, bare)
)
# Formats that are not supported and may come without a config, by a tensor that gives each away.
FOREIGN = {"absmax": "bitsandbytes", "SCB": "bitsandbytes", "qzeros": "GPTQ or AutoAWQ", "_data": "quanto"}


def interpret(checkpoint: Checkpoint) -> StoredModel:
    dialect = next((dialect for dialect in DIALECTS if dialect.detect(checkpoint)), None)
    name = dialect.name if dialect else "dense"
    lone = not checkpoint.path.is_dir() or (len(checkpoint.files) == 1 and not checkpoint.config)
    contents = StoredModel(name, dict(checkpoint.tensors), single_file=lone)
    if dialect:
        dialect.read(checkpoint, contents)
    if dialect is None or dialect is bare.DIALECT:
        _refuse_unknown(checkpoint, contents)
        return contents
    for suffix in ("k_scale", "v_scale"):
        contents.discard(suffix, "scales a KV cache, and none is kept")
    fp8_keys = (key for key, tensor in contents.tensors.items() if tensor.dtype == E4M3)
    if unscaled := [key for key in fp8_keys if key.partition(".")[0] not in OTHER_MODELS]:
        raise CheckpointError(f"these FP8 tensors have no scale: {listing(unscaled)}")
    if not contents.linears:
        raise CheckpointError(f"{checkpoint.path} says that it is {dialect.name}, but has no quantized layer")
    return contents


def _refuse_unknown(checkpoint: Checkpoint, contents: StoredModel) -> None:
    supported = f"Supported: dense, {', '.join(dialect.name for dialect in DIALECTS)}"
    if config := quantization_config(checkpoint):
        method = config.get("quant_method", config.get("method"))
        raise CheckpointError(f"{checkpoint.path} is quantized with '{method}', which is not supported. {supported}")
    for key, tensor in contents.tensors.items():
        if found := "FP8 e5m2" if tensor.dtype == torch.float8_e5m2 else FOREIGN.get(key.rpartition(".")[2]):
            raise CheckpointError(f"{key} shows that {checkpoint.path} is {found}, which is not supported. {supported}")
    if packed := contents.modules_with("qweight"):
        raise CheckpointError(
            f"{checkpoint.path} has packed weights ({packed[0]}.qweight) but no quantization_config in config.json. "
            f"Several formats share these names and differ in byte order, so none is assumed. {supported}"
        )
