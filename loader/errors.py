"""The error that the loader raises for anything that it cannot load exactly."""

from collections.abc import Iterable


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded exactly as it was asked for."""


class AdapterTooLarge(CheckpointError):
    """An adapter takes more memory once it is loaded than it was given."""


class HubUnavailable(CheckpointError, ConnectionError):
    """The hub is busy, down or out of reach. The input may be right, and a later try may work."""


def listing(names: Iterable[str], most: int = 8) -> str:
    """The first few names in order, for a message, with a count of the rest."""
    ordered = sorted(names)
    text = ", ".join(ordered[:most])
    if len(ordered) > most:
        text += f" and {len(ordered) - most} more"
    return text
