"""Text from a file whose encoding nobody states."""

import codecs
import io
import re
from typing import TextIO

MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # first, because it starts as UTF-16's does
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Western text has a few accents in a word. Cyrillic, Greek and East Asian code pages have nothing else.
NOT_WESTERN = re.compile(rb"[\x80-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")
CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")
CODE_FENCE = re.compile(r"(?<![^\r\n])```\w*(?![^\r\n])")  # copied with the text, from a chat or a README
END_OF_FILE = "\x1a"  # DOS tools append it


class BadLine(ValueError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def open_text(data: bytes) -> TextIO:
    """Any line ending reads as a newline."""
    if data.startswith(SPREADSHEETS):
        raise ValueError("it is a spreadsheet or an archive; save it as CSV")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding).rstrip(END_OF_FILE)
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(error.encoding, "replace"))
        raise BadLine(line, f"it is not {error.encoding.upper()}, as other lines are; save the file as UTF-8") from None
    if found := CONTROL.search(text):
        raise BadLine(
            _line_after(text[: found.start()]), f"it holds the control character {found[0]!r}, so is not text"
        )
    text = CODE_FENCE.sub("", text.replace("\ufeff", ""))  # files that were joined have a mark in the middle
    return io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")  # StringIO would take four bytes a character


def _encoding(data: bytes) -> str:
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:400:2].count(0), data[1:400:2].count(0)
    if 8 * abs(even - odd) > len(data[:400]):
        return "utf-16-be" if even > odd else "utf-16-le"
    if data.isascii() or (UTF8_LETTER.search(data) and not _only_looks_like_utf8(data)):
        return "utf-8"
    if found := NOT_WESTERN.search(data):
        line = _line_after(data[: found.start()].decode("latin-1"))
        raise BadLine(line, "it is neither UTF-8 nor Windows-1252; save the file as UTF-8")
    return "cp1252"


def _only_looks_like_utf8(data: bytes) -> bool:
    """In Windows-1252, a capital or ß before a closing quote happens to be a UTF-8 letter: “CAFÉ”."""
    try:
        data.decode()
    except UnicodeDecodeError:
        return all(re.fullmatch(rb"[\xc4-\xdf][\x85\x92-\x94\xa0\xab\xbb]", one) for one in UTF8_LETTER.findall(data))
    return False


def _line_after(text: str) -> int:
    return 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
