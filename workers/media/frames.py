"""A request's control map or mask, which is a video or one picture, as the result's frames."""

from PIL import Image

from ...api.file_kinds import is_video
from ...api.pictures import read_mask, read_picture
from ...protos.v1.api_pb2 import GenerateRequest


def frames_of(name: str, data: bytes, request: GenerateRequest, rate: int) -> list[Image.Image]:
    """A frame of the request's size for each of the result's. A picture is repeated."""
    from ...api.videos import open_video  # only this needs PyAV

    size = (request.width, request.height)
    if is_video(data):
        return open_video(name, data).frames(rate, request.frames, size)
    picture = read_mask(data) if name == "mask" else read_picture(data)
    return [picture.resize(size, Image.Resampling.LANCZOS)] * request.frames
