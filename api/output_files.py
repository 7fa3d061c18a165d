"""Reads an output file: its format, its metadata, and whether it is signed.

The file may come from anyone. Clients use this too, so it needs only Pillow.
"""

import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from .options import STILL_FORMATS
from .picture_files import EXIF_DESCRIPTION

METADATA_VERSION = 2
MAX_METADATA_BYTES = 4 << 20
# The type of the JUMBF box that holds C2PA manifests, in every format.
C2PA_BOX = b"jumdc2pa" + bytes.fromhex("00110010800000aa00389b71")


@dataclass(frozen=True)
class OutputFile:
    """A picture, a video or a safetensors file, with its metadata."""

    data: bytes
    format: str
    metadata: dict[str, Any]  # empty if it has none

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises ValueError, whose message continues a sentence that begins with a file's name."""
        format = _format_of(data)
        try:
            metadata = _read_metadata(data, format)
        except Exception as error:  # Pillow raises many kinds for a damaged file
            raise ValueError("is damaged, or has metadata that Quadtone did not write") from error
        if not isinstance(metadata, dict) or "format_version" not in metadata:
            return cls(data, format, {})
        if metadata["format_version"] not in range(1, METADATA_VERSION + 1):
            raise ValueError("has metadata of an unknown version; upgrade Quadtone to read it")
        return cls(data, format, metadata)

    @property
    def is_signed(self) -> bool:
        return is_signed(self.data)

    def has_content_of(self, other: "OutputFile") -> bool:
        """Whether two files of one format have equal pixels and sound, whatever their metadata."""
        if self.format in STILL_FORMATS:
            return _have_equal_pixels(self.data, other.data)
        return _content_digest(self) == _content_digest(other)


def is_signed(data: bytes) -> bool:
    """Whether a file has C2PA content credentials. They are not validated."""
    return C2PA_BOX in data


def _format_of(data: bytes) -> str:
    if data.startswith(b"\x89PNG"):
        return "png"
    if data.startswith(b"\xff\xd8\xff"):
        return "jpeg"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    if data[4:8] == b"ftyp":
        return "mp4"
    if data[8:9] == b"{":
        return "safetensors"
    raise ValueError("is not a PNG, JPEG, WebP, MP4 or safetensors file")


def _read_metadata(data: bytes, format: str) -> object:
    if format == "mp4":
        text = _mp4_comment(data)
    elif format == "safetensors":
        header = _parse_json(data[8 : _safetensors_data_offset(data)])
        text = header.get("__metadata__", {}).get("quadtone", "")
    else:
        text = _picture_text(data)
    if not text.startswith("{"):
        return None
    return _parse_json(text)


def _parse_json(text: str | bytes) -> Any:
    if len(text) > MAX_METADATA_BYTES:
        raise ValueError("the metadata is too large")
    return json.loads(text)


def _open_picture(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=STILL_FORMATS)


def _picture_text(data: bytes) -> str:
    picture = _open_picture(data)
    if picture.format == "PNG":
        return picture.info.get("quadtone", "")
    comment = picture.info.get("comment", b"")
    if comment.startswith(b"{"):  # it has the prompts that were too long for the EXIF description
        return comment.decode()
    return picture.getexif().get(EXIF_DESCRIPTION, "")


def _have_equal_pixels(first_file: bytes, second_file: bytes) -> bool:
    first = _open_picture(first_file)
    second = _open_picture(second_file)
    if (first.size, first.mode) != (second.size, second.mode):
        return False
    try:
        return first.tobytes() == second.tobytes()
    except (OSError, SyntaxError):  # one of them is damaged
        return False


def _content_digest(file: OutputFile) -> bytes:
    """A digest of an MP4's encoded frames and sound, or of a safetensors file's tensors."""
    data = memoryview(file.data)
    if file.format == "mp4":
        return hashlib.sha256(_mp4_box(data, b"mdat")).digest()
    return hashlib.sha256(data[_safetensors_data_offset(file.data) :]).digest()


def _safetensors_data_offset(data: bytes) -> int:
    return 8 + int.from_bytes(data[:8], "little")


def _mp4_comment(data: bytes) -> str:
    box = memoryview(data)
    for kind in (b"moov", b"udta", b"meta"):
        box = _mp4_box(box, kind)
    box = box[4:]  # its version and flags
    for kind in (b"ilst", b"\xa9cmt", b"data"):
        box = _mp4_box(box, kind)
    return bytes(box[8:]).decode()  # after its type and locale


def _mp4_box(boxes: memoryview, kind: bytes) -> memoryview:
    """The contents of the first box of a kind. They are empty if there is no such box."""
    while len(boxes) >= 8:
        size = int.from_bytes(boxes[:4], "big")
        header_size = 8
        if size == 1:  # the real size follows, in 64 bits
            size = int.from_bytes(boxes[8:16], "big")
            header_size = 16
        if size < header_size:
            break
        if boxes[4:8] == kind:
            return boxes[header_size:size]
        boxes = boxes[size:]
    return memoryview(b"")
