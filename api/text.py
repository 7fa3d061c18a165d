"""Text from a file whose encoding nobody states."""

import json
import logging
import re

from bs4.dammit import UnicodeDammit

from .object_path import AnyPath, ObjectPath

log = logging.getLogger(__name__)

CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1b-\x1f]")  # but not 1a, which DOS tools end a file with
PIECE = 1 << 16
ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class NotText(ValueError):
    pass


def read_text(path: AnyPath, limit: int, encoding: str | None = None) -> str:
    """Read a file, without byte-order marks. A guessed encoding is logged, unless it is UTF-8."""
    data = _read_bytes(path, limit)
    if data.startswith(ARCHIVES):
        raise NotText("it is not text, but a spreadsheet or an archive")
    encoding = encoding or _guess(data, path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(
            f"--encoding '{encoding}' is not a text encoding, such as utf-8 or cp1251"
        ) from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not {encoding}: byte {error.start} is {data[error.start]:#04x}. "
            "Name its encoding with --encoding"
        ) from None
    # Files that were joined have a mark in the middle.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _read_bytes(path: AnyPath, limit: int) -> bytes:
    """Read in pieces, because one read would reserve the whole limit, and a pipe has no size."""
    if isinstance(path, ObjectPath):
        return path.read_input(limit)
    pieces = []
    size = 0
    with path.open("rb") as file:
        while piece := file.read(PIECE):
            pieces.append(piece)
            size += len(piece)
            if size > limit:
                raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
    return b"".join(pieces)


def _guess(data: bytes, path: AnyPath) -> str:
    """The form of Unicode that the first bytes show, if it fits, and otherwise Windows-1252."""
    in_order = [json.detect_encoding(data), "cp1252"]
    encoding = UnicodeDammit(data, user_encodings=in_order).original_encoding or "utf-8"
    if encoding != "utf-8":
        log.warning("%s is read as %s. If that is wrong, pass --encoding", path, encoding)
    return encoding
