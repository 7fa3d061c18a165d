"""Turns frames into the bytes of a file."""

import hashlib
import io
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import save

from ...api.lora import unversioned
from ...api.options import DECODE, OPTIONS, PREVIEW
from ...api.output_files import METADATA_VERSION
from ...api.picture_files import on_white, picture_file, without_prompts
from ...api.request import given_files, given_options, lora_weights
from ...protos.v1.api_pb2 import GenerateRequest
from ..errors import NonFinite
from .sound import Sound

DIGEST_BYTES = 32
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
            return json.dumps({"format_version": METADATA_VERSION} | rates)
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
    if "use_lora" in settings:
        settings["use_lora"] = _lora_choices(request)
    notes = {"format_version": METADATA_VERSION, **model, **settings}
    inputs = _input_digests(request)
    if inputs:
        notes["inputs"] = inputs
    if request.embed_prompt:
        return notes
    return without_prompts(notes)


def _lora_choices(request: GenerateRequest) -> list[str]:
    """Spell `use_lora` in one way, so that "ink" and "ink:1.0" give equal bytes."""
    choices = []
    for name, weight in lora_weights(request).items():
        choice = unversioned(name)
        if weight != 1:
            choice += f":{weight}"
        choices.append(choice)
    return choices


def _input_digests(request: GenerateRequest) -> dict[str, list[str]]:
    """The SHA-256 of each of the request's files, by its option."""
    digests: dict[str, list[str]] = {}
    for name, files in given_files(request).items():
        digests[name] = []
        for data in files:
            # The gateway sends a digest in place of a file that this stage does not read.
            if DECODE not in OPTIONS[name].stages and len(data) == DIGEST_BYTES:
                digests[name].append(data.hex())
            else:
                digests[name].append(hashlib.sha256(data).hexdigest())
    return digests
