"""File names from a column of the prompt file."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...api.object_path import AnyPath
from ..result import numbered
from .cells import OWN, known_column
from .rows import BadLine, Problems, Row

LONGEST = 200  # bytes; file systems allow 255, and the index and the extension follow


def file_stem(text: str) -> str:
    """Keep letters, digits, `_`, `-` and inner dots.

    The result cannot lead to another folder, be hidden, or look like a flag.
    """
    safe = re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", text))
    return safe.encode()[:LONGEST].decode(errors="ignore").strip("._-")


def names_from(
    column: str, rows: Sequence[Row], defaults: Mapping[str, Any], path: AnyPath
) -> list[str]:
    """Give each row a file stem from a column.

    Two rows that would write one file are refused, even if only on a disk that ignores case.
    """
    problems = Problems(path)
    line_of_file: dict[str, int] = {}
    stems = []
    wanted = known_column(column) or column.removeprefix(OWN).strip().casefold()
    for row in rows:
        options = {**defaults, **row.options}
        own_cells = {key.casefold(): value for key, value in (row.extra or {}).items()}
        cells = {**own_cells, **options, "prompt": row.prompt}
        stem = file_stem(str(cells.get(wanted, "")))
        stems.append(stem)
        if not stem:
            cause = f"it has nothing in the column {column!r} to name its file by"
            problems.add(BadLine(row.line, cause))
            continue
        outputs = numbered(Path(f"{stem}.png"), min(options.get("count", 1), 256))
        files = [str(name).casefold() for name in (stem, *outputs)]
        clashes = [line_of_file[name] for name in files if name in line_of_file]
        if clashes:
            cause = f"its file would be named {stem}, as that of line {clashes[0]} is"
            problems.add(BadLine(row.line, cause))
        line_of_file.update(dict.fromkeys(files, row.line))
    problems.raise_any()
    return stems
