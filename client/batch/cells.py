"""The columns of a prompt file, and their values as people and spreadsheets write them."""

import difflib
import math
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, TypeGuard

from ...api.object_path import AnyPath, ObjectPath
from ...api.object_store import StoreError, is_object_url
from ...api.options import FILE_KINDS, FILES, OPTIONS, SWITCHES, Kind
from ...api.step_cache import NO_CACHE
from ...api.switches import read_switch
from ...api.text import CONTROL

_NAMES = [*(name for name, option in OPTIONS.items() if option.column), "size"]
COLUMNS = {name.replace("_", ""): name for name in _NAMES}
OWN = "#"  # a column whose name starts with this is the user's own
UNKNOWN_SHOWN = 20
LONGEST_NUMBER = 64
NOTHING = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null"})
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NUM|NULL|SPILL|ERROR|DIV/0)!)")
# A whole number with its digits in groups, such as 1,234,567 or 1.234,00.
GROUPED_DIGITS = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[.,'’\s])\d{3}(?P<more>(?P=mark)\d{3})*(?P<zeros>[.,]0{1,2})?"
)


def known_column(heading: str) -> str | None:
    """The option that a heading names, whatever its case, spaces and punctuation."""
    if heading.strip().startswith(OWN):
        return None
    return COLUMNS.get(re.sub(r"[\W_]", "", heading.lower()))


def columns(headings: Iterable[str], own: str = "") -> list[str | None]:
    """Name each column: by its option, by # and its heading if it is the user's own, or None.

    None is for a column with no heading. `own` is a heading that is the user's even without the #.
    """
    names: list[str | None] = []
    unknown = []
    for heading in map(str.strip, headings):
        name = known_column(heading)
        if name:
            if name in names:
                raise ValueError(f"{name} is given twice")
            names.append(name)
        elif not heading:
            names.append(None)
        elif heading.startswith(OWN) or heading.casefold() == own.casefold():
            names.append(OWN + heading.removeprefix(OWN).strip())
        else:
            unknown.append(heading[:60])
    if unknown:
        noun = "column" if len(unknown) == 1 else "columns"
        listed = ", ".join(_unknown_column(heading) for heading in unknown[:UNKNOWN_SHOWN])
        if len(unknown) > UNKNOWN_SHOWN:
            listed += f" and {len(unknown) - UNKNOWN_SHOWN} more"
        advice = f"Start a column's name with {OWN} to keep it as your own"
        raise ValueError(f"unknown {noun} {listed}. {advice}")
    return names


def _unknown_column(heading: str) -> str:
    """Quote a heading, and suggest the column that it is a slip for, or a word of."""
    word = heading.lower()
    alike = [name for name in _NAMES if name[0] == word[0] and abs(len(name) - len(word)) <= 1]
    nearest = difflib.get_close_matches(word, alike, 1, 0.8)
    if not nearest:
        nearest = [name for name in _NAMES if word in name.split("_")]
    if not nearest:
        return repr(heading)
    return f"{heading!r} (did you mean '{nearest[0]}'?)"


def parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX×*]\s*(\d{1,9})\s*", text)
    if not match:
        raise ValueError(f"size {text[:60]!r} is not WIDTHxHEIGHT, such as 1024x768")
    return int(match[1]), int(match[2])


def read_cells(
    cells: Iterable[tuple[str | None, Any]], folder: AnyPath, thousands: str = ""
) -> dict[str, Any]:
    """Read one row as the client's keywords, with any of the user's own cells under `OWN`.

    `thousands` is the mark that this file's kind would group digits with, if known.
    """
    options: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for name, value in cells:
        if name is None or value is None:
            continue
        if name.startswith(OWN):
            own[name.removeprefix(OWN)] = value.strip() if isinstance(value, str) else value
            continue
        text = _cell_text(name, value)
        if _is_given(name, text):
            options[name] = _value(name, text, folder, thousands)
    if "size" in options:
        for name, side in zip(("width", "height"), options.pop("size"), strict=True):
            if options.setdefault(name, side) != side:
                raise ValueError(f"size and {name} disagree; give one of them")
    if options and "prompt" not in options:
        raise ValueError("the prompt is empty")
    own = {name: value for name, value in own.items() if value != ""}
    if options and own:
        options[OWN] = own
    return options


def _is_given(name: str, text: str) -> bool:
    """Whether a cell holds a value, and not one of the ways of leaving it empty."""
    if name == "prompt":
        return bool(text)
    if name == "cache" and text.lower() == NO_CACHE:
        return True
    return text.lower() not in NOTHING


def _cell_text(name: str, value: object) -> str:
    """Write a JSON value as a table's cell would hold it."""
    if name == "use_lora" and isinstance(value, dict):
        value = " ".join(f"{adapter}:{weight}" for adapter, weight in value.items())
    elif name == "use_lora" and isinstance(value, list):
        value = " ".join(str(item) for item in value)
    elif name in FILES and OPTIONS[name].repeated and _is_list_of_text(value):
        value = "\n".join(value)
    elif name in SWITCHES and isinstance(value, bool):
        value = str(value)
    if isinstance(value, bool | list | dict):
        raise ValueError(f"{name} cannot be {value!r:.60}")
    return str(value).strip()


def _is_list_of_text(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _value(name: str, text: str, folder: AnyPath, thousands: str) -> Any:
    if name == "size":
        return parse_size(text)
    kind = OPTIONS[name].kind
    if kind in (Kind.TEXT, Kind.NAME):
        return _prompt(name, text)
    if kind is Kind.SWITCH:
        return read_switch(name, text)
    if kind is Kind.ADAPTER:
        return _adapters(text)
    if kind in FILE_KINDS and OPTIONS[name].repeated:
        return _files(name, text, folder)
    if kind in FILE_KINDS:
        return _file(name, text, folder)
    if len(text) > LONGEST_NUMBER:
        raise ValueError(f"{name} {text[:20]!r}… is not a number")
    if kind is Kind.NUMBER:
        return _real(name, text)
    return _whole(name, text, thousands)


def _adapters(text: str) -> tuple[str, ...]:
    """Split a list of NAME[:WEIGHT], in which a weight may have a decimal comma."""
    text = text.replace(": ", ":")
    text = re.sub(r":([+-]?\d+),(\d+)(?![^\s,;|])", r":\1.\2", text)
    return tuple(re.findall(r"[^\s,;|]+", text))


def _find(text: str, folder: AnyPath) -> AnyPath | None:
    """The file that a cell names, also if it was written with Windows' backslashes."""
    for path in _candidates(text, folder):
        if isinstance(path, ObjectPath):
            if path.input_size() is not None:
                return path
        elif os.path.isfile(path):
            return path
    return None


def _candidates(text: str, folder: AnyPath) -> list[AnyPath]:
    """The paths that a cell may mean. A prompt file in a bucket cannot name a local file."""
    if is_object_url(text):
        try:
            return [ObjectPath.parse(text)]
        except StoreError:  # the cell may hold several URLs
            return []
    with_slashes = folder / text.replace("\\", "/")
    if isinstance(folder, ObjectPath):
        return [folder / text, with_slashes]
    return [folder / os.path.expanduser(text), with_slashes]


def _file(name: str, text: str, folder: AnyPath) -> AnyPath:
    path = _find(text, folder)
    if path:
        return path
    if is_object_url(text):
        try:
            url = ObjectPath.parse(text)
        except StoreError as error:  # the cell is not quoted, since it may hold a secret
            raise ValueError(f"{name}: {error}") from None
        raise ValueError(f"{name} {str(url)[:300]!r} does not exist")
    raise ValueError(
        f"{name} {text[:300]!r} is not a file; a relative path starts from {folder.absolute()}"
    )


def _files(name: str, text: str, folder: AnyPath) -> tuple[AnyPath, ...]:
    """The files in a cell: one a line, or separated by a `;` or `|` that is not part of a name."""
    paths = []
    for line in text.splitlines():
        parts = [line] if _find(line, folder) else re.split("[;|]", line)
        for part in parts:
            if part.strip():
                paths.append(_file(name, part.strip(), folder))
    return tuple(paths)


def _prompt(name: str, text: str) -> str:
    if SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"{name} '{text}' is a spreadsheet's error; format the column as text")
    found = CONTROL.search(text)  # JSON can hold one as an escape
    if found:
        raise ValueError(f"{name} holds the control character {found[0]!r}")
    if "\ufffd" in text:
        raise ValueError(
            f"{name} holds U+FFFD, where a program lost a letter; save the original again as UTF-8"
        )
    # Text that looks the same should give the same tokens, whichever program saved it.
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _real(name: str, text: str) -> float:
    # No setting goes above 1000, so this is the only number whose comma could be either kind.
    if text == "1,000":
        raise ValueError(f"{name} '{text}' could be 1 or 1000; write one of those")
    plain = text.replace(",", ".")
    is_number = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", plain)
    if not is_number or not math.isfinite(float(plain)):
        raise ValueError(f"{name} {text!r} is not a number from 0 up")
    return float(plain)


def _whole(name: str, text: str, thousands: str) -> int:
    grouped = GROUPED_DIGITS.fullmatch(text)
    if grouped:
        digits = re.sub(r"\D", "", text.removesuffix(grouped["zeros"] or ""))
        might_be_decimal = grouped["mark"] in ".," and not grouped["more"] and not grouped["zeros"]
        if might_be_decimal and (grouped["mark"] != thousands or text.endswith("000")):
            raise ValueError(
                f"{name} '{text}' could be {digits} or a decimal; write it with digits alone"
            )
        return int(digits)
    plain = re.fullmatch(r"\+?(\d{1,20})([.,]0*)?", text)
    if plain and not (plain[2] and int(plain[1]) >= 2**53):  # from there on, a float is rounded
        return int(plain[1])
    if plain or re.fullmatch(r"[\d.,]+[eE]\+?\d+", text):
        raise ValueError(
            f"{name} '{text}' may have lost digits in a spreadsheet; format the column as text"
        )
    raise ValueError(f"{name} {text!r} is not a whole number from 0 up")
