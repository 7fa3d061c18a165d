"""Converts the HTTP fields that are more than another name for an option."""

import re

from ...api.errors import InvalidRequest
from ...api.model_info import Canvas, ModelInfo
from ...api.step_cache import NO_CACHE
from .fields import OUTPUT_QUALITIES, SpecialFields
from .setting import Setting


def converted_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    """The settings from the fields that must be converted, or whose meaning the model decides."""
    settings = [
        *_size_settings(fields, model),
        *_length_settings(fields, model),
        *_seed_settings(fields),
        *_guidance_settings(fields, model),
        *_cache_settings(fields, model),
    ]
    if fields.lora:
        adapters = [f"{lora.name}:{lora.scale}" for lora in fields.lora]
        settings.append(Setting("lora", "use_lora", adapters))
    if fields.output_quality in OUTPUT_QUALITIES:
        quality = OUTPUT_QUALITIES[fields.output_quality]
        settings.append(Setting("output_quality", "output_compression", quality))
    return settings


def _size_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    if fields.short_edge is not None:
        own = min(model.defaults["width"], model.defaults["height"])
        if isinstance(model.canvas, Canvas):
            own = model.canvas.short_side
        if fields.short_edge != own:
            raise InvalidRequest(
                f"short_edge is {fields.short_edge}, and this {model.family} model's is {own}; "
                "give a size instead"
            )
    if fields.size is None or fields.size in ("", "auto"):
        return []
    match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", fields.size)
    if match is None:
        raise InvalidRequest(f"size '{fields.size:.60}' is not WIDTHxHEIGHT, such as 1024x768")
    return [Setting("size", "width", int(match[1])), Setting("size", "height", int(match[2]))]


def _length_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    if fields.fps is not None and fields.fps != model.frame_rate:
        made = model.frame_rate or "no video"
        raise InvalidRequest(f"fps is {fields.fps:g}; this {model.family} model makes {made}")
    if fields.sound_duration not in (None, fields.seconds, fields.duration):
        raise InvalidRequest("sound_duration must equal seconds: the sound is as long as the video")
    settings = []
    for field, seconds in (("seconds", fields.seconds), ("duration", fields.duration)):
        if seconds is not None:
            settings.append(Setting(field, "frames", _nearest_frames(field, seconds, model)))
    return settings


def _nearest_frames(field: str, seconds: float, model: ModelInfo) -> int:
    """Of the numbers of frames that the model can make, the one that is nearest to a duration."""
    if not model.frame_rate:
        raise InvalidRequest(f"{field} does not apply to this {model.family} model")
    wanted = seconds * model.frame_rate
    nearest = min(model.frames, key=lambda count: abs(count - wanted))
    if abs(nearest - wanted) > model.frames.step:
        shortest = model.frames[0] / model.frame_rate
        longest = model.frames[-1] / model.frame_rate
        raise InvalidRequest(
            f"{field} is {seconds:g}; it must be from {shortest:.1f} to {longest:.1f}"
        )
    return nearest


def _seed_settings(fields: SpecialFields) -> list[Setting]:
    if fields.seed is None:
        return []  # the noise is random, so it does not matter where it is drawn
    if fields.generator_device not in (None, "cpu"):
        raise InvalidRequest("generator_device must be cpu, where a seed's noise is always drawn")
    if isinstance(fields.seed, int):
        return [Setting("seed", "seed", fields.seed)]
    seeds = fields.seed
    if not seeds or seeds != list(range(seeds[0], seeds[0] + len(seeds))):
        raise InvalidRequest("seed must be one number, or a list of consecutive numbers")
    return [Setting("seed", "seed", seeds[0]), Setting("seed", "count", len(seeds))]


def _guidance_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    if fields.true_cfg_scale is None:
        return []
    if model.classifier_free:
        return [Setting("true_cfg_scale", "guidance", fields.true_cfg_scale)]
    if fields.true_cfg_scale > 1:
        raise InvalidRequest(
            f"true_cfg_scale does not apply to this {model.family} model, which has no second pass"
        )
    return []


def _cache_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    given = dict(fields)
    settings = []
    if fields.enable_teacache:
        settings.append(Setting("enable_teacache", "cache", "first-block"))
    takes_default_cache = "cache" in model.defaults and given["cache"] is None
    if fields.enable_teacache is False and takes_default_cache:
        settings.append(Setting("enable_teacache", "cache", NO_CACHE))
    if given["quality"] == "lossless" and takes_default_cache:
        settings.append(Setting("quality", "cache", NO_CACHE))
    return settings
