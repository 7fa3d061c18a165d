"""The request option `aspect_ratio`, which becomes a width and a height. Light to import."""

import re

from ..protos.v1.api_pb2 import GenerateRequest
from .errors import InvalidRequest
from .model_info import Canvas, ModelInfo
from .picture_sizes import output_size

# These leave the shape to the model, or to the request's picture.
AUTOMATIC = ("auto", "adaptive")
# Sizes are rounded to a model's step, so the usual 832×480 and 1280×704 both count as 16:9.
TOLERANCE = 0.03
_NUMBER = r"\s*([0-9]{1,5}(?:\.[0-9]{1,5})?)\s*"


def settle_aspect_ratio(
    resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo
) -> None:
    """Give `resolved` the shape that `asked` wants. A side that `asked` states is kept."""
    resolved.ClearField("aspect_ratio")
    if not asked.HasField("aspect_ratio") or asked.aspect_ratio in AUTOMATIC:
        return
    ratio = _read_ratio(asked.aspect_ratio, model)
    width, height = output_size(resolved)
    if abs(width / height / ratio - 1) <= TOLERANCE:
        return

    has_width = asked.HasField("width")
    has_height = asked.HasField("height")
    if asked.HasField("mask") or (has_width and has_height):
        raise InvalidRequest(
            f"aspect_ratio is {asked.aspect_ratio}, but the request's size or its mask makes the "
            f"result {width}×{height}"
        )
    step = _size_step(resolved, asked, model)
    if has_width:
        resolved.height = max(1, round(width / ratio / step)) * step
    elif has_height:
        resolved.width = max(1, round(height * ratio / step)) * step
    elif model.frame_rate and model.canvas:
        resolved.width, resolved.height = model.canvas.size(ratio, step)
    else:
        resolved.width, resolved.height = Canvas.of_area(width * height).size(ratio, step)


def _read_ratio(text: str, model: ModelInfo) -> float:
    """Return the width divided by the height."""
    match = re.fullmatch(f"{_NUMBER}:{_NUMBER}", text)
    if not match or not float(match[1]) or not float(match[2]):
        raise InvalidRequest(f"aspect_ratio is {text[:40]!r}; it must be W:H, such as 16:9")
    ratio = float(match[1]) / float(match[2])
    limit = min(model.max_aspect, model.max_side / model.size_step)
    if max(ratio, 1 / ratio) > limit:
        raise InvalidRequest(f"aspect_ratio is {text.strip()}; this model's limit is {limit:g}:1")
    return ratio


def _size_step(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> int:
    """What the sides must be multiples of. A size that will be halved needs twice the step."""
    if not (model.second_pass and resolved.upsample):
        return model.size_step
    has_side = asked.HasField("width") or asked.HasField("height")
    if model.second_pass.doubles_default_size and not has_side:
        return model.size_step
    return 2 * model.size_step
