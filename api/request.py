"""Checks a request against a model and fills in its defaults. Light to import: no torch."""

import hashlib
import math
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..protos.v1.api_pb2 import GenerateRequest
from .aspect_ratio import settle_aspect_ratio
from .clip_checks import check_clip_options, settle_clips
from .control import CONTROL_SETTINGS, check_control_has_lora, control_warm_up, settle_control
from .errors import InvalidRequest
from .file_options import settle_file_options
from .lora import describe_choices
from .model_info import AreaLimit, ImageInput, ModelInfo
from .neutral_values import is_neutral
from .options import (
    FILES,
    LONG_PROMPT_CHOICES,
    MAX_PROMPT_CHARACTERS,
    OPTIONS,
    PICTURES,
    PRIORITIES,
    STAGES,
    STILL_FORMATS,
    Kind,
)
from .passes import settle_upsample
from .picture_sizes import check_output_size_applies, settle_pictures
from .precise_steps import precise_steps_of
from .request_limits import check_geometry, check_numbers, check_scheduler
from .seeds import seed_from_field, seed_to_field
from .step_cache import cache_of

MOST_LORAS = 1000  # in one request
STRENGTH = 0.6  # as in diffusers' pipelines that start from a picture


def resolve(request: GenerateRequest, model: ModelInfo) -> GenerateRequest:
    """A copy with every default filled in, and a random seed where there was none."""
    _check_fields_apply(request, model)
    resolved = GenerateRequest(
        **model.defaults, count=1, format=model.formats[0], seed=secrets.randbelow(1 << 32)
    )
    resolved.ClearField("strength")  # its default is only for requests that start from a picture
    resolved.MergeFrom(request)
    for name in OPTIONS.keys() - model.fields:
        resolved.ClearField(name)  # its value, if it has one, is neutral
    sets_only_first_guidance = request.HasField("guidance") and not request.HasField("guidance_2")
    if sets_only_first_guidance and resolved.HasField("guidance_2"):
        resolved.guidance_2 = request.guidance
    _settle_zero_guidance(resolved, model)
    _check_text(resolved, model)
    _settle_long_prompt(resolved, request, model)
    check_clip_options(resolved, request, model)
    if model.image:
        _settle_image(resolved, model.image, model)
    settle_control(resolved, request, model)
    limits_schedulers = resolved.HasField("strength") and not model.any_scheduler_redraws
    if limits_schedulers and not request.HasField("scheduler"):
        resolved.ClearField("scheduler")  # a default one may be unable to start from a picture
    check_scheduler(resolved, model)
    check_numbers(resolved, model)
    _settle_guidance(resolved, request, model)
    check_geometry(resolved, model)
    cache_of(resolved)
    precise_steps_of(resolved)
    _check_names(resolved, model)
    settle_file_options(resolved, request, model)
    check_control_has_lora(resolved, lora_weights(resolved), model)
    if has_files(request):  # last, because decoding one costs far more than all the other checks
        if model.clips:
            settle_clips(resolved, request, given_files(request), model)
        else:
            settle_pictures(resolved, request, given_files(request), model)
    settle_aspect_ratio(resolved, request, model)
    if has_files(request) or request.HasField("aspect_ratio"):  # the size may have changed
        check_numbers(resolved, model)
        check_geometry(resolved, model)
    settle_upsample(resolved, request, model)
    return resolved


def with_defaults(model: ModelInfo, defaults: Mapping[str, Any]) -> ModelInfo:
    """Return the model with more defaults, once they are checked."""
    settable = {name for name in model.fields if OPTIONS[name].has_default}
    fixed = defaults.keys() - settable
    if fixed:
        raise InvalidRequest(
            f"{', '.join(sorted(fixed))} cannot have a default in this {model.family} model"
        )
    merged = {**model.defaults, **defaults}
    if "guidance" in defaults and "guidance_2" in merged and "guidance_2" not in defaults:
        merged["guidance_2"] = defaults["guidance"]
    changed = replace(model, defaults=merged)
    has_size = "width" in defaults or "height" in defaults
    if has_size:
        changed = replace(changed, canvas=None)
    if has_size and model.second_pass:
        second_pass = replace(model.second_pass, doubles_default_size=False)
        changed = replace(changed, second_pass=second_pass)
    required = {name: model.warm_up[name] for name in model.required}
    checked = resolve(GenerateRequest(prompt="-", **required), changed)
    if defaults.get("upsample"):  # its size must be one that can be halved
        resolve(GenerateRequest(prompt="-", upsample=True, **required), changed)
    if "strength" in defaults:
        checked.strength = defaults["strength"]
        check_numbers(checked, changed)
    control_defaults = {name: defaults[name] for name in CONTROL_SETTINGS if name in defaults}
    if control_defaults:  # they apply only to a request with a map, so check one
        controlled = required | control_warm_up(model) | control_defaults
        resolve(GenerateRequest(prompt="-", **controlled), changed)
    if has_size and isinstance(model.canvas, AreaLimit):
        # The stated size gives only the area, and a picture still gives the shape.
        return replace(changed, canvas=AreaLimit(checked.width * checked.height))
    return changed


def with_configured_defaults(model: ModelInfo, defaults: Mapping[str, Any]) -> ModelInfo:
    """Return the model with its config's `defaults`, which must be valid in a request.

    A folder's defaults describe its weights, so they may change a distilled model's steps. These
    may not.
    """
    if not defaults:
        return model
    try:
        asked = GenerateRequest(**defaults)
        _check_fields_apply(asked, replace(model, required=()))
        if asked.HasField("steps"):
            check_numbers(GenerateRequest(steps=asked.steps), model)
        # What is left out here only turns off a feature that the model lacks.
        applicable = {name: value for name, value in defaults.items() if name in model.fields}
        return with_defaults(model, applicable)
    except InvalidRequest as error:
        raise InvalidRequest(f"defaults: {error}") from None


def default_settings(model: ModelInfo) -> dict[str, Any]:
    """A bare request's settings, all but the seed. A picture may change the size."""
    settings = given_options(resolve(GenerateRequest(prompt="-"), replace(model, required=())))
    del settings["prompt"]
    del settings["seed"]
    return {name: settings[name] for name in OPTIONS if name in settings}


def single(request: GenerateRequest, index: int) -> GenerateRequest:
    """The request for one of a resolved request's outputs."""
    output_request = GenerateRequest()
    output_request.CopyFrom(request)
    output_request.seed = seed_to_field(seed_from_field(request.seed) + index)
    output_request.count = 1
    output_request.ClearField("priority")
    return output_request


def given_options(request: GenerateRequest) -> dict[str, Any]:
    """The options that are set, as plain values."""
    options = {
        field.name: list(value) if OPTIONS[field.name].repeated else value
        for field, value in request.ListFields()
    }
    if "seed" in options:
        options["seed"] = seed_from_field(request.seed)
    return options


def given_pictures(request: GenerateRequest) -> dict[str, list[bytes]]:
    """The files of each picture option that is set."""
    return {name: files for name, files in given_files(request).items() if name in PICTURES}


def given_files(request: GenerateRequest) -> dict[str, list[bytes]]:
    """The files of each picture, video and sound option that is set."""
    files = {}
    for name in FILES:
        if not _has(request, name):
            continue
        if OPTIONS[name].repeated:
            files[name] = list(getattr(request, name))
        else:
            files[name] = [getattr(request, name)]
    return files


def has_files(request: GenerateRequest) -> bool:
    return any(_has(request, name) for name in FILES)


def files_of(request: GenerateRequest) -> GenerateRequest:
    return GenerateRequest(
        **{name: getattr(request, name) for name in FILES if _has(request, name)}
    )


def files_for_stage(request: GenerateRequest, stage: str, model: ModelInfo) -> GenerateRequest:
    """The request's files, with a digest in place of each one that the stage does not read.

    The stage can still tell which files there are, and a snapshot's fingerprint still covers them.
    """
    if model.stages != STAGES:  # a single stage does the work of all three
        return files_of(request)
    fields: dict[str, Any] = {}
    for name, files in given_files(request).items():
        if stage not in OPTIONS[name].stages:
            files = [hashlib.sha256(data).digest() for data in files]
        fields[name] = files if OPTIONS[name].repeated else files[0]
    return GenerateRequest(**fields)


def settings_of(request: GenerateRequest) -> GenerateRequest:
    """A new request with all but the files. Clearing a field would not free its memory."""
    names = (name for name in OPTIONS if name not in FILES and _has(request, name))
    return GenerateRequest(**{name: getattr(request, name) for name in names})


def lora_weights(request: GenerateRequest) -> dict[str, float]:
    """The weight of each adapter in `use_lora`, by its name."""
    count = len(request.use_lora)
    if count > MOST_LORAS:  # millions would hold a gateway up for everyone
        raise InvalidRequest(f"use_lora has {count} items; the limit is {MOST_LORAS}")
    weights = {}
    for item in request.use_lora:
        name, colon, text = item.partition(":")
        try:
            weight = float(text) if colon else 1.0
        except ValueError:
            weight = math.nan
        if not math.isfinite(weight) or name in weights:
            raise InvalidRequest(
                f"use_lora '{item:.60}' must be NAME or NAME:WEIGHT, with each name given once"
            )
        weights[name] = weight
    return weights


def _has(request: Any, name: str) -> bool:
    if OPTIONS[name].repeated:
        return bool(getattr(request, name))
    return request.HasField(name)


def _check_fields_apply(request: GenerateRequest, model: ModelInfo) -> None:
    for descriptor, _ in request.ListFields():
        name = descriptor.name
        if is_neutral(name, request, model):
            continue
        if model.refused.get(name):
            raise InvalidRequest(f"{name} {model.refused[name]}")
        if name == "background" and name not in model.fields:
            raise InvalidRequest(
                f"background must be auto or opaque; this {model.family} model has no alpha channel"
            )
        if name not in model.fields:
            message = f"{name} does not apply to this {model.family} model"
            if name in model.hints:
                message += f": {model.hints[name]}"
            raise InvalidRequest(message)
    for name in model.required:
        if name == "image" and request.video:  # either is a reference
            continue
        if not _has(request, name):
            raise InvalidRequest(
                f"{name} is missing; this {model.family} model makes nothing without one"
            )


def _check_text(request: GenerateRequest, model: ModelInfo) -> None:
    if not request.HasField("prompt"):
        raise InvalidRequest("prompt is missing")
    if not (model.empty_prompt or request.prompt or has_files(request)):
        raise InvalidRequest(
            f"prompt is empty; this {model.family} model needs a prompt or a picture"
        )
    for name, option in OPTIONS.items():
        if option.kind is not Kind.TEXT:
            continue
        text = getattr(request, name)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise InvalidRequest(
                f"{name} has {len(text)} characters; the limit is {MAX_PROMPT_CHARACTERS}"
            )
        for token in model.reserved:
            if token in text:
                raise InvalidRequest(
                    f"{name} holds {token}, which this {model.family} model keeps for its pictures"
                )


def _settle_long_prompt(
    resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo
) -> None:
    """Have a prompt cut only where the request itself asks for that, or sets a length.

    A stage cuts unless `long_prompt` is "whole".
    """
    if asked.HasField("max_sequence_length") and not asked.HasField("long_prompt"):
        resolved.ClearField("long_prompt")
    elif resolved.HasField("long_prompt"):
        if resolved.long_prompt not in LONG_PROMPT_CHOICES:
            choices = ", ".join(LONG_PROMPT_CHOICES)
            raise InvalidRequest(
                f"long_prompt '{resolved.long_prompt:.60}' is not one of {choices}"
            )
    elif "long_prompt" in model.fields:
        resolved.long_prompt = "whole"


def _settle_image(request: GenerateRequest, takes: ImageInput, model: ModelInfo) -> None:
    family = model.family
    if len(request.image) > takes.most:
        raise InvalidRequest(
            f"image is given {len(request.image)} times; this {family} model takes {takes.most}"
        )
    if request.HasField("mask") and not (request.image or request.video):
        raise InvalidRequest("mask needs an image to repaint")
    check_output_size_applies(request)
    if request.image and (request.HasField("first_frame") or request.HasField("last_frame")):
        raise InvalidRequest("image cannot be given with first_frame or last_frame")
    if takes.strength_with and _has(request, takes.strength_with):
        if not request.HasField("strength"):
            request.strength = model.defaults.get("strength", STRENGTH)
    elif request.strength == 1:
        request.ClearField("strength")  # every step is run anyway
    elif request.HasField("strength"):
        raise InvalidRequest(f"strength has no effect with no {takes.strength_with}")


def _check_names(request: GenerateRequest, model: ModelInfo) -> None:
    formats = model.all_formats
    if request.format not in formats:
        raise InvalidRequest(
            f"format '{request.format:.60}' is not one that this model gives: {', '.join(formats)}"
        )
    if request.format in STILL_FORMATS and request.frames > 1:
        raise InvalidRequest(f"format '{request.format}' holds one frame, not {request.frames}")
    if request.HasField("priority") and request.priority not in PRIORITIES:
        raise InvalidRequest(
            f"priority '{request.priority:.60}' is not one of {', '.join(PRIORITIES)}"
        )
    for name in lora_weights(request):
        if name not in model.loras:
            choices = describe_choices(name, model.loras)
            raise InvalidRequest(f"use_lora names '{name:.60}'; {choices}")


def _settle_zero_guidance(request: GenerateRequest, model: ModelInfo) -> None:
    """Turn a classifier-free guidance of 0 into 1. Both mean none, and the stages expect 1."""
    if not model.classifier_free:
        return
    for name in ("guidance", "guidance_2"):
        if request.HasField(name) and getattr(request, name) == 0:
            setattr(request, name, 1)


def _settle_guidance(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> None:
    """Guidance and the negative prompt work only together, so either one alone is refused."""
    needs_negative_prompt = model.classifier_free == "with a negative prompt"
    if needs_negative_prompt and not resolved.HasField("negative_prompt"):
        if asked.guidance > 1:
            raise InvalidRequest(
                f"guidance needs a negative_prompt in this {model.family} model; "
                "an empty one will do"
            )
        resolved.guidance = 1
    if model.classifier_free and max(resolved.guidance, resolved.guidance_2) == 1:
        if asked.negative_prompt.strip():
            raise InvalidRequest("negative_prompt has no effect at guidance 1")
        if asked.stg_scale:
            raise InvalidRequest("stg_scale has no effect at guidance 1")
        resolved.ClearField("negative_prompt")
        resolved.ClearField("stg_scale")
