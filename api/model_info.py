"""What a model accepts, as plain data that the gateway can hold without the model."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ..protos.v1.api_pb2 import GenerateRequest
from .memory import MemoryNeeds
from .options import DECODE, MAX_SIDE, OPTIONS, STAGES, STILL_FORMATS


@dataclass(frozen=True)
class Canvas:
    """How a model turns a shape into a size."""

    short_side: int
    max_pixels: int

    @classmethod
    def of_area(cls, pixels: int) -> Self:
        """The canvas that gives every shape this many pixels."""
        return cls(math.ceil(math.sqrt(pixels)), pixels)

    def size(self, aspect: float, step: int) -> tuple[int, int]:
        width = self.short_side * max(aspect, 1)
        height = self.short_side / min(aspect, 1)
        shrink = min(1, (self.max_pixels / (width * height)) ** 0.5)
        return _round_nearest(width * shrink, step), _round_nearest(height * shrink, step)


@dataclass(frozen=True)
class AreaLimit:
    """Turns a shape into a size by rounding both sides down, so it never exceeds an area."""

    max_pixels: int

    def size(self, aspect: float, step: int) -> tuple[int, int]:
        longest = self.max_pixels / step  # beside a short side of one step
        width = min(math.sqrt(self.max_pixels * aspect), longest)
        height = min(math.sqrt(self.max_pixels / aspect), longest)
        return _round_down(width, step), _round_down(height, step)


def _round_nearest(side: float, step: int) -> int:
    return max(1, round(side / step)) * step


def _round_down(side: float, step: int) -> int:
    # A side that is exact may have been computed a little short.
    steps = math.floor(side / step + 1e-9)
    return max(1, steps) * step


@dataclass(frozen=True)
class ImageInput:
    """What a model does with a request's `image`."""

    most: int = 1  # pictures in one request
    mask: bool = False  # whether it can repaint a part of one
    # With this field the picture is noised and denoised again, and so `strength` applies.
    strength_with: Literal["image", "mask"] | None = None
    # Whether steps × strength is rounded down, so that a weak strength may leave no step to run.
    rounds_steps_down: bool = False
    shape_from: int = 0  # the picture whose shape a result with no size takes
    step: int = 0  # what that size is a multiple of, where this is coarser than the model's step
    enlarge: bool = True  # to the model's default area. If not, a smaller picture's size is kept
    min_side: int = 1
    max_aspect: float = math.inf

    @property
    def fields(self) -> set[str]:
        names = {"image"}
        if self.mask:
            names |= {"mask", "output_width", "output_height"}
        if self.strength_with:
            names.add("strength")
        return names


@dataclass(frozen=True)
class ControlInput:
    """What a model does with a request's `control`, which is a pose, depth or edge map."""

    # The default `control_strength`. None is for a model that has no such setting.
    strength: float | None = 1.0
    max_strength: float | None = None  # where that is less than the option's own bound
    # The values of `control_mode`, for a union ControlNet that must be told the kind of map.
    modes: tuple[str, ...] = ()
    # The picture options that cannot be given together with a map.
    not_with: tuple[str, ...] = ()
    # The other options that `control_strength` applies to, in a request with no map.
    strength_with: tuple[str, ...] = ()
    # Whether only the ControlNet can repaint. `control`, `image` and `mask` then go together.
    repaints: bool = False
    # Whether the model ignores a map unless the request chooses a LoRA that was trained on such.
    needs_lora: bool = False

    @property
    def fields(self) -> set[str]:
        names = {"control"}
        if self.strength is not None:
            names.add("control_strength")
        if self.modes:
            names.add("control_mode")
        return names


@dataclass(frozen=True)
class ClipInput:
    """What a model does with a request's videos and sounds."""

    videos: int = 0  # the most in one request
    sounds: int = 0
    most_references: int | None = None  # pictures, videos and sounds together
    min_frames: int = 1  # of a video, at the model's rate
    # What a size that follows a video's shape is a multiple of, if not of the model's own step.
    size_step: int | None = None
    # The picture options whose file may be a video.
    may_be_video: tuple[str, ...] = ()
    # The options whose video the result follows frame by frame, and so cannot outlast.
    frame_by_frame: tuple[str, ...] = ()
    # A request with all the options of a key must have one of those of its value.
    needs: Mapping[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)
    # By option, those that cannot be given with it. A switch that is on by default is turned off.
    not_with: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def fields(self) -> set[str]:
        names = set(self.may_be_video)
        if self.videos:
            names.add("video")
        if self.sounds:
            names.add("audio")
        return names


@dataclass(frozen=True)
class SecondPass:
    """What a model does with `upsample`, after a first pass at half the size."""

    steps: int  # which have no guidance
    guided_calls: int  # of the denoiser, in a guided step of the first pass
    # Whether the default size, or a picture's canvas, is that of the first pass.
    doubles_default_size: bool = True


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
    stages: tuple[str, ...] = STAGES  # as its family declares them, in the order that they run
    pausable: bool = True  # whether a denoise can be set aside as a snapshot, and resumed
    frames: range = range(1, 2)
    frame_rate: int | None = None  # of a video
    loras: tuple[str, ...] = ()
    # A cheap request that runs every part of the model.
    warm_up: Mapping[str, Any] = field(default_factory=dict)
    required: tuple[str, ...] = ()  # fields that a request must set. `warm_up` has them
    min_steps: int = 1
    fixed_steps: bool = False  # it was distilled for one schedule, so it takes only its default
    sequence_step: int = 1  # max_sequence_length is a multiple of this
    min_side: int = 0  # where that is more than one step
    max_side: int = MAX_SIDE
    max_aspect: float = math.inf  # the longer side over the shorter
    # With a canvas, a request that gives no size takes its picture's shape.
    canvas: Canvas | AreaLimit | None = None
    empty_prompt: bool = True  # whether that is allowed
    # When guidance above 1 applies.
    classifier_free: Literal["always", "with a negative prompt"] | None = None
    image: ImageInput | None = None
    control: ControlInput | None = None
    clips: ClipInput | None = None
    second_pass: SecondPass | None = None
    schedulers: tuple[str, ...] = ()
    any_scheduler_redraws: bool = False  # otherwise only some can start from a picture
    # Text that the model's encoder would take for the place of a picture.
    reserved: tuple[str, ...] = ()
    hints: Mapping[str, str] = field(default_factory=dict)  # by field: what to add when refusing it
    # The fields that the model's options rule out, each with the reason.
    refused: Mapping[str, str] = field(default_factory=dict)
    # The id of the repository that the pipeline came from, if that is known.
    origin: str | None = field(default=None, compare=False, repr=False)
    # The commits and files that this was read from, so that a replacement worker loads the same.
    pins: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    # What its stages need of a GPU. From this, each worker takes the measures for its own card.
    memory: MemoryNeeds | None = field(default=None, compare=False, repr=False)

    @property
    def all_formats(self) -> tuple[str, ...]:
        """A model that gives PNG gives the other kinds of picture too."""
        formats: list[str] = []
        for name in self.formats:
            if name == "png":
                formats.extend(STILL_FORMATS)
            else:
                formats.append(name)
        return tuple(formats)

    @property
    def fields(self) -> frozenset[str]:
        """The request fields that apply to this model."""
        names = {name for name, option in OPTIONS.items() if option.universal}
        names.update(self.optional, self.defaults, self.required)
        if self.image:
            names.update(self.image.fields)
        if self.control:
            names.update(self.control.fields)
        if self.clips:
            names.update(self.clips.fields)
        if self.schedulers:
            names.add("scheduler")
        if DECODE not in self.stages:  # that stage draws them
            names.discard("previews")
        return frozenset(names)


# Called with a model before it loads. It returns a command's requests, resolved, or raises if they
# do not suit the model.
CheckRequests = Callable[[ModelInfo], Iterable[GenerateRequest]]
