"""Reads a prompt file that is a table, such as CSV or TSV."""

import csv
import re
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from ...api.object_path import AnyPath
from ...api.options import OPTIONS
from .cells import columns, known_column, read_cells
from .rows import BadLine, UnreadRows

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ",;\t|"
ONE_COLUMN = "\x1f"  # as a delimiter; no file that gets this far holds it
# The mark that groups digits, by delimiter: semicolons are used where a comma is the decimal mark.
THOUSANDS = {",": ",", ";": "."}
SECOND_HEADER = "it is a second header, with other columns. Give the file one header"


class Header(NamedTuple):
    """The line that names a table's columns. The defaults mean that none was found."""

    known_columns: int = 0
    line: int = 0
    delimiter: str = ""


def find_header(lines: list[str]) -> Header:
    """Find the first line that has a prompt column and the most known columns."""
    best = Header()
    best_width = 0
    for line, text in enumerate(lines, 1):
        for delimiter in (ONE_COLUMN, *DELIMITERS):
            cells = next(_reader([text[:2000]], delimiter, strict=False), [])
            names = {known_column(cell) for cell in cells} - {None}
            if "prompt" not in names:
                continue
            # A tie goes to the delimiter that gives more cells, but never to a later line: further
            # down, a line that only mentions the word is a prompt.
            is_tie = line == best.line and len(names) == best.known_columns
            if len(names) > best.known_columns or (is_tie and len(cells) > best_width):
                best = Header(len(names), line, delimiter)
                best_width = len(cells)
    return best


def check_title(lines: list[str], surely_table: bool) -> None:
    """Check the lines above the header. They are skipped, so they must not be rows."""
    filled = [line for line, text in enumerate(lines, 1) if text.strip(DELIMITERS + " \n")]
    if filled and not surely_table:
        raise BadLine(
            len(lines) + 1, "it could be a header or a prompt. Reword it, or name the file .csv"
        )
    if 0 < find_header(lines).line < max(filled, default=0):
        raise BadLine(len(lines) + 1, SECOND_HEADER)


def _as_header(cells: list[str], delimiter: str, own: str) -> list[str | None] | None:
    """The columns, if this row names some and holds nothing else."""
    if not any("prompt" in cell.lower() for cell in cells):
        return None
    if delimiter == ONE_COLUMN:
        cells = re.split(f"[{DELIMITERS}]", cells[0])
    try:
        names = columns(cells, own)
    except ValueError:
        return None
    return names if "prompt" in names else None


def _settings(names: list[str | None]) -> list[str | None]:
    return [name if name in OPTIONS or name == "size" else None for name in names]


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def table_rows(file: TextIO, header: Header, folder: AnyPath, own: str) -> UnreadRows:
    """The rows below the header."""
    delimiter = header.delimiter
    reader = _reader(islice(file, header.line - 1, None), delimiter)
    line = header.line
    widths: dict[int, int] = {}  # the first line with each number of cells
    try:
        headings = [cell.strip() for cell in next(reader)]
        names = columns(headings, own)
        line += 1
        for cells in reader:
            # Files that were joined repeat their header.
            repeated_names = _as_header(cells, delimiter, own)
            if repeated_names:
                if _settings(repeated_names) != _settings(names):
                    raise ValueError(SECOND_HEADER)
            elif not _are_blank(cells):
                if _are_blank(cells[len(names) :]):  # otherwise the row is refused for that
                    widths.setdefault(len(cells), line)
                yield line, partial(_table_row, headings, names, cells, folder, delimiter)
            line = header.line + reader.line_num
    except csv.Error as error:
        advice = 'A cell that starts with " must end with one, and double any inside it'
        raise BadLine(line, f"its quotes do not pair up ({error}). {advice}") from None
    except ValueError as error:
        raise BadLine(line, str(error)) from None
    # Some programs end every row with a delimiter. In only some rows, it shows a cell split in two.
    usual = max(len(names), min(widths, default=0))
    for width, line in widths.items():
        if width > usual:
            raise BadLine(line, f"it has {width} cells, not {usual}. {_quoting_advice(delimiter)}")


def _are_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _quoting_advice(delimiter: str) -> str:
    return f"Put quotes around a cell that has {delimiter!r}"


def _table_row(
    headings: list[str], names: list[str | None], cells: list[str], folder: AnyPath, delimiter: str
) -> dict[str, Any]:
    for index, cell in enumerate(map(str.strip, cells)):
        is_row_number = index == 0 and cell.isdigit()  # as pandas and R write them
        has_heading = index < len(headings) and headings[index]
        if cell and not has_heading and not is_row_number:
            raise ValueError(
                f"{cell[:60]!r} is in a column with no name. {_quoting_advice(delimiter)}"
            )
    return read_cells(zip(names, cells, strict=False), folder, THOUSANDS.get(delimiter, ""))
