"""Tells videos and sounds from pictures by their first bytes. Light to import: no PyAV."""

MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
FIRST_MOV_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
# HEIC and AVIF pictures are stored in MP4's boxes too.
PICTURE_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1", b"avif", b"avis")
SOUND_SIGNATURES = (b"ID3", b"fLaC", b"OggS", b"caff")
# These follow a container's own signature and size.
SOUND_BRANDS = (b"WAVE", b"AIFF", b"AIFC", b"M4A ")


def is_video(data: bytes) -> bool:
    """Whether a file begins as a video does, and not as a picture."""
    if data.startswith(MATROSKA_SIGNATURE):
        return True
    return data[4:8] in FIRST_MOV_BOXES and data[8:12] not in PICTURE_BRANDS


def is_sound(data: bytes) -> bool:
    """Whether a file begins as one that holds only sound does."""
    if data.startswith(SOUND_SIGNATURES) or data[8:12] in SOUND_BRANDS:
        return True
    # A bare MP3 or AAC stream begins with eleven bits that are set.
    return data[:2] >= b"\xff\xe0"
