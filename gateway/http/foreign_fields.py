"""The fields of OpenAI, vLLM-Omni, SGLang and LiteLLM for features that Quadtone does not have.

A field is ignored only if it cannot change the result. Any other is refused by name, unless its
value asks for what happens anyway.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ...api.errors import InvalidRequest

IGNORED = (
    "user",
    "safety_identifier",
    "moderation",
    "store",
    "extra_headers",  # LiteLLM sends its headers in the body too
    "return_stage_metrics",
    # vLLM-Omni ignores these two in a request as well.
    "vae_use_slicing",
    "vae_use_tiling",
    # The rest tune features that are refused if they are turned on.
    "frame_interpolation_exp",
    "frame_interpolation_scale",
    "frame_interpolation_model_path",
    "upscaling_scale",
    "upscaling_model_path",
    "progressive_levels",
    "progressive_delta",
    "num_profiled_timesteps",
    "profile_all_stages",
)


@dataclass(frozen=True)
class Unsupported:
    """Fields that are refused for one reason."""

    names: tuple[str, ...]
    reason: str
    # The values that ask for what happens anyway, as a form spells them.
    accepted: tuple[str, ...] = ()


UNSUPPORTED = (
    Unsupported(
        ("quality",),
        "A model runs its whole recipe at every level. For a cheaper result, give fewer steps",
        accepted=("auto", "low", "medium", "standard", "hd", "high", "xhigh", "max", "lossless"),
    ),
    Unsupported(
        ("style",),
        "Describe the style in the prompt",
        accepted=("natural", "vivid"),  # clients send the second because it is OpenAI's default
    ),
    Unsupported(
        ("input_fidelity",),
        "A model reads a picture in only one way",
        accepted=("high", "low"),  # the second is OpenAI's default
    ),
    Unsupported(
        ("complexity",),
        "No model has levels of planning",
        accepted=("low", "medium", "high"),
    ),
    Unsupported(
        ("bot_task", "sys_type", "system_prompt", "use_system_prompt"),
        "The only way to have a prompt rewritten is enhance",
        accepted=("none",),
    ),
    Unsupported(("frame_count", "frame_duration_ms", "svg"), "No GIF or SVG is made"),
    Unsupported(("markup",), "Draw on the image itself, or give a mask"),
    Unsupported(("reference_image",), "Give each reference as another image"),
    Unsupported(
        ("previous_request_id", "encrypted_edit_state"),
        "No edit is stored, so send its result as the image",
    ),
    Unsupported(("layers", "resolution"), "No model makes layers. Give a size instead"),
    Unsupported(
        ("infer_align_image_size",), "Give a size or an aspect_ratio instead", accepted=("false",)
    ),
    Unsupported(("start_time_seconds",), "A video is read from its start", accepted=("0", "0.0")),
    Unsupported(("streaming_buffer_seconds",), "A video is sent only when it is whole"),
    Unsupported(
        ("enable_frame_interpolation", "enable_upscaling"),
        "No other model is run on a result",
        accepted=("false",),
    ),
    Unsupported(
        ("progressive_mode",), "Only upsample changes the size during a request", ("fullres",)
    ),
    Unsupported(("x264_preset",), "Video is always encoded in one way", accepted=("veryfast",)),
    Unsupported(("profile",), "A request cannot start a profiler", accepted=("false",)),
    Unsupported(
        ("video_path", "output_path", "perf_dump_path"),
        "The server opens no path that a request gives",
    ),
)


def check_unsupported(values: Mapping[str, object]) -> None:
    """Refuse a field whose value asks for a feature that Quadtone does not have."""
    for group in UNSUPPORTED:
        for name in group.names:
            value = values.get(name)
            if value is None or value == "":
                continue
            if isinstance(value, str | int | float) and str(value).lower() in group.accepted:
                continue
            if group.accepted:
                choices = ", ".join(group.accepted)
                raise InvalidRequest(f"{name} can only be {choices}. {group.reason}")
            raise InvalidRequest(f"{name} is not supported. {group.reason}")
