"""The rows of the tables of fields in http.md. docs/reference.py writes them."""

from collections.abc import Iterable, Iterator

from quadtone.api.options import OPTIONS
from quadtone.gateway.http.fields import ALIASES, NESTED, SpecialFields
from quadtone.gateway.http.foreign_fields import IGNORED, UNSUPPORTED

Row = list[str]


def alias_rows() -> Iterator[Row]:
    for option in OPTIONS:
        aliases = [alias for alias, name in ALIASES.items() if name == option]
        if aliases:
            yield [_listed([option]), _listed(aliases)]


def special_rows() -> Iterator[Row]:
    for name, field in SpecialFields.model_fields.items():
        yield [_listed([name]), field.description or ""]


def refused_rows() -> Iterator[Row]:
    for group in UNSUPPORTED:
        yield [_listed(group.names), _listed(group.accepted), f"{group.reason}."]


def other_rows() -> Iterator[Row]:
    yield [_listed(NESTED), "Each is an object that holds more fields."]
    yield [_listed(IGNORED), "They have no effect."]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


TABLES = {
    "| Option | Other names |": alias_rows,
    "| Field | Meaning |": special_rows,
    "| Refused field | Accepted values | Reason |": refused_rows,
    "| Other fields | Effect |": other_rows,
}
