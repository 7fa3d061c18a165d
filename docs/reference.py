"""Rewrites the table of request options in api.md from the code: python docs/reference.py"""

import re
from pathlib import Path

from quadtone.api.options import OPTIONS, Kind, Option

PAGE = Path(__file__).parent / "api.md"
TABLE = re.compile(r"(?m)^\| Option \| Type \| Meaning \|\n(\|.*\n)*")
TYPES = {Kind.ADAPTER: "`NAME[:WEIGHT]`"}


def _row(option: Option) -> str:
    bounds = "{} to {}".format(*(str(end).removesuffix(".0") for end in option.bounds)) if option.bounds else ""
    kind = ", ".join(
        filter(None, (TYPES.get(option.kind, option.kind.name.lower()), bounds, "repeatable" * option.repeated))
    )
    return f"| `{option.name}` | {kind} | {option.help} |\n"


def current() -> str:
    table = "| Option | Type | Meaning |\n|---|---|---|\n" + "".join(map(_row, OPTIONS.values()))
    return TABLE.sub(lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current())
