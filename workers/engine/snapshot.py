"""The snapshot format: one safetensors file, from which any equal replica can continue a request.

| Tensor | Content |
|---|---|
| `format_version` | One integer |
| `manifest` | JSON: the fingerprint, the trees of the loop and the step caches, tensor layouts |
| `inputs` | The bytes of the encode stage's result |
| `0`, `1`, ... | The tensors that the trees refer to |
| `checksum` | The CRC-32 of the names, types, shapes and bytes of all the others |

Capturing copies the latents on the device. A periodic snapshot is then moved to the host and
serialized on another thread, while a pause does both at once to free the GPU's memory. Resuming
begins the request again from `inputs`, and then puts in what the steps had changed.

Each SP and CFG rank has its own step cache, which is sent to rank 0's host. Qwen-Image 2.1's KV
cache is not stored: resuming repeats the first step to fill it. A snapshot of a later pass also
holds the end of each earlier pass, from which the blocks between them are run again.
"""

import zlib
from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...api.errors import SnapshotRejected
from ..accelerate.step_cache import StepCacheState
from .loop import LoopState
from .tree import (
    Flattener,
    bytes_to_tensor,
    dense_strides,
    json_to_tensor,
    tensor_to_json,
    unflatten,
    with_strides,
)

FORMAT_VERSION = 1


class SnapshotWriter:
    """Freezes a request's state by reference, at almost no cost, and serializes it later."""

    def __init__(self, inputs: bytes, loop: LoopState, step_caches: Sequence[object]) -> None:
        """`step_caches` has the state of each rank that holds its own, or nothing."""
        flattener = Flattener()
        self._inputs = inputs
        self._loop = flattener.flatten(loop)
        self._step_caches = [flattener.flatten(cache) for cache in step_caches]
        self._tensors = flattener.tensors

    def serialize(self, fingerprint: Mapping[str, str]) -> bytes:
        stored = {}
        layouts = {}
        for key, tensor in self._tensors.items():
            stored[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            layouts[key] = {"on_host": tensor.is_cpu, "strides": dense_strides(tensor)}
        manifest = {
            "fingerprint": fingerprint,
            "loop": self._loop,
            "step_caches": self._step_caches,
            "layouts": layouts,
        }
        stored["format_version"] = torch.tensor(FORMAT_VERSION)
        stored["manifest"] = json_to_tensor(manifest)
        stored["inputs"] = bytes_to_tensor(self._inputs)
        stored["checksum"] = torch.tensor(_checksum(stored))
        return safetensors.torch.save(stored)


class SnapshotReader:
    """A snapshot that is whole and fits this replica. Any other raises `SnapshotRejected`."""

    def __init__(self, data: bytes, fingerprint: Mapping[str, str], device: torch.device) -> None:
        self._device = device
        self._stored = _load_checked(data)
        self._manifest = tensor_to_json(self._stored["manifest"])
        for name, ours in fingerprint.items():
            theirs = self._manifest["fingerprint"].get(name)
            if theirs != ours:
                raise SnapshotRejected(
                    f"the snapshot does not fit: its {name} is {theirs}, and here it is {ours}"
                )

    def inputs(self) -> bytes:
        return self._stored["inputs"].numpy().tobytes()

    def loop(self) -> LoopState:
        return unflatten(self._manifest["loop"], self._stored, self._place)

    def step_cache(self, index: int) -> StepCacheState:
        """One rank's step cache. It belongs on the device, even if it was gathered on the host."""
        return unflatten(self._manifest["step_caches"][index], self._stored, self._to_device)

    def _place(self, key: str) -> Tensor:
        layout = self._manifest["layouts"][key]
        if layout["on_host"]:
            return with_strides(self._stored[key], layout["strides"], torch.device("cpu"))
        return self._to_device(key)

    def _to_device(self, key: str) -> Tensor:
        strides = self._manifest["layouts"][key]["strides"]
        return with_strides(self._stored[key], strides, self._device)


def _load_checked(data: bytes) -> dict[str, Tensor]:
    try:
        stored = safetensors.torch.load(data)
    except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise SnapshotRejected(f"the snapshot is damaged: {error}") from error
    if "format_version" not in stored:
        raise SnapshotRejected("the snapshot is damaged: it has no format version")
    version: object = stored["format_version"].tolist()
    if version != FORMAT_VERSION:
        raise SnapshotRejected(
            f"the snapshot has format version {version}, and this worker reads {FORMAT_VERSION}"
        )
    checksum: object = stored.pop("checksum", torch.empty(0)).tolist()
    if checksum != _checksum(stored):
        raise SnapshotRejected("the snapshot is damaged: its checksum is wrong")
    return stored


def _checksum(stored: Mapping[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(stored):
        tensor = stored[key]
        checksum = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
