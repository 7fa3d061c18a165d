"""Checks the options that shape an output's file, and drops those that would change nothing."""

from ..protos.v1.api_pb2 import GenerateRequest
from .errors import InvalidRequest
from .model_info import ModelInfo
from .options import BACKGROUNDS

FORMATS_WITH_ALPHA = ("png", "webp", "safetensors")
LOSSY_PICTURE_FORMATS = ("jpeg", "webp")


def settle_file_options(
    resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo
) -> None:
    """Settle `background`, `output_compression` and `generate_sound` in `resolved`."""
    _settle_background(resolved, asked, model)
    if resolved.HasField("output_compression") and resolved.format == "mp4":
        raise InvalidRequest("output_compression applies to jpeg and webp, and not to mp4")
    if resolved.format not in LOSSY_PICTURE_FORMATS:
        resolved.ClearField("output_compression")  # the pixels are the same at any level
    if resolved.generate_sound:
        resolved.ClearField("generate_sound")  # a model that has the option makes sound anyway


def _settle_background(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> None:
    if resolved.HasField("background") and resolved.background not in BACKGROUNDS:
        raise InvalidRequest(
            f"background '{resolved.background:.60}' is not one of {', '.join(BACKGROUNDS)}"
        )
    if resolved.background == "transparent" and resolved.format not in FORMATS_WITH_ALPHA:
        raise InvalidRequest(
            f"background is transparent, which {resolved.format} cannot hold; ask for png or webp"
        )
    if resolved.background == "auto" and "background" not in model.defaults:
        resolved.ClearField("background")
    if asked.background == "opaque" and asked.HasField("mask"):
        # With any model, a repaint would otherwise keep the transparency of its picture.
        resolved.background = "opaque"
