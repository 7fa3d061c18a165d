"""One GGUF file: its table of tensors, as its makers' library reads it, and lazy access to their bytes."""

import json
import math
import struct
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from .header import File, on_disk, read_tensor, why_refused
from .lazy import Lazy

# Entries of the metadata: the model's kind, and as JSON the block type and the true shape of each quantized tensor.
ARCHITECTURE, BLOCKS = "gguf.architecture", "gguf.blocks"
PLAIN = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
# The format does not state its header's length. This much holds a vocabulary of a million words.
REMOTE_HEADER = 24 << 20
LONGEST_ARRAY = 64  # in the header, that is kept


def read_gguf(file: File) -> tuple[dict[str, Lazy], dict[str, str]]:
    """As `read_header`. A quantized tensor is given as rows of bytes."""
    try:
        with on_disk(file, lambda: bytes(file.read(0, min(file.size, REMOTE_HEADER)))) as path:
            reader = _open(path)
            _check(file, reader)
            return _describe(file, reader)
    except CheckpointError:
        raise
    except (ValueError, IndexError, KeyError, OverflowError, TypeError, OSError, struct.error) as error:
        raise CheckpointError(f"{file} {why_refused(file, error, 'GGUF')}") from error


def _open(path: Path) -> Any:
    from gguf import GGUFReader, GGUFValueType

    class Reader(GGUFReader):
        """Steps over long arrays. The library makes objects for each entry, which for a vocabulary takes 20 seconds."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            data = self.data.data
            kind, count = struct.unpack_from("<IQ", data, orig_offs) if raw_type == GGUFValueType.ARRAY else (0, 0)
            if count <= LONGEST_ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            size = 12
            if kind == GGUFValueType.STRING:
                for _ in range(count):
                    size += 8 + struct.unpack_from("<Q", data, orig_offs + size)[0]
            else:
                size += count * self.gguf_scalar_to_np[kind](0).itemsize
            return size, [], [], [GGUFValueType.ARRAY, GGUFValueType(kind)]

    return Reader(path)


def _check(file: File, reader: Any) -> None:
    """The library checks neither where tensors lie nor that it has them all."""
    if reader.byte_order != "I":
        raise CheckpointError(f"{file} is a big-endian GGUF file, which is not supported")
    if reader.data_offset > REMOTE_HEADER:
        raise CheckpointError(f"{file} has a header of {reader.data_offset:,} bytes; the limit is {REMOTE_HEADER:,}")
    if (parts := _value(reader, "split.count")) not in (None, 0, 1):
        raise CheckpointError(
            f"{file} is one of {parts} parts of a split GGUF; join them with llama-gguf-split --merge"
        )
    for first, second in pairwise(sorted(reader.tensors, key=lambda tensor: tensor.data_offset)):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise CheckpointError(f"in {file}, {second.name} overlaps {first.name}")


def _describe(file: File, reader: Any) -> tuple[dict[str, Lazy], dict[str, str]]:
    tensors, blocks = {}, {}
    for tensor in reader.tensors:
        name, kind, stored = tensor.name, tensor.tensor_type.name, tensor.shape.tolist()[::-1]
        # ComfyUI-GGUF's converter reshapes some tensors so that their rows are whole blocks.
        shape = tuple(_value(reader, f"comfy.gguf.orig_shape.{name}") or stored)
        if math.prod(shape) != tensor.n_elements:
            raise CheckpointError(f"{name} has shape {tuple(stored)} in {file}, which also says that it was {shape}")
        if kind not in PLAIN:
            blocks[name], shape = (kind, shape), tensor.data.shape
        dtype = PLAIN.get(kind, torch.uint8)
        tensors[name] = Lazy(name, shape, dtype, partial(read_tensor, file, tensor.data_offset, shape, dtype))
    return tensors, {ARCHITECTURE: str(_value(reader, "general.architecture")), BLOCKS: json.dumps(blocks)}


def _value(reader: Any, key: str) -> Any:
    return reader.fields[key].contents() if key in reader.fields else None
