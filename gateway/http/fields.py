"""The fields of an HTTP request: Quadtone's options, and other servers' names for them."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    create_model,
)

from ...api.options import FILE_KINDS, OPTIONS, Kind, Option
from .body import parse_json
from .foreign_fields import IGNORED, UNSUPPORTED

# The names that OpenAI, vLLM-Omni, SGLang and LiteLLM use, and the option that each stands for.
ALIASES = {
    "n": "count",
    "num_outputs_per_prompt": "count",
    "output_format": "format",
    "partial_images": "previews",
    "images": "image",
    "url": "image",
    "video_reference": "video",
    "video_url": "video",
    "audio_reference": "audio",
    "control_reference": "control",
    "control_type": "control_mode",
    "mask_image": "mask",
    "num_inference_steps": "steps",
    "num_frames": "frames",
    "guidance_scale": "guidance",
    "guidance_scale_2": "guidance_2",
    "enhance_prompt": "enhance",
    "generate_audio": "generate_sound",
}
# The fields that are an object of more fields. Each may hold those that follow it.
NESTED = ("extra_body", "extra_params", "video_params", "diffusers_kwargs")
# SGLang's names for values of `output_compression`.
OUTPUT_QUALITIES = {"low": 35, "medium": 55, "high": 90, "maximum": 100}
# The members by which an object wraps a file.
FILE_MEMBERS = ("image_url", "video_url", "audio_url")


def _decode_file(value: object) -> bytes:
    """Return the file that was given as a form's part, as base64 or as a data: URL."""
    if isinstance(value, dict):
        value = next((value[member] for member in FILE_MEMBERS if member in value), None)
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        if value.startswith("data:"):
            value = value.partition(",")[2]
        with suppress(ValueError):
            return base64.b64decode(value, validate=True)
    raise ValueError(
        "must be a file, base64 or a data: URL. The server fetches no URL, and keeps no files"
    )


def _as_list(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [value]


def _as_file_list(value: object) -> list[object]:
    """List the files of a field. A form gives the objects that wrap them as JSON text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        value = parse_json(value.encode())
    return _as_list(value)


def parse_if_text(value: object) -> object:
    """Parse a field that holds an object. A form gives it as JSON text."""
    if isinstance(value, str):
        return parse_json(value.encode())
    return value


File = Annotated[
    bytes, BeforeValidator(_decode_file), WithJsonSchema({"type": "string", "format": "binary"})
]
FileList = Annotated[list[File], BeforeValidator(_as_file_list)]
# The other kinds are text.
OPTION_TYPES: dict[Kind, object] = {Kind.INTEGER: int, Kind.NUMBER: float, Kind.SWITCH: bool}
OPTION_TYPES |= dict.fromkeys(FILE_KINDS, File)


class Lora(BaseModel):
    """An adapter that the server has loaded under this name. A path beside it is never read."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(validation_alias=AliasChoices("name", "lora_name", "adapter"))
    scale: float = Field(1.0, validation_alias=AliasChoices("scale", "lora_scale"))
    # vLLM-Omni finds an adapter by these.
    path: Any = None
    local_path: Any = None
    lora_path: Any = None
    int_id: Any = None
    lora_int_id: Any = None


# pydantic runs these validators from right to left.
LoraList = Annotated[list[Lora], BeforeValidator(_as_list), BeforeValidator(parse_if_text)]


class SpecialFields(BaseModel):
    """The fields that are more than another name for an option. Each is converted, or checked."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    size: str | None = Field(None, description="WIDTHxHEIGHT, or auto for the model's own.")
    short_edge: int | None = Field(None, description="Must be that of the model's own size.")
    seconds: float | None = Field(
        None, gt=0, le=3600, description="Gives the nearest number of frames."
    )
    duration: float | None = Field(None, gt=0, le=3600, description="The same as seconds.")
    sound_duration: float | None = Field(None, description="Must equal seconds.")
    fps: float | None = Field(None, description="Must be the model's frame rate.")
    seed: int | list[int] | None = Field(
        None, description="From 0 to 2^64 - 1. A list must be consecutive, and also gives count."
    )
    input_reference: FileList | None = Field(
        None, description="Pictures, videos or sounds to make a video from."
    )
    input_references: FileList | None = Field(None, description="The same as input_reference.")
    image_reference: FileList | None = Field(None, description="The same as input_reference.")
    reference_url: FileList | None = Field(None, description="The same as input_reference.")
    task: str | None = Field(
        None, description="Such as t2v or i2v. It must agree with the request's files."
    )
    task_type: str | None = Field(None, description="The same as task.")
    stream: bool | None = Field(None, description="Answer with server-sent events.")
    response_format: Literal["b64_json", "url", "file"] | None = Field(
        None, description="b64_json, url for a data: URL, or file for one picture as the body."
    )
    output_quality: Literal["default", "low", "medium", "high", "maximum"] | None = Field(
        None, description="output_compression as a word: low, medium, high or maximum."
    )
    true_cfg_scale: float | None = Field(
        None, description="guidance, in a model that guides with a second pass."
    )
    lora: LoraList | None = Field(
        None, description="use_lora as {name, scale}, or a list of those. A path is never read."
    )
    enable_teacache: bool | None = Field(None, description="The same as cache=first-block.")
    generator_device: str | None = Field(
        None, description="With a seed it must be cpu, where noise is always drawn."
    )
    callback_url: str | None = Field(None, description="Gets a signed POST when the job ends.")
    metadata: Annotated[dict[str, str] | None, BeforeValidator(parse_if_text)] = Field(
        None, description="Your own names and texts, which the job carries."
    )


def _annotation_of(option: Option) -> object:
    """Build the type by which pydantic validates an option."""
    annotation: Any = OPTION_TYPES.get(option.kind, str)
    if option.bounds:
        # The schema only states the bounds. The service checks them, with the model's own.
        minimum, maximum = option.bounds
        bounds = Field(json_schema_extra={"minimum": minimum, "maximum": maximum})
        annotation = Annotated[annotation, bounds]
    if option.repeated and option.kind in FILE_KINDS:
        annotation = FileList
    elif option.repeated:
        annotation = Annotated[list[annotation], BeforeValidator(_as_list)]
    return annotation | None


def _make_fields_model() -> type[SpecialFields]:
    """Extend SpecialFields with every option and alias, and the other servers' remaining fields."""
    definitions: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if name not in SpecialFields.model_fields:
            definitions[name] = (_annotation_of(option), Field(None, description=option.help))
    for alias, name in ALIASES.items():
        description = f"Another name for {name}."
        definitions[alias] = (_annotation_of(OPTIONS[name]), Field(None, description=description))
    for name in NESTED:
        definitions[name] = (dict[str, Any] | None, Field(None, description="More fields."))
    for group in UNSUPPORTED:
        for name in group.names:
            definitions[name] = (Any, Field(None, description=f"{group.reason}."))
    for name in IGNORED:
        definitions[name] = (Any, Field(None, description="Accepted, and has no effect."))
    return create_model(
        "Fields",
        __base__=SpecialFields,
        __doc__="A request. Only the prompt is required.",
        **definitions,
    )


Fields = _make_fields_model()
