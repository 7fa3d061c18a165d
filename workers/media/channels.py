"""Takes the sound or the transparency out of a result, where its request asks for that."""

from dataclasses import replace

import numpy as np
from PIL import Image

from ...api.picture_files import on_white
from ...protos.v1.api_pb2 import GenerateRequest
from .output import Media


def without_unwanted_channels(media: Media, request: GenerateRequest) -> Media:
    if request.HasField("generate_sound") and not request.generate_sound:
        media = replace(media, sound=None)
    has_alpha = media.frames.shape[-1] == 4
    if request.background == "opaque" and has_alpha:
        frames = [np.asarray(on_white(Image.fromarray(frame))) for frame in media.frames]
        media = replace(media, frames=np.stack(frames))
    return media
