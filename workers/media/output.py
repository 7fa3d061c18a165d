"""Turns frames into the bytes of a file."""

import io
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import save

from ...api.lora import unversioned
from ...api.options import OPTIONS, PREVIEW
from ...api.picture_files import on_white, picture_file, without_prompts
from ...api.request import given_options, lora_weights
from ...protos.v1.api_pb2 import GenerateRequest
from ..errors import NonFinite
from .sound import Sound

FORMAT_VERSION = 1
PREVIEW_SIDE = 512  # pixels, at most


@dataclass(frozen=True)
class Media:
    """A result before it is a file: its frames, and any sound."""

    frames: NDArray[np.uint8]  # (frames, height, width, 3), or 4 with alpha
    frame_rate: int | None = None
    sound: Sound | None = None
    # The ICC profile of a repainted picture. Without one, frames are sRGB.
    colour_profile: bytes | None = None

    @classmethod
    def from_floats(
        cls,
        frames: NDArray[np.floating[Any]],
        frame_rate: int | None = None,
        sound: Sound | None = None,
    ) -> Self:
        """Round frames whose values are in [0, 1]. Raises NonFinite for NaN or infinity."""
        if not all(np.isfinite(frame).all() for frame in frames):
            raise NonFinite("the VAE's output holds NaN or infinity")
        if sound and not np.isfinite(sound.samples).all():
            raise NonFinite("the audio VAE's output holds NaN or infinity")
        pixels = np.stack([(frame * 255).round().astype(np.uint8) for frame in frames])
        return cls(pixels, frame_rate, sound)

    def encode(self, request: GenerateRequest, model: dict[str, Any]) -> bytes:
        """The file, in the request's format. `model` describes the model, for the metadata."""
        if request.format == PREVIEW:
            return self._preview()
        notes = self._notes(request, model)
        if request.format == "safetensors":
            return self._safetensors(notes)
        if request.format == "mp4":
            from .video import encode_mp4  # only video needs PyAV

            return encode_mp4(self.frames, self.frame_rate or 1, self.sound, notes)
        picture = Image.fromarray(self.frames[0])
        picture.info["icc_profile"] = self.colour_profile
        if request.HasField("output_compression"):
            return picture_file(picture, request.format, notes, request.output_compression)
        return picture_file(picture, request.format, notes)

    def _notes(self, request: GenerateRequest, model: dict[str, Any]) -> str:
        """The file's metadata as JSON, or an empty string if it is to have none."""
        rates = {}
        if self.frame_rate:
            rates["frame_rate"] = self.frame_rate
        if self.sound:
            rates["sample_rate"] = self.sound.rate
        if model.get("metadata", True):
            return json.dumps(provenance(request, model) | rates, sort_keys=True)
        if request.format == "safetensors":  # it has no other place for the rates
            return json.dumps({"format_version": FORMAT_VERSION} | rates)
        return ""

    def _safetensors(self, notes: str) -> bytes:
        arrays: dict[str, np.ndarray] = {"frames": np.ascontiguousarray(self.frames)}
        if self.sound:
            arrays["audio"] = np.ascontiguousarray(self.sound.samples)
        return save(arrays, {"quadtone": notes})

    def _preview(self) -> bytes:
        middle_frame = self.frames[len(self.frames) // 2]
        picture = on_white(Image.fromarray(middle_frame))
        picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=85, icc_profile=self.colour_profile)
        return file.getvalue()


def provenance(request: GenerateRequest, model: dict[str, Any]) -> dict[str, Any]:
    """What made a file. It holds no time or id, so that equal requests give equal bytes."""
    settings = {
        name: value for name, value in given_options(request).items() if OPTIONS[name].recorded
    }
    # The adapters that a server has loaded for other requests are not this caller's to know.
    weights = {unversioned(name): weight for name, weight in lora_weights(request).items()}
    if "use_lora" in settings:
        settings["use_lora"] = list(map(unversioned, request.use_lora))
    used = [[name, file] for name, file in model.get("lora", ()) if not name or weights.get(name)]
    if used:
        settings["lora"] = used
    description = {key: value for key, value in model.items() if key != "lora"}
    notes = {"format_version": FORMAT_VERSION, **description, **settings}
    if request.embed_prompt:
        return notes
    return without_prompts(notes)
