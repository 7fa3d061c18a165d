"""Checks a request against a model and fills in its defaults. Light to import: no torch."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..protos.v1.api_pb2 import GenerateRequest

STAGES = ("encode", "denoise", "decode")

MAX_PROMPT_CHARACTERS = 32_000
MAX_SIDE = 8192
MAX_PIXELS = 4096 * 4096
MAX_FRAMES = 1024
MAX_VIDEO_PIXELS = 1 << 31  # over all frames: 1080p for the most frames
MAX_STEPS = 1000
MAX_COUNT = 256
MAX_GUIDANCE = 1000.0
MAX_SEED = (1 << 63) - 1

ALWAYS = frozenset({"prompt", "seed", "count", "format", "use_lora"})
PICTURES = ("first_frame", "last_frame")


class InvalidRequest(ValueError):
    """The message starts with the field at fault."""


@dataclass(frozen=True)
class Canvas:
    """How a model turns a shape into a size."""

    short_side: int
    max_pixels: int

    def size(self, aspect: float, step: int) -> tuple[int, int]:
        width, height = self.short_side * max(aspect, 1), self.short_side / min(aspect, 1)
        shrink = min(1, (self.max_pixels / (width * height)) ** 0.5)
        return max(1, round(width * shrink / step)) * step, max(1, round(height * shrink / step)) * step


@dataclass(frozen=True)
class ModelInfo:
    """All that a request is checked against, as plain data."""

    name: str
    family: str
    defaults: Mapping[str, Any]  # by request field
    optional: frozenset[str]  # fields that apply but have no default
    size_step: int  # widths and heights are multiples of this
    max_sequence_length: int
    formats: tuple[str, ...] = ("png", "safetensors")  # the default first
    frames: range = range(1, 2)
    loras: tuple[str, ...] = ()
    warm_up: Mapping[str, Any] = field(default_factory=dict)  # a cheap request that runs every part of the model
    required: tuple[str, ...] = ()  # fields that a request must set. `warm_up` has them
    min_steps: int = 1
    max_side: int = MAX_SIDE
    max_aspect: float = math.inf  # the longer side over the shorter
    canvas: Canvas | None = None  # with one, a request that gives no size takes its picture's shape
    empty_prompt: bool = True  # whether that is allowed
    classifier_free: Literal["always", "with a negative prompt"] | None = None  # when guidance above 1 applies

    @property
    def fields(self) -> frozenset[str]:
        return ALWAYS | self.optional | self.defaults.keys() | set(self.required)


def resolve(request: GenerateRequest, model: ModelInfo) -> GenerateRequest:
    """A copy with every default filled in, and a random seed where there was none."""
    for descriptor, _ in request.ListFields():
        if descriptor.name not in model.fields:
            raise InvalidRequest(f"{descriptor.name} does not apply to this {model.family} model")
    for name in model.required:
        if not _has(request, name):
            raise InvalidRequest(f"{name} is missing; this {model.family} model makes nothing without one")
    resolved = GenerateRequest(**model.defaults, count=1, format=model.formats[0], seed=secrets.randbelow(1 << 32))
    resolved.MergeFrom(request)
    _check_text(resolved, model)
    shapes = [_picture_shape(name, getattr(request, name)) for name in PICTURES if _has(request, name)]
    if model.canvas and shapes and not request.HasField("width") and not request.HasField("height"):
        if max(shapes[0], 1 / shapes[0]) > model.max_aspect:
            raise InvalidRequest(f"width and height must be given for a picture beyond {model.max_aspect:g}:1")
        resolved.width, resolved.height = model.canvas.size(shapes[0], model.size_step)
    _check_numbers(resolved, model)
    _settle_guidance(resolved, request, model)
    _check_geometry(resolved, model)
    if resolved.format not in model.formats:
        raise InvalidRequest(f"format '{resolved.format}' is not one that this model gives: {', '.join(model.formats)}")
    if resolved.format == "png" and resolved.frames > 1:
        raise InvalidRequest(f"format 'png' holds one frame, not {resolved.frames}")
    for name in lora_weights(resolved).keys() - set(model.loras):
        raise InvalidRequest(f"use_lora names '{name}'; the adapters loaded are: {', '.join(model.loras) or 'none'}")
    return resolved


def with_defaults(model: ModelInfo, defaults: Mapping[str, Any]) -> ModelInfo:
    """With the defaults that a pipeline folder states, once they are checked."""
    if fixed := defaults.keys() - (model.defaults.keys() | model.optional) | defaults.keys() & set(PICTURES):
        raise InvalidRequest(f"{', '.join(sorted(fixed))} cannot have a default in this {model.family} model")
    canvas = None if defaults.keys() & {"width", "height"} else model.canvas
    changed = replace(model, defaults={**model.defaults, **defaults}, canvas=canvas)
    resolve(GenerateRequest(prompt="-", **{name: model.warm_up[name] for name in model.required}), changed)
    return changed


def single(request: GenerateRequest, index: int) -> GenerateRequest:
    """The request for one of a resolved request's outputs."""
    one = GenerateRequest()
    one.CopyFrom(request)
    one.seed, one.count = request.seed + index, 1
    return one


def lora_weights(request: GenerateRequest) -> dict[str, float]:
    weights = {}
    for item in request.use_lora:
        name, colon, text = item.partition(":")
        try:
            weight = float(text) if colon else 1.0
        except ValueError:
            weight = math.nan
        if not math.isfinite(weight) or name in weights:
            raise InvalidRequest(f"use_lora '{item}' must be NAME or NAME:WEIGHT, with each name given once")
        weights[name] = weight
    return weights


def _has(request: Any, name: str) -> bool:
    return request.HasField(name)


def _check_text(request: GenerateRequest, model: ModelInfo) -> None:
    if not request.HasField("prompt"):
        raise InvalidRequest("prompt is missing")
    if not (model.empty_prompt or request.prompt or any(_has(request, name) for name in PICTURES)):
        raise InvalidRequest(f"prompt is empty; this {model.family} model needs a prompt or a picture")
    for name in ("prompt", "negative_prompt"):
        if (length := len(getattr(request, name))) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequest(f"{name} has {length} characters; the limit is {MAX_PROMPT_CHARACTERS}")


def _check_numbers(request: GenerateRequest, model: ModelInfo) -> None:
    weakest = 1 if model.classifier_free else 0  # diffusers would take anything less for 1
    bounds: dict[str, tuple[float, float]] = {
        "count": (1, MAX_COUNT),
        "seed": (0, MAX_SEED - request.count + 1),
        "steps": (model.min_steps, MAX_STEPS),
        "width": (model.size_step, model.max_side),
        "height": (model.size_step, model.max_side),
        "guidance": (weakest, MAX_GUIDANCE),
        "guidance_2": (weakest, MAX_GUIDANCE),
        "flow_shift": (0.01, 1000),
        "max_sequence_length": (1, model.max_sequence_length),
    }
    for name, (low, high) in bounds.items():
        if request.HasField(name) and not low <= (value := getattr(request, name)) <= high:
            raise InvalidRequest(f"{name} is {value}; it must be from {low} to {high}")


def _settle_guidance(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> None:
    """Guidance and the negative prompt work only together, so one that is asked for alone is refused."""
    if model.classifier_free == "with a negative prompt" and not resolved.HasField("negative_prompt"):
        if asked.guidance > 1:
            raise InvalidRequest(f"guidance needs a negative_prompt in this {model.family} model; an empty one will do")
        resolved.guidance = 1
    if model.classifier_free and max(resolved.guidance, resolved.guidance_2) == 1:
        if asked.negative_prompt:
            raise InvalidRequest("negative_prompt has no effect at guidance 1")
        resolved.ClearField("negative_prompt")


def _check_geometry(request: GenerateRequest, model: ModelInfo) -> None:
    step = model.size_step
    for name, size in (("width", request.width), ("height", request.height)):
        if size % step:
            below = size - size % step
            raise InvalidRequest(
                f"{name} is {size}; it must be a multiple of {step}, such as {below} or {below + step}"
            )
    # A size that was rounded from an allowed shape may be up to a step beyond it.
    if max(request.width, request.height) > model.max_aspect * min(request.width, request.height) + step:
        raise InvalidRequest(f"width × height is {request.width}×{request.height}; the limit is {model.max_aspect:g}:1")
    pixels = request.width * request.height
    if pixels > MAX_PIXELS:
        raise InvalidRequest(f"width × height is {pixels} pixels; the limit is {MAX_PIXELS}")
    if request.HasField("frames") and request.frames not in model.frames:
        counts = model.frames
        nearest = sorted(sorted(counts, key=lambda count: abs(count - request.frames))[:2])
        raise InvalidRequest(
            f"frames is {request.frames}; it must be from {counts[0]} to {counts[-1]} in steps of {counts.step}, "
            f"such as {' or '.join(map(str, nearest))}"
        )
    if request.HasField("last_frame") and request.frames == 1:
        raise InvalidRequest("last_frame needs more than one frame")
    if pixels * request.frames > MAX_VIDEO_PIXELS:
        raise InvalidRequest(f"frames × width × height is {pixels * request.frames}; the limit is {MAX_VIDEO_PIXELS}")


def _picture_shape(name: str, data: bytes) -> float:
    """Its width over its height."""
    from .pictures import BadPicture, open_picture

    try:
        picture = open_picture(data)
    except BadPicture as error:
        raise InvalidRequest(f"{name} {error}") from error
    return picture.width / picture.height
