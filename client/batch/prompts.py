"""Reads a prompt file: plain text, JSON Lines, or a table."""

import io
import re
from functools import partial
from itertools import islice
from typing import Any, TextIO

from ...api.object_path import AnyPath
from ...api.object_store import StoreError
from ...api.options import FILES
from ...api.text import CONTROL, NotText, read_text
from ..exchange import build_request
from .cells import OWN, known_column, read_cells
from .json_rows import json_rows
from .rows import BadLine, Problems, PromptFileError, Row, UnreadRows
from .tables import check_title, find_header, table_rows

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
LARGEST_FILE = 256 << 20
LONGEST_ROW = 1 << 20  # characters; all of it goes into the manifest
HEADER_WITHIN = 50  # lines
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# These are copied with the text, from a chat or a README.
CODE_FENCE = re.compile(r"(?<![^\r\n])```\w*(?![^\r\n])")

Setting = tuple[str, Any]


def read_prompts(path: AnyPath, encoding: str | None = None, own: str = "") -> list[Row]:
    """Read every row, or raise an error that names the lines at fault.

    `own` is a column to keep as the user's own, although it has no #.
    """
    rows = []
    problems = Problems(path)
    interned: dict[Setting, Setting] = {}
    try:
        file = _open_lines(read_text(path, LARGEST_FILE, encoding))
        for line, read in _unread_rows(path, file, own):
            try:
                options = read()
                if options:
                    rows.append(_make_row(line, options, interned))
            except StoreError:  # the fault is the bucket's, and not the row's
                raise
            except ValueError as error:
                problems.add(BadLine(line, str(error)))
    except StoreError:
        raise
    except OSError as error:
        raise PromptFileError(f"cannot read {path}: {error.strerror}") from None
    except NotText as error:
        raise PromptFileError(f"{path}: {error}; save it as CSV") from None
    except ValueError as error:
        problems.add(error)
    problems.raise_any()
    if not rows:
        raise PromptFileError(f"{path} holds no prompts")
    return rows


def _make_row(line: int, options: dict[str, Any], interned: dict[Setting, Setting]) -> Row:
    """Check a row's options. Most columns have few values, so rows share them in `interned`."""
    if len(repr(options)) > LONGEST_ROW:
        raise ValueError(f"it is longer than the limit of {LONGEST_ROW:,} characters")
    prompt = options.pop("prompt")
    extra = options.pop(OWN, None)
    # This raises for a value that its field cannot hold.
    build_request(prompt, {name: value for name, value in options.items() if name not in FILES})
    settings = []
    for name, value in options.items():
        setting = (name, value)
        if name != "seed":
            setting = interned.setdefault(setting, setting)
        settings.append(setting)
    return Row(line, prompt, tuple(settings), extra)


def _open_lines(text: str) -> TextIO:
    """Open text as a file in which any line ending reads as a newline."""
    found = CONTROL.search(text)
    if found:
        line = len(re.split("\r\n|\r|\n", text[: found.start()]))
        raise BadLine(line, f"it holds the control character {found[0]!r}, so is not text")
    # StringIO would take four bytes a character.
    return io.TextIOWrapper(io.BytesIO(CODE_FENCE.sub("", text).encode()), "utf-8")


def _unread_rows(path: AnyPath, file: TextIO, own: str) -> UnreadRows:
    """Tell the kind of file from its name and its first lines, and split it into rows."""
    suffix = path.suffix.lower()
    top = list(islice(file, HEADER_WITHIN))
    file.seek(0)
    if suffix in JSON_SUFFIXES or JSON_START.match("".join(top)):
        return json_rows(file.read(), path.parent, own)

    header = find_header(top)
    # Excel's "Unicode Text" is a table named .txt.
    surely_table = suffix in TABLE_SUFFIXES or header.delimiter == "\t"
    if header.known_columns > 1 or (header.known_columns and surely_table):
        check_title(top[: header.line - 1], surely_table)
        return table_rows(file, header, path.parent, own)

    first = next((line.strip() for line in top if line.strip()), "")
    has_headings = "\t" in first and any(known_column(cell) for cell in first.split("\t"))
    if first and (suffix in TABLE_SUFFIXES or has_headings):
        advice = "Add one, or give only prompts, in a .txt file"
        raise BadLine(1, f"no header with a 'prompt' column was found. {advice}")
    if known_column(first) == "prompt":
        advice = "Delete the line, or name the file .csv"
        raise BadLine(header.line, f"'{first}' could be a header or a prompt. {advice}")
    return _text_rows(file, path.parent)


def _text_rows(file: TextIO, folder: AnyPath) -> UnreadRows:
    for line, text in enumerate(file, 1):
        yield line, partial(read_cells, [("prompt", text)], folder)
