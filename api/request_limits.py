"""Checks a request's numbers, size and scheduler against the limits of its model."""

from ..protos.v1.api_pb2 import GenerateRequest
from .errors import InvalidRequest
from .model_info import ModelInfo
from .options import MAX_SEED, OPTIONS
from .seeds import seed_from_field

MAX_PIXELS = 4096 * 4096
MAX_VIDEO_PIXELS = 1 << 31  # over all frames: 1080p for the most frames
# The schedulers that can add noise to a picture.
START_FROM_PICTURE = ("euler", "res_multistep", "euler_ancestral")


def check_scheduler(request: GenerateRequest, model: ModelInfo) -> None:
    """Refuse a scheduler that the model lacks, or that cannot start from the picture."""
    if request.HasField("scheduler") and request.scheduler not in model.schedulers:
        raise InvalidRequest(
            f"scheduler '{request.scheduler:.60}' is not one of {', '.join(model.schedulers)}"
        )
    if model.any_scheduler_redraws:
        return
    if request.HasField("strength") and request.scheduler not in ("", *START_FROM_PICTURE):
        able = ", ".join(name for name in model.schedulers if name in START_FROM_PICTURE)
        raise InvalidRequest(
            f"scheduler '{request.scheduler}' cannot start from a picture; these can: {able}"
        )


def check_numbers(request: GenerateRequest, model: ModelInfo) -> None:
    """Refuse a number that is outside the range of its option or of the model."""
    bounds = {name: option.bounds for name, option in OPTIONS.items() if option.bounds}
    weakest = 1 if model.classifier_free else 0  # diffusers would take anything less for 1
    bounds |= {
        "seed": (0, MAX_SEED - max(request.count, 1) + 1),
        "steps": (model.min_steps, bounds["steps"][1]),
        "width": (model.min_side or model.size_step, model.max_side),
        "height": (model.min_side or model.size_step, model.max_side),
        "guidance": (weakest, bounds["guidance"][1]),
        "guidance_2": (weakest, bounds["guidance_2"][1]),
        "max_sequence_length": (1, model.max_sequence_length),
    }
    if model.control and model.control.max_strength:
        bounds["control_strength"] = (0, model.control.max_strength)
    for name, (low, high) in bounds.items():
        value = getattr(request, name)
        if name == "seed":
            value = seed_from_field(value)
        if request.HasField(name) and not low <= value <= high:
            raise InvalidRequest(f"{name} is {value}; it must be from {low} to {high}")
    if model.fixed_steps and request.steps != model.defaults["steps"]:
        raise InvalidRequest(
            f"steps is {request.steps}; "
            f"this {model.family} model is distilled for exactly {model.defaults['steps']}"
        )
    rounds_down = model.image and model.image.rounds_steps_down and request.HasField("strength")
    if rounds_down and request.steps * request.strength < 1:
        raise InvalidRequest(
            f"steps × strength is {request.steps} × {request.strength:g}, which leaves no step to "
            "run. Raise either until their product is at least 1"
        )
    if request.max_sequence_length % model.sequence_step:
        length = request.max_sequence_length
        raise InvalidRequest(
            f"max_sequence_length is {length}; it must be a multiple of {model.sequence_step}"
        )


def check_geometry(request: GenerateRequest, model: ModelInfo) -> None:
    """Refuse a size or a number of frames that the model cannot make."""
    step = model.size_step
    for name, size in (("width", request.width), ("height", request.height)):
        if size % step:
            below = size - size % step
            raise InvalidRequest(
                f"{name} is {size}; it must be a multiple of {step}, "
                f"such as {below} or {below + step}"
            )
    # A size that was rounded from an allowed shape may be up to a step beyond it.
    long_side = max(request.width, request.height)
    short_side = min(request.width, request.height)
    if long_side > model.max_aspect * short_side + step:
        raise InvalidRequest(
            f"width × height is {request.width}×{request.height}; "
            f"the limit is {model.max_aspect:g}:1"
        )
    pixels = request.width * request.height
    if pixels > MAX_PIXELS:
        raise InvalidRequest(f"width × height is {pixels} pixels; the limit is {MAX_PIXELS}")
    if request.HasField("frames") and request.frames not in model.frames:
        counts = model.frames
        nearest = sorted(sorted(counts, key=lambda count: abs(count - request.frames))[:2])
        raise InvalidRequest(
            f"frames is {request.frames}; "
            f"it must be from {counts[0]} to {counts[-1]} in steps of {counts.step}, "
            f"such as {' or '.join(map(str, nearest))}"
        )
    if request.HasField("last_frame") and request.frames == 1:
        raise InvalidRequest("last_frame needs more than one frame")
    if pixels * request.frames > MAX_VIDEO_PIXELS:
        raise InvalidRequest(
            f"frames × width × height is {pixels * request.frames}; the limit is {MAX_VIDEO_PIXELS}"
        )
