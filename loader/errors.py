"""The error that the loader raises for anything that it cannot load exactly."""

from collections.abc import Iterable


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded exactly as it was asked for."""


class HubUnavailable(CheckpointError, ConnectionError):
    """The hub is busy, down or out of reach. The input may be right, and a later try may work."""


def listing(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest
