"""What must be equal for a resumed request to give the bytes of an undisturbed one."""

import functools
import hashlib
import json
import platform
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn

from ...api.request import given_options
from ...kernels import processor
from ...protos.v1.api_pb2 import GenerateRequest
from ..accelerate.compile import CompiledBlocks
from ..lora import LoraChoice
from ..model import Model
from ..parallel.mesh import MeshGroups
from .collectives import sum_over_ranks

SAMPLED_VALUES = 64  # from each end of each tensor
LIBRARIES = ("quadtone", "torch", "triton", "diffusers")
# Options that have no effect on the latents.
IGNORED_OPTIONS = ("priority", "previews", "embed_prompt")


class ReplicaFingerprint:
    """The replica's part of a fingerprint. Its keys are the words that a rejection uses."""

    def __init__(
        self,
        model: Model,
        loaded: Mapping[str, ModelMixin],
        kernels: Mapping[str, object],
        axes: MeshGroups,
        device: torch.device,
    ) -> None:
        """`loaded` has this rank's models, not yet offloaded. `kernels` says how they compute."""
        configs = {name: _public_entries(part.config) for name, part in loaded.items()}
        configs["scheduler"] = _public_entries(model.family.own_scheduler().config)
        self._settings = _digest_of_json([model.family.name, model.provenance, kernels, configs])
        self._own_weights = _sample_weights(loaded.values())
        self._model_name = model.name
        self._axes = axes
        self._device = device

    def gather(self, lora: LoraChoice, compiled: Collection[CompiledBlocks]) -> dict[str, str]:
        """The entries for a request with these LoRAs. Every rank must call this together."""
        (weights,) = sum_over_ranks([self._own_weights], [self._axes.tp])
        # Compiling can fail long after loading, and on some ranks only.
        eager = self._total(sum(blocks.failure is not None for blocks in compiled))
        unfused = self._total(sum(blocks.unfused is not None for blocks in compiled))
        mesh = self._axes.mesh
        return {
            "model": self._model_name,
            "checksum of the weights": f"{int(weights):x}",
            "checksum of the LoRAs": lora.digest(),
            "checksum of the settings": self._settings,
            "layout": f"tp {mesh.tp}, sp {mesh.sp}, cfg {mesh.cfg}",
            "device": device_kind(self._device),
            "number of CPU threads": str(self._total(_compute_threads(self._device))),
            "count of fallbacks from compiling": f"{eager} eager, {unfused} unfused",
            "software": library_versions(),
        }

    def _total(self, own: int) -> int:
        """The sum of a number over all the replica's ranks."""
        (total,) = sum_over_ranks([own], [self._axes.tp, self._axes.sp, self._axes.cfg])
        return int(total)


def _compute_threads(device: torch.device) -> int:
    """The threads that run the model. On a CPU, their number changes how some operations round."""
    if device.type != "cpu":
        return 0
    return torch.get_num_threads()


def _sample_weights(models: Iterable[nn.Module]) -> int:
    """A checksum of a few values from every loaded tensor. It tells checkpoints apart cheaply."""
    checksum = 0
    for model in models:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_meta or tensor.numel() == 0:
                continue
            rows = torch.atleast_1d(tensor.detach())
            first_row = rows[(0,) * (rows.ndim - 1)]
            last_row = rows[(-1,) * (rows.ndim - 1)]
            for values in (first_row[:SAMPLED_VALUES], last_row[-SAMPLED_VALUES:]):
                dense = values.clone(memory_format=torch.contiguous_format)
                checksum = zlib.crc32(dense.view(torch.uint8).cpu().numpy().tobytes(), checksum)
    return checksum


def request_fingerprint(request: GenerateRequest) -> dict[str, str]:
    """The request's part of a fingerprint."""
    options = given_options(request)
    for name in IGNORED_OPTIONS:
        options.pop(name, None)
    if "seed" in options:
        options["seed"] = request.seed  # as the message holds it
    serialized = GenerateRequest(**options).SerializeToString(deterministic=True)
    return {"checksum of the request": hashlib.sha256(serialized).hexdigest()[:16]}


def _public_entries(config: Any) -> dict[str, object]:
    """A model's config without its notes, such as the path that it was read from."""
    if hasattr(config, "to_dict"):  # it is one of transformers'
        config = config.to_dict()
    return {key: value for key, value in config.items() if not key.startswith("_")}


def _digest_of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def device_kind(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return " ".join([platform.machine(), vectors, *processor.bfloat16_instructions()])


def library_versions() -> str:
    return ", ".join(f"{name} {number}" for name, number in installed_versions().items())


@functools.cache
def installed_versions() -> dict[str, str]:
    versions = {}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # a CPU build of torch comes without Triton
            versions[name] = version(name)
    return versions
