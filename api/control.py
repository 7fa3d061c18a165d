"""Checks a request's control map and its settings. Light to import: no torch."""

from collections.abc import Mapping
from typing import Any

from ..protos.v1.api_pb2 import GenerateRequest
from .errors import InvalidRequest
from .model_info import ControlInput, ModelInfo

CONTROL_SETTINGS = ("control_strength", "control_mode")
CONTROL_FIELDS = ("control", *CONTROL_SETTINGS)


def settle_control(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> None:
    """Check the control options of `asked`, and give `resolved` their defaults."""
    takes = model.control
    if takes is None:
        return
    if takes.repaints:
        _settle_repaint(resolved, asked, model.family)
    if _field_names(asked).isdisjoint({"control", *takes.strength_with}):
        for name in CONTROL_SETTINGS:
            if name in _field_names(asked):
                raise InvalidRequest(f"{name} has no effect with no control")
            resolved.ClearField(name)
        return
    for name in takes.not_with:
        if name in _field_names(asked):
            raise InvalidRequest(
                f"control cannot be given with {name} in this {model.family} model"
            )
    if takes.strength is not None and not resolved.HasField("control_strength"):
        resolved.control_strength = takes.strength
    if takes.modes:
        _check_mode(resolved, takes)


def check_control_has_lora(
    request: GenerateRequest, lora_weights: Mapping[str, float], model: ModelInfo
) -> None:
    """Refuse a map that the model would ignore. `lora_weights` are those of `use_lora`."""
    if not (model.control and model.control.needs_lora and request.HasField("control")):
        return
    if not any(lora_weights.values()):
        raise InvalidRequest(
            f"control needs an IC-LoRA, without which this {model.family} model ignores it. "
            "Load one with --lora, and if it has a name, give that as use_lora"
        )


def control_warm_up(model: ModelInfo) -> dict[str, Any]:
    """The options that make a request run the model's ControlNet, if it has one."""
    return {name: model.warm_up[name] for name in CONTROL_FIELDS if name in model.warm_up}


def _settle_repaint(resolved: GenerateRequest, asked: GenerateRequest, family: str) -> None:
    """A ControlNet that repaints is shown the picture, and the loop starts from pure noise."""
    if not asked.HasField("mask"):
        if asked.HasField("control") and asked.image:
            raise InvalidRequest(f"control with image needs a mask in this {family} model")
        return
    if not asked.HasField("control"):
        raise InvalidRequest(f"mask needs control in this {family} model")
    if asked.HasField("strength") and asked.strength != 1:
        raise InvalidRequest(f"strength has no effect with a mask in this {family} model")
    resolved.ClearField("strength")


def _check_mode(request: GenerateRequest, takes: ControlInput) -> None:
    modes = ", ".join(takes.modes)
    if not request.HasField("control_mode"):
        raise InvalidRequest(
            f"control_mode is missing; this union ControlNet must be told one of {modes}"
        )
    if request.control_mode not in takes.modes:
        raise InvalidRequest(f"control_mode '{request.control_mode:.60}' is not one of {modes}")


def _field_names(request: GenerateRequest) -> set[str]:
    return {field.name for field, _ in request.ListFields()}
