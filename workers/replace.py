"""Changes a stock model, or a library, for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(target: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Inside, this one object has another method of that name."""
    before = vars(target).get(name)
    setattr(target, name, method)
    try:
        yield
    finally:
        if before is None:
            delattr(target, name)
        else:
            setattr(target, name, before)
