"""What an output's metadata says of the model, the LoRAs and the device that made it."""

from typing import Any

import torch

from ..api.weights import component_weights, weights_used_by
from ..protos.v1.api_pb2 import GenerateRequest
from .engine.fingerprint import device_kind, installed_versions
from .lora import Adapters
from .model import Model


def describe_run(
    model: Model, adapters: Adapters, device: torch.device, request: GenerateRequest
) -> dict[str, Any]:
    """Describe what a request ran on. What it did not use is left out, since that has no effect."""
    has_control = request.HasField("control")
    description = dict(model.provenance)
    description.pop("lora", None)
    if not has_control:
        _remove_controlnet(description)
    weights = component_weights(weights_used_by(request, has_control, model.weight_digests))
    if weights:
        description["weights"] = weights
    loras = adapters.describe(request)
    if loras:
        description["loras"] = loras
    description["device"] = device_kind(device)
    description["software"] = installed_versions()
    return description


def _remove_controlnet(description: dict[str, Any]) -> None:
    for option in ("component", "quantization"):
        by_component = dict(description.pop(option, {}))
        by_component.pop("controlnet", None)
        if by_component:
            description[option] = by_component
