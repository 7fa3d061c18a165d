"""Reads a prompt file that is JSON Lines, or one JSON array."""

import json
import re
from functools import partial
from typing import Any

from ...api.object_path import AnyPath
from .cells import columns, read_cells
from .rows import BadLine, UnreadRows

DEEPEST = 16  # of a cell
BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")  # so that one JSON array reads as well


class _Pairs(list[tuple[str, Any]]):
    """A JSON object that keeps a key given twice."""


def json_rows(text: str, folder: AnyPath, own: str) -> UnreadRows:
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs, parse_constant=_parse_constant)
    line = 1
    start = 0
    end = 0
    while True:
        gap = BETWEEN_OBJECTS.match(text, end)
        if not gap or gap.end() == len(text):
            return
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadLine(line, f"it is not JSON: {error}") from None
        yield line, partial(_json_row, value, folder, own)


def _parse_constant(word: str) -> str | None:
    """Python writes NaN for a table's empty cell."""
    return None if word == "NaN" else word


def _plain(value: object, room: int = DEEPEST) -> object:
    """Turn every `_Pairs` in a value into a dict."""
    if not isinstance(value, list):
        return value
    if not room:
        raise ValueError(f"it is nested deeper than the limit of {DEEPEST}")
    if isinstance(value, _Pairs):
        return {key: _plain(item, room - 1) for key, item in value}
    return [_plain(item, room - 1) for item in value]


def _json_row(value: object, folder: AnyPath, own: str) -> dict[str, Any]:
    if isinstance(value, str):
        return read_cells([("prompt", value)], folder)
    if not isinstance(value, _Pairs):
        raise ValueError(f'{value!r:.60} is not an object such as {{"prompt": "a heron"}}')
    names = columns([key for key, _ in value], own)
    items = [_plain(item) for _, item in value]
    cells = list(zip(names, items, strict=True))
    options = read_cells(cells, folder)
    # A single space is the usual way to turn on Qwen-Image's guidance.
    if options and ("negative_prompt", " ") in cells:
        options["negative_prompt"] = " "
    if not options and any(item for _, item in value):
        raise ValueError("the prompt is empty")
    return options
