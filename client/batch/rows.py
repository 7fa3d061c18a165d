"""The rows of a prompt file, and the faults that are found in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...api.logs import one_line
from ...api.object_path import AnyPath

PROBLEMS_SHOWN = 10

# Each row's line number, and a function that reads the row. Reading is deferred so that one bad
# row does not hide the next.
UnreadRows = Iterator[tuple[int, Callable[[], dict[str, Any]]]]


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {one_line(cause, 600)}")  # it may quote a cell


class PromptFileError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Row:
    """One request of a prompt file."""

    line: int
    prompt: str
    settings: tuple[tuple[str, Any], ...] = ()
    extra: dict[str, Any] | None = None  # the user's own cells

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.settings)

    @property
    def model(self) -> str:
        """The text of its `model` cell, which is empty if it has none."""
        return self.options.get("model", "")


class Problems:
    """Gathers a file's faults, so that one run names them all."""

    def __init__(self, path: AnyPath) -> None:
        self._path = path
        self._count = 0
        self._shown: list[str] = []

    def add(self, error: ValueError) -> None:
        self._count += 1
        if self._count <= PROBLEMS_SHOWN:
            self._shown.append(f"{self._path}: {error}")

    def raise_any(self) -> None:
        if self._count > PROBLEMS_SHOWN:
            self._shown.append(f"and {self._count - PROBLEMS_SHOWN} more")
        if self._count:
            raise PromptFileError("\n".join(self._shown))
