"""The id that a caller gives its request in `x-request-id`. The server's own id stays beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

REQUEST_ID_HEADER = "x-request-id"
SERVER_ID_HEADER = "x-quadtone-request-id"
LONGEST_CALLER_ID = 200  # characters

_caller_id: ContextVar[str] = ContextVar("caller_id", default="")


def clean_caller_id(text: str) -> str:
    """Return a caller's id as one short line of ASCII, which any header or log can hold."""
    characters = []
    for character in text[:LONGEST_CALLER_ID]:
        if character.isascii() and character.isprintable():
            characters.append(character)
        else:
            characters.append(character.encode("unicode_escape").decode())
    return "".join(characters)[:LONGEST_CALLER_ID].strip()


def id_headers(server_id: str | None, caller_id: str) -> dict[str, str]:
    """The headers that name a request in its response. Either id finds it in the log."""
    headers = {}
    if server_id:
        headers[REQUEST_ID_HEADER] = server_id
        headers[SERVER_ID_HEADER] = server_id
    if caller_id:
        headers[REQUEST_ID_HEADER] = caller_id
    return headers


def current_caller_id() -> str:
    """The caller's id of the request that this asyncio task works on. It is empty if none."""
    return _caller_id.get()


@contextmanager
def using_caller_id(caller_id: str) -> Iterator[None]:
    """Make a caller's id the current one, in this block and in the tasks that the block starts."""
    token = _caller_id.set(caller_id)
    try:
        yield
    finally:
        _caller_id.reset(token)
