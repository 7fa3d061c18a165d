"""Decides what the files in other servers' reference fields are for, which the model settles."""

from ...api.errors import InvalidRequest
from ...api.file_kinds import is_sound, is_video
from ...api.model_info import ModelInfo
from ...api.request import has_files
from ...protos.v1.api_pb2 import GenerateRequest
from .fields import ALIASES, SpecialFields
from .setting import Setting

REFERENCE_FIELDS = ("input_reference", "input_references", "image_reference", "reference_url")
FRAME_OPTIONS = ("first_frame", "last_frame")
CLIP_OPTIONS = ("video", "audio")
# The values of vLLM-Omni's `task` and of SGLang's `task_type`.
REFERENCES_TASK = "ref2va"
TASKS_WITHOUT_FILES = ("t2i", "t2v", "t2va")
TASKS_WITH_FILES = ("i2i", "i2v", "fl2va", REFERENCES_TASK)
TASKS_WITH_EITHER = ("ti2i", "ti2v")


def reference_settings(fields: SpecialFields, model: ModelInfo) -> list[Setting]:
    """Sort the files of the reference fields into frames, references, videos and sounds."""
    settings = []
    for field in REFERENCE_FIELDS:
        files: dict[str, list[bytes]] = {}
        for data in getattr(fields, field) or ():
            files.setdefault(_option_for(data), []).append(data)
        if _are_frames(files, fields, model):
            for option, data in zip(FRAME_OPTIONS, files.pop("image"), strict=False):
                settings.append(Setting(field, option, data))
        for option, contents in files.items():
            settings.append(Setting(field, option, contents))
    return settings


def check_task(fields: SpecialFields, request: GenerateRequest) -> None:
    """Refuse a task that the request's files contradict. The files alone decide what runs."""
    tasks = TASKS_WITHOUT_FILES + TASKS_WITH_FILES + TASKS_WITH_EITHER
    for field, task in (("task", fields.task), ("task_type", fields.task_type)):
        if task is None:
            continue
        task = task.lower()
        if task not in tasks:
            raise InvalidRequest(f"{field} '{task:.60}' is not one of {', '.join(tasks)}")
        if task in TASKS_WITHOUT_FILES and has_files(request):
            raise InvalidRequest(f"{field} is {task}, which reads no file, and the request has one")
        if task in TASKS_WITH_FILES and not has_files(request):
            raise InvalidRequest(f"{field} is {task}, which needs a file, and the request has none")


def _option_for(data: bytes) -> str:
    if is_sound(data):
        return "audio"
    if is_video(data):
        return "video"
    return "image"


def _are_frames(files: dict[str, list[bytes]], fields: SpecialFields, model: ModelInfo) -> bool:
    """Whether the pictures are the video's first and last frames, and not references."""
    if len(files.get("image", ())) not in (1, 2):
        return False
    tasks = {task.lower() for task in (fields.task, fields.task_type) if task}
    if REFERENCES_TASK in tasks:
        return False
    if "image" not in model.fields or "fl2va" in tasks:
        return True
    has_clips = len(files) > 1 or _has_clip_field(fields)
    return "first_frame" in model.fields and not has_clips


def _has_clip_field(fields: SpecialFields) -> bool:
    """Whether the option `video` or `audio` is given, under any of its names."""
    return any(value and ALIASES.get(field, field) in CLIP_OPTIONS for field, value in fields)
