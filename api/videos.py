"""Reads the videos that people upload, as a player would show them. Light to import: no torch."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import cast

import av
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from .clips import check_length, choose_stream, damaged, open_clip, packets_of
from .errors import InvalidRequest
from .file_kinds import is_video
from .hdr import hdr_to_srgb
from .nclx import HDR_TRANSFERS, SRGB_PRIMARIES, SRGB_TRANSFERS, TO_LINEAR_SRGB, primaries_to_srgb
from .pictures import MAX_ASPECT

MAX_PIXELS = 4096 * 2304  # in one frame
MAX_DECODED_FRAMES = 4096  # for the part of a video that is used
# FFmpeg's names for the decoders.
VIDEO_CODECS = (
    *("h264", "hevc", "libdav1d", "vp8", "vp9", "mpeg4", "mpeg2video"),
    *("prores", "dnxhd", "ffv1", "mjpeg", "png", "qtrle"),
)
# H.273's codes: those that a picture may have, "reserved", and those of older television.
VIDEO_TRANSFERS = (*SRGB_TRANSFERS, *HDR_TRANSFERS, 0, 5, 7)
VIDEO_PRIMARIES = (*SRGB_PRIMARIES, *TO_LINEAR_SRGB, 0, 7)
UNSPECIFIED_TRANSFER = 2
DOLBY_MATRIX = 15  # IPT-C2
DECODER_OPTIONS = {
    "max_pixels": str(2 * MAX_PIXELS),  # a decoder counts its own padding
    "err_detect": "crccheck+explode",  # it would otherwise paint over damage
}
# By how much a file's packets may end before its header says, without having been cut short.
LENGTH_TOLERANCE_SECONDS = 0.5
# By the signs of the display matrix's first two rows and columns.
TURNS = {
    (1, 0, 0, 1): None,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
SIDEWAYS_TURNS = tuple(turn for signs, turn in TURNS.items() if signs[0] == 0)
EXACT_COLOURS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class Video:
    """A video file that is within the limits. Only its first frame has been decoded."""

    name: str  # of its option, for errors
    data: bytes
    size: tuple[int, int]  # as it is shown: upright, and in square pixels
    turn: Image.Transpose | None
    start: Fraction  # the timestamp of its first frame, in seconds
    seconds: Fraction

    def frame_count(self, rate: int) -> int:
        """How many frames it has at a constant rate."""
        return max(1, _nearest(self.seconds * rate))

    def frames(self, rate: int, count: int, size: tuple[int, int]) -> list[Image.Image]:
        """Its first `count` frames at a constant rate, as 8-bit sRGB that is stretched to `size`.

        Frames are dropped or repeated by their timestamps, as FFmpeg's fps filter does.
        """
        frames: list[Image.Image] = []
        reformatter = VideoReformatter()
        with open_clip(self.name, self.data) as clip:
            decoded = _decode(self.name, clip, _video_stream(self.name, clip))
            shown = next(decoded)
            while len(frames) < count:
                following = next(decoded, None)
                shown_until = count
                if following is not None:
                    shown_until = min(count, _nearest((_time(following) - self.start) * rate))
                if shown_until > len(frames):
                    picture = self._picture(shown, reformatter, size)
                    frames += [picture] * (shown_until - len(frames))
                if following is not None:
                    shown = following
        return frames

    def _picture(
        self, frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int]
    ) -> Image.Image:
        if frame.color_trc in HDR_TRANSFERS:
            return self._hdr_picture(frame, reformatter, size)
        rgb = reformatter.reformat(frame, format="rgb24", interpolation=EXACT_COLOURS, threads=1)
        picture = Image.fromarray(rgb.to_ndarray())
        if self.turn is not None:
            picture = picture.transpose(self.turn)
        picture = picture.resize(size, Image.Resampling.LANCZOS)
        return primaries_to_srgb(picture, frame.color_primaries)

    def _hdr_picture(
        self, frame: av.VideoFrame, reformatter: VideoReformatter, size: tuple[int, int]
    ) -> Image.Image:
        """Resize in 16 bits first, so that tone mapping costs no more for a larger source."""
        width, height = size
        if self.turn in SIDEWAYS_TURNS:
            width, height = height, width
        rgb = reformatter.reformat(
            frame, width, height, format="rgb48le", interpolation=EXACT_COLOURS, threads=1
        )
        picture = hdr_to_srgb(rgb.to_ndarray(), frame.color_trc, frame.color_primaries)
        if self.turn is not None:
            picture = picture.transpose(self.turn)
        return picture


def open_video(name: str, data: bytes) -> Video:
    """Check the file of the option `name`, and measure it by its packets."""
    if not is_video(data):
        raise InvalidRequest(f"{name} is not a video in one of MP4, MOV, WebM, MKV")
    with open_clip(name, data) as clip:
        end = _end_of_video(name, clip)
    with open_clip(name, data) as clip:
        stream = _video_stream(name, clip)
        first = next(_decode(name, clip, stream), None)
        if first is None:
            raise damaged(name)
        _check_dolby_vision(name, first)
        pixel_shape = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        width = max(1, round(first.width * pixel_shape))
        height = first.height
        signs = _display_signs(name, first)
        start = _time(first)
    if TURNS[signs] in SIDEWAYS_TURNS:
        width, height = height, width
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InvalidRequest(f"{name} is {width}×{height}; the limit is {MAX_ASPECT}:1")
    return Video(name, data, (width, height), TURNS[signs], start, end - start)


def measure_video(name: str, data: bytes) -> Video:
    """Like `open_video`, but the result does not hold the file, so it has no frames to read."""
    return replace(open_video(name, data), data=b"")


def _video_stream(name: str, clip: InputContainer) -> av.VideoStream:
    stream = cast(av.VideoStream | None, choose_stream(name, clip, "video", VIDEO_CODECS))
    if stream is None:
        raise InvalidRequest(f"{name} has no video stream")
    _check_size(name, stream.width, stream.height)
    stream.codec_context.options = dict(DECODER_OPTIONS)
    return stream


def _end_of_video(name: str, clip: InputContainer) -> Fraction:
    """The time at which the last frame ends. Nothing is decoded, and the header is not trusted."""
    stream = _video_stream(name, clip)
    starts = []
    ends = []
    end_of_file = Fraction(0)
    for packet in packets_of(name, clip):
        if packet.pts is None:
            continue
        end = (packet.pts + (packet.duration or 0)) * packet.time_base
        end_of_file = max(end_of_file, end)
        if packet.stream_index != stream.index:
            continue
        if packet.is_corrupt:
            raise damaged(name)
        if not packet.is_discard:  # an edit list leaves such a frame out
            starts.append(packet.pts * packet.time_base)
            ends.append(end)
    stated_seconds = (clip.duration or 0) / av.time_base
    if not ends or end_of_file < stated_seconds - LENGTH_TOLERANCE_SECONDS:
        raise damaged(name)
    check_length(name, float(max(ends) - min(starts)))
    return max(ends)


def _decode(name: str, clip: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """The stream's frames. The limits are checked on each, because a header may be false."""
    count = 0
    for packet in packets_of(name, clip, stream):
        frames = stream.decode(packet)
        count += max(1, len(frames))
        if count > MAX_DECODED_FRAMES:
            raise InvalidRequest(
                f"{name} has more than {MAX_DECODED_FRAMES} frames in the part that is used"
            )
        for frame in frames:
            if frame.is_corrupt or frame.pts is None:
                raise damaged(name)
            _check_size(name, frame.width, frame.height)
            _check_colours(name, frame)
            yield frame


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidRequest(f"{name} is {width}×{height}; the limit is {MAX_PIXELS} pixels")


def _check_colours(name: str, frame: av.VideoFrame) -> None:
    transfer = frame.color_trc
    primaries = frame.color_primaries
    if transfer not in VIDEO_TRANSFERS or primaries not in VIDEO_PRIMARIES:
        raise InvalidRequest(
            f"{name} has colours that are not read (primaries {primaries}, transfer {transfer}); "
            "export it as BT.709"
        )


def _check_dolby_vision(name: str, frame: av.VideoFrame) -> None:
    """Refuse profile 5, whose pictures are in Dolby's own colour space and not HLG, PQ or SDR."""
    if frame.side_data.get("DOVI_RPU_BUFFER") is None:
        return
    if frame.color_trc == UNSPECIFIED_TRANSFER or frame.colorspace == DOLBY_MATRIX:
        raise InvalidRequest(
            f"{name} is Dolby Vision profile 5, which has no HLG or PQ base layer; "
            "export it as HLG, HDR10 or SDR"
        )


def _display_signs(name: str, frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """The key in `TURNS` of the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return (1, 0, 0, 1)
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = (_sign(a), _sign(b), _sign(c), _sign(d))
    if signs not in TURNS:
        raise InvalidRequest(f"{name} is shown at an angle that is not a quarter turn")
    return signs


def _sign(value: int) -> int:
    return max(-1, min(1, value))


def _time(frame: av.VideoFrame) -> Fraction:
    assert frame.pts is not None
    assert frame.time_base is not None
    return frame.pts * frame.time_base


def _nearest(value: Fraction) -> int:
    return math.floor(value + Fraction(1, 2))
