"""The values that any model accepts for an option, because they ask for what it does anyway.

Programs that were written for several models, or for other servers, send such values.
"""

from ..protos.v1.api_pb2 import GenerateRequest
from .model_info import ModelInfo
from .options import SWITCHES
from .precise_steps import PreciseSteps, precise_steps_of
from .step_cache import turns_cache_off

# diffusers' pipelines turn guidance off with either, and model cards give both.
NO_GUIDANCE = (0, 1)


def is_neutral(name: str, request: GenerateRequest, model: ModelInfo) -> bool:
    """Whether the request's value for an option describes a model that lacks the option."""
    if name in SWITCHES:
        return not getattr(request, name)
    match name:
        case "negative_prompt":
            return not request.negative_prompt.strip()
        case "guidance":
            return request.guidance in NO_GUIDANCE
        case "guidance_2":
            return request.guidance_2 == _first_guidance(request, model)
        case "stg_scale":
            return request.stg_scale == 0
        case "frames":
            return request.frames == 1
        case "strength":
            return request.strength == 1
        case "cache":
            return turns_cache_off(request.cache)
        case "precise_steps":
            return precise_steps_of(request) == PreciseSteps()
        case "long_prompt":
            return request.long_prompt == "whole"
        case "previews":
            return request.previews == 0
        case "background":
            return request.background in ("auto", "opaque")
    return False


def _first_guidance(request: GenerateRequest, model: ModelInfo) -> float:
    if request.HasField("guidance"):
        return request.guidance
    return model.defaults.get("guidance", 1)
