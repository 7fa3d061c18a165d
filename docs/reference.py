"""Rewrites the generated tables in api.md and models.md from the code: python docs/reference.py"""

import re
import runpy
from collections.abc import Iterable
from pathlib import Path

from quadtone.api.config import flagged_settings
from quadtone.api.options import OPTIONS, Kind, Option

PAGE = Path(__file__).parent / "api.md"
TYPES = {Kind.ADAPTER: "`NAME[:WEIGHT]`", Kind.SWITCH: "true or false"}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(option: Option) -> str:
    bounds = ""
    if option.bounds:
        bounds = " to ".join(str(end).removesuffix(".0") for end in option.bounds)
    kind = ", ".join(
        filter(
            None,
            (
                TYPES.get(option.kind, option.kind.name.lower()),
                bounds,
                "repeatable" * option.repeated,
            ),
        )
    )
    flag = f"`{_flag(option.name)}`" if option.flag else ""
    if option.kind is Kind.SWITCH:
        flag += f", `{_flag('no_' + option.name)}`"
    return f"| `{option.name}` | {flag} | {kind} | {option.help} |\n"


def _settings(group: str) -> list[str]:
    return [
        f"| `{name}` | `{' '.join(filter(None, [_flag(name), flag.metavar]))}` | {flag.help} |\n"
        for name, (flag, _) in flagged_settings().items()
        if flag.group == group
    ]


def _with_table(page: str, heading: str, rows: Iterable[str]) -> str:
    before, after = re.split(rf"(?m)^{re.escape(heading)}\n(?:\|.*\n)*", page)
    return f"{before}{heading}\n{re.sub(r'[^|]+', '---', heading)}\n{''.join(rows)}{after}"


def current() -> str:
    """What api.md should hold."""
    page = PAGE.read_text()
    page = _with_table(page, "| Option | Flag | Type | Meaning |", map(_option, OPTIONS.values()))
    page = _with_table(page, "| Model key | Flag | Meaning |", _settings("model"))
    return _with_table(page, "| Server key | Flag | Meaning |", _settings("server"))


if __name__ == "__main__":
    PAGE.write_text(current())
    runpy.run_path(str(Path(__file__).parent / "model_tables.py"), run_name="__main__")
