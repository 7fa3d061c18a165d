"""Rewrites the tables of request options and of settings' flags in api.md from the code: python docs/reference.py"""

import re
from pathlib import Path

from quadtone.api.config import flagged_settings
from quadtone.api.options import OPTIONS, Kind, Option

PAGE = Path(__file__).parent / "api.md"
TYPES = {Kind.ADAPTER: "`NAME[:WEIGHT]`"}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(option: Option) -> str:
    bounds = "{} to {}".format(*(str(end).removesuffix(".0") for end in option.bounds)) if option.bounds else ""
    kind = ", ".join(
        filter(None, (TYPES.get(option.kind, option.kind.name.lower()), bounds, "repeatable" * option.repeated))
    )
    flag = f"`{_flag(option.name)}`" if option.flag else ""
    return f"| `{option.name}` | {flag} | {kind} | {option.help} |\n"


def _settings(group: str) -> list[str]:
    return [
        f"| `{name}` | `{' '.join(filter(None, [_flag(name), flag.metavar]))}` | {flag.help} |\n"
        for name, (flag, _) in flagged_settings().items()
        if flag.group == group
    ]


def current() -> str:
    page = PAGE.read_text()
    for heading, rows in {
        "| Option | Flag | Type | Meaning |": map(_option, OPTIONS.values()),
        "| Model key | Flag | Meaning |": _settings("model"),
        "| Server key | Flag | Meaning |": _settings("server"),
    }.items():
        before, after = re.split(rf"(?m)^{re.escape(heading)}\n(?:\|.*\n)*", page)
        page = f"{before}{heading}\n{re.sub(r'[^|]+', '---', heading)}\n{''.join(rows)}{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(current())
