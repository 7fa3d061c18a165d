"""Finds the classes that installed packages add through entry points.

An entry point is named after the pipeline or model class that it is for. It is imported only when a
model has that class, so a broken package stops no model that does not need it.

A `StageSpec` names the family that the command chose, so a worker that lacks the plug-in refuses to
load.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from typing import Generic, TypeVar

from .errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True)
class Plugin(Generic[T]):
    """A class from another package, and words that name it in a message."""

    cls: type[T]
    label: str


@cache
def installed(group: str) -> EntryPoints:
    """The entry points of a group. They are read once in each process."""
    return entry_points(group=group)


def load_plugins(group: str, name: str, base: type[T]) -> list[Plugin[T]]:
    """Import every entry point of this name. Each must be a complete subclass of `base`."""
    return [_load(entry, base) for entry in installed(group).select(name=name)]


def only_plugin(plugins: list[Plugin[T]], name: str) -> type[T] | None:
    """The class of the one plug-in, or None if there is none. Several are refused."""
    if not plugins:
        return None
    if len(plugins) > 1:
        labels = " and ".join(sorted(plugin.label for plugin in plugins))
        raise CheckpointError(f"{name} is claimed by {labels}; uninstall all but one")
    return plugins[0].cls


def _load(entry: EntryPoint, base: type[T]) -> Plugin[T]:
    assert entry.dist is not None
    label = f"the plug-in {entry.dist.name} {entry.dist.version} ({entry.value})"
    try:
        cls = entry.load()
    except Exception as error:  # importing runs the package's code, which may raise anything
        raise CheckpointError(
            f"{entry.name} needs {label}, which failed to import: "
            f"{type(error).__name__}: {error}. Repair it or uninstall it"
        ) from error
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise CheckpointError(f"{label} is not a subclass of {base.__name__}")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(vars(cls)["__abstractmethods__"]))
        raise CheckpointError(f"{label} does not define {missing}")
    return Plugin(cls, label)
