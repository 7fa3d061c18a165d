"""Writes a picture with its notes, which are the JSON that says what made it.

Clients use this too, so it needs only Pillow.
"""

import hashlib
import io
import json
from collections.abc import Mapping

from PIL import Image, PngImagePlugin

from .options import OPTIONS, Kind

PROMPTS = ("revised_prompt", *(name for name, row in OPTIONS.items() if row.kind is Kind.TEXT))
QUALITY = 95
EXIF_DESCRIPTION = 0x010E
JPEG_SEGMENT = 65_000  # bytes that one holds, less its headers
MAX_PROFILE_BYTES = 255 * JPEG_SEGMENT  # a JPEG file holds no larger colour profile

# Pillow's own limit is 1 MiB, which the profile of a calibrated display can exceed. It applies to
# uploads, and to the repaints that a client opens, which keep their picture's profile.
PngImagePlugin.MAX_TEXT_CHUNK = MAX_PROFILE_BYTES


def picture_file(picture: Image.Image, format: str, notes: str, quality: int = QUALITY) -> bytes:
    """Encode a picture as png, webp or jpeg, with its colour profile if it has one."""
    file = io.BytesIO()
    profile = picture.info.get("icc_profile")
    if format == "png":
        text = PngImagePlugin.PngInfo()
        if notes:
            text.add_text("quadtone", notes)
        picture.save(file, "PNG", pnginfo=text, compress_level=3, icc_profile=profile)
    elif format == "webp":
        picture.save(file, "WEBP", quality=quality, exif=_exif(notes), icc_profile=profile)
    else:
        description, comment = _fit_jpeg(notes)
        opaque = on_white(picture)
        opaque.save(
            file,
            "JPEG",
            quality=quality,
            exif=_exif(description),
            comment=comment,
            icc_profile=profile,
        )
    return file.getvalue()


def without_prompts(notes: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in notes.items() if name not in PROMPTS}


def on_white(picture: Image.Image) -> Image.Image:
    if picture.mode != "RGBA":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def _exif(description: str) -> bytes:
    if not description:
        return b""
    exif = Image.Exif()
    exif[EXIF_DESCRIPTION] = description
    return exif.tobytes()


def _fit_jpeg(notes: str) -> tuple[str, bytes]:
    """Divide the notes between a JPEG's EXIF description and its comment.

    EXIF is ASCII, where a Chinese letter takes six bytes. If that is too long, the prompts go only
    in the comment, which is UTF-8. Hundreds of LoRAs fit in neither, and get one digest in all.
    """
    if len(notes) <= JPEG_SEGMENT:
        return notes, b""
    values = json.loads(notes)
    if len(json.dumps(without_prompts(values))) > JPEG_SEGMENT:
        loras = json.dumps(values.pop("loras", []))
        values["loras_sha256"] = hashlib.sha256(loras.encode()).hexdigest()
    comment = json.dumps(values, ensure_ascii=False).encode()
    if len(comment) > JPEG_SEGMENT:
        comment = b""
    return json.dumps(without_prompts(values)), comment
