"""Reads the pictures that people upload. Light to import: no torch."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_BYTES = 32 << 20
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF")
MAX_ASPECT = 32  # models enlarge a picture by its shorter side before they crop it, so a sliver would take gigabytes
DAMAGE = (OSError, ValueError, SyntaxError, TypeError, struct.error)


class BadPicture(ValueError):
    """The message continues a sentence that starts with the picture's name."""


def open_picture(data: bytes) -> Image.Image:
    """Decoded, and turned the way that a viewer would show it."""
    if len(data) > MAX_BYTES:
        raise BadPicture(f"has {len(data)} bytes; the limit is {MAX_BYTES}")
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        picture.load()
    except Image.DecompressionBombError:
        raise BadPicture(f"has more than {MAX_PIXELS} pixels") from None
    except DAMAGE as error:
        raise BadPicture(f"is damaged, or is not one of {', '.join(FORMATS)}") from error
    if max(picture.size) > MAX_ASPECT * min(picture.size):
        raise BadPicture(f"is {picture.width}×{picture.height}; the limit is {MAX_ASPECT}:1")
    with suppress(*DAMAGE):  # Pillow turns the picture, and only then fails to rewrite a malformed tag
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def read_picture(data: bytes, keep_alpha: bool = False) -> Image.Image:
    """As 8-bit sRGB, with white behind whatever is transparent unless the alpha channel is kept."""
    picture = open_picture(data)
    profile = picture.info.get("icc_profile")
    if picture.mode.startswith("I"):
        picture = _from_16_bits(picture)
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    colours = _to_srgb(picture if alpha is None else picture.convert("RGBA"), profile)
    if alpha is not None and keep_alpha:
        return Image.merge("RGBA", (*colours.split(), alpha))
    return colours if alpha is None else Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)


def read_mask(data: bytes) -> Image.Image:
    """In greys, white where to repaint. If any of it is transparent, that is the mark, whatever its colours."""
    picture = read_picture(data, keep_alpha=True)
    if picture.mode == "RGBA" and np.asarray(alpha := picture.getchannel("A")).min() < 128:
        return ImageOps.invert(alpha)
    return picture.convert("L")


def _from_16_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255 rather than scaling."""
    values = np.asarray(picture)
    grey = (values / np.float32(257)).round().astype(np.uint8)
    grey[values == picture.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if picture.mode not in ("CMYK", "L"):
        picture = picture.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers too pass over a profile that is damaged or does not fit
            srgb = ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")


def blank_picture(side: int = 32) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (side, side), "grey").save(file, "PNG")
    return file.getvalue()
