"""Compares an output with an earlier one, and says what differs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..api.logs import one_line
from ..api.output_files import OutputFile

LONGEST_NAME = 100  # bytes, as is the next
LONGEST_VALUE = 240
NOT_IN_VERSION_1 = ("weights", "loras", "inputs", "device", "software")


@dataclass(frozen=True)
class Comparison:
    """How a new output relates to an earlier file."""

    same_bytes: bool
    # Whether the pixels and the sound are equal. It is None for files of different formats.
    same_content: bool | None
    differences: list[str]  # each is one line, and is safe to print


def compare(earlier: OutputFile, new: OutputFile) -> Comparison:
    if earlier.data == new.data:
        return Comparison(same_bytes=True, same_content=True, differences=[])
    differences = []
    same_content = None
    if earlier.format == new.format:
        same_content = new.has_content_of(earlier)
    else:
        differences.append(_describe("format", earlier.format, new.format))
    if new.metadata:
        differences += _differences("", *_comparable(earlier.metadata, new.metadata))
    else:
        differences.append("metadata: the new output has none, so its settings are not compared")
    if earlier.is_signed != new.is_signed:
        differences.append(_describe("signed", earlier.is_signed, new.is_signed))
    return Comparison(False, same_content, differences)


def _comparable(
    earlier: Mapping[str, Any], new: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The facts that both files can state, with their LoRAs by name."""
    before = dict(earlier)
    after = dict(new)
    if earlier["format_version"] == 1:
        before.pop("lora", None)
        for key in NOT_IN_VERSION_1:
            after.pop(key, None)
    for metadata in (before, after):
        if isinstance(metadata.get("loras", []), list):
            metadata["loras"] = _by_name(metadata.get("loras", []))
    return before, after


def _by_name(loras: list[object]) -> dict[str, object]:
    named: dict[str, object] = {}
    for position, lora in enumerate(loras):
        name = str(position)
        if isinstance(lora, dict):
            name = str(lora.get("name") or lora.get("file"))
        if name in named:  # a LoRA may have a file for each expert
            name = f"{name}.{position}"
        named[name] = lora
    return named


def _differences(name: str, before: object, after: object) -> Iterator[str]:
    """Describe each value that differs, under a name such as `weights.transformer`."""
    prefix = f"{name}." if name else ""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from _differences(prefix + key, before.get(key), after.get(key))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after) > 1:
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(f"{prefix}{index}", *pair)
    elif before != after:
        yield _describe(name, before, after)


def _describe(name: str, before: object, after: object) -> str:
    return f"{one_line(name, LONGEST_NAME)}: was {shown(before)}, is now {shown(after)}"


def shown(value: object) -> str:
    """A value from a file's metadata as one short line, with nothing that steers a terminal."""
    if value is None:
        return "not set"
    return one_line(json.dumps(value, ensure_ascii=False), LONGEST_VALUE)
