"""What a model accepts, as plain data that the gateway can hold without the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .options import MAX_SIDE, OPTIONS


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
        universal = frozenset(name for name, option in OPTIONS.items() if option.universal)
        return universal | self.optional | self.defaults.keys() | set(self.required)
