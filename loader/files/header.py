"""One safetensors file: its header, checked against its size, and lazy access to its tensors."""

import json
import math
import mmap
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import CheckpointError, listing
from .lazy import Index, Lazy

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
LARGEST_HEADER = 100_000_000  # the format's own limit
# How other kinds of file begin.
IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"GGUF": "is a GGUF file, and only safetensors files are supported",
    b"PK\x03\x04": "is a pickled PyTorch file, which is never opened; convert it to safetensors",
}


class File(Protocol):
    """The bytes of a file, on this machine or elsewhere. `str` gives its name."""

    @property
    def size(self) -> int: ...

    def read(self, start: int, stop: int) -> memoryview:
        """A writable buffer, because torch wraps no other kind."""


@dataclass(frozen=True)
class LocalFile:
    """A file on this machine."""

    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, start: int, stop: int) -> memoryview:
        # One mapping for each read: only the pages that are touched are read, and they are released with the view.
        base = start - start % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as stream:
                mapping = mmap.mmap(stream.fileno(), stop - base, access=mmap.ACCESS_COPY, offset=base)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {self.path}: {error}") from error
        return memoryview(mapping)[start - base :]

    def __str__(self) -> str:
        return str(self.path)


def read_header(file: File) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors and the metadata. The safetensors library would keep the last of two equal keys, without a word."""
    entries, base = _entries(file)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(f"{file} has metadata that is not a table of strings")
    tensors, spans = {}, []
    for key, entry in entries.items():
        shape, dtype, start, stop = _describe(file, key, entry)
        tensors[key] = Lazy(key, shape, dtype, partial(_read, file, base + start, shape, dtype))
        spans.append((start, stop, key))
    end = 0
    for start, stop, key in sorted(spans):
        if start != end:
            raise CheckpointError(f"in {file}, {key} overlaps the tensor before it or leaves a gap")
        end = stop
    if file.size != base + end:
        fault = "is truncated" if file.size < base + end else "has bytes after its last tensor"
        raise CheckpointError(f"{file} {fault}: it holds {file.size:,} bytes, and its header describes {base + end:,}")
    return tensors, metadata


def _entries(file: File) -> tuple[dict[str, Any], int]:
    """The parsed header, and where the data starts."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            twice = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
            raise CheckpointError(f"the header of {file} lists these twice: {listing(twice)}")
        return table

    opening = bytes(file.read(0, min(32, file.size))) if file.size else b""
    base = 8 + int.from_bytes(opening[:8], "little")
    if opening[8:9] != b"{" or not 8 < base <= min(file.size, LARGEST_HEADER):
        known = next((fault for magic, fault in IMPOSTORS.items() if opening.startswith(magic)), None)
        raise CheckpointError(f"{file} {known or 'is truncated, or is not a safetensors file'}")
    try:
        return json.loads(bytes(file.read(8, base)), object_pairs_hook=without_repeats), base
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CheckpointError(f"the header of {file} is not valid JSON: {error}") from error


def _describe(file: File, key: str, entry: Any) -> tuple[tuple[int, ...], torch.dtype, int, int]:
    match entry:
        case {"dtype": str(name), "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
            if name not in DTYPES:
                raise CheckpointError(f"{key} has type {name}, which no supported format uses")
            whole_numbers = all(type(size) is int and size >= 0 for size in shape)
            if whole_numbers and math.prod(shape) * DTYPES[name].itemsize == stop - start:
                return tuple(shape), DTYPES[name], start, stop
    raise CheckpointError(f"the header of {file} has a malformed entry for {key}: {entry}")


def _read(file: File, start: int, shape: tuple[int, ...], dtype: torch.dtype, index: Index) -> Tensor:
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)[index]
    raw = torch.frombuffer(file.read(start, start + size), dtype=torch.uint8)
    if raw.data_ptr() % dtype.itemsize:  # early writers did not pad the header
        raw = raw.clone()
    return raw.view(dtype).view(shape)[index]
