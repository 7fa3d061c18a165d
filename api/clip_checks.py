"""Checks a request's videos and sounds, and takes from them the size and the length."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from ..protos.v1.api_pb2 import GenerateRequest
from .errors import InvalidRequest
from .file_kinds import is_video
from .model_info import ClipInput, ModelInfo
from .options import OPTIONS, Kind
from .picture_sizes import check_mask_fits, picture_size, settle_pictures, take_shape
from .probes import ProbeLimitExceeded, run_probe

T = TypeVar("T")


def check_clip_options(resolved: GenerateRequest, asked: GenerateRequest, model: ModelInfo) -> None:
    """Check how many files `asked` has, and in which combination. No file is opened."""
    takes = model.clips
    if takes is None:
        return
    _check_counts(asked, takes, model.family)
    given = {field.name for field, value in asked.ListFields() if value is not False}
    for names, needed in takes.needs.items():
        if given.issuperset(names) and given.isdisjoint(needed):
            raise InvalidRequest(
                f"{' with '.join(names)} needs {' or '.join(needed)} in this {model.family} model"
            )
    for name in sorted(given & takes.not_with.keys()):
        for other in takes.not_with[name]:
            if other in given:
                raise InvalidRequest(
                    f"{name} cannot be given with {other} in this {model.family} model"
                )
            if OPTIONS[other].kind is Kind.SWITCH and getattr(resolved, other):
                setattr(resolved, other, False)  # it was only on by default


def settle_clips(
    resolved: GenerateRequest,
    asked: GenerateRequest,
    files: Mapping[str, list[bytes]],
    model: ModelInfo,
) -> None:
    """Check the `files` of `asked`, and set the size and frames of `resolved` that follow."""
    from .sounds import check_sound
    from .videos import measure_video

    takes = model.clips
    assert takes is not None
    assert model.frame_rate is not None
    videos = [_probe(measure_video, "video", data) for data in files.get("video", ())]
    pictures = {}
    for name, contents in files.items():
        if name in takes.may_be_video and is_video(contents[0]):
            videos.append(_probe(measure_video, name, contents[0]))
        elif OPTIONS[name].kind is Kind.PICTURE:
            pictures[name] = contents
    for data in files.get("audio", ()):
        _probe(check_sound, "audio", data)

    sizes = {video.name: video.size for video in videos}
    if "mask" in pictures:
        sizes["mask"] = picture_size("mask", pictures.pop("mask")[0])
    if "mask" in sizes:
        check_mask_fits(sizes["mask"], sizes["video"], "video")
    settle_pictures(resolved, asked, pictures, model)
    for video in videos:
        _check_shape(video.name, video.size, model)
        _settle_frames(resolved, asked, video.name, video.frame_count(model.frame_rate), model)
    if videos and model.canvas:
        step = takes.size_step or model.size_step
        take_shape(resolved, asked, videos[0].size, model.canvas, step, model)


def _probe(check: Callable[[str, bytes], T], name: str, data: bytes) -> T:
    """Check the file of the option `name` in a child process. This process never opens it."""
    try:
        return run_probe(check, name, data)
    except ProbeLimitExceeded as error:
        raise InvalidRequest(f"{name} {error}") from None


def _check_counts(asked: GenerateRequest, takes: ClipInput, family: str) -> None:
    for name, most in (("video", takes.videos), ("audio", takes.sounds)):
        count = len(getattr(asked, name))
        if count > most:
            raise InvalidRequest(f"{name} is given {count} times; this {family} model takes {most}")
    references = len(asked.image) + len(asked.video) + len(asked.audio)
    if takes.most_references and references > takes.most_references:
        raise InvalidRequest(
            f"image, video and audio are given {references} times in all; "
            f"this {family} model takes {takes.most_references}"
        )


def _check_shape(name: str, size: tuple[int, int], model: ModelInfo) -> None:
    width, height = size
    if max(size) > model.max_aspect * min(size):
        raise InvalidRequest(
            f"{name} is {width}×{height}; "
            f"this {model.family} model's limit is {model.max_aspect:g}:1"
        )


def _settle_frames(
    resolved: GenerateRequest, asked: GenerateRequest, name: str, count: int, model: ModelInfo
) -> None:
    """Check that a video of `count` frames is long enough. It may shorten a default length."""
    assert model.clips is not None
    length = f"{name} has {count} frames at this model's {model.frame_rate} a second"
    if count < model.clips.min_frames:
        raise InvalidRequest(f"{length}; it needs {model.clips.min_frames}")
    if name not in model.clips.frame_by_frame or count >= resolved.frames:
        return
    if asked.HasField("frames"):
        raise InvalidRequest(f"frames is {asked.frames}, and {length}")
    resolved.frames = max(frames for frames in model.frames if frames <= count)
