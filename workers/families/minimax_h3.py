"""MiniMax-H3: video with sound, from text and optionally a first or last frame."""

from collections.abc import Mapping
from typing import Any

from ...api.model_info import Canvas, ModelInfo
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..folder import PipelineFolder
from ..media.output import Media
from ..media.sound import Sound
from .base import Family
from .components import (
    DENOISER,
    PROCESSOR,
    SCHEDULER,
    TEXT_ENCODER,
    TOKENIZER,
    TWO_WAY_VAE,
    VAE,
    Component,
)

FRAME_RATE, SHORTEST, LONGEST = 24, 5, 15  # seconds
ENCODER_LAYERS = 50  # it conditions on their output, before any final norm


class MiniMaxH3(Family):
    name = "minimax-h3"
    pipelines = ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")
    picture_inputs = {"first_frame": "image", "last_frame": "last_image"}  # noqa: RUF012
    on_host = ("text_token_tags",)

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        if "video_vae" in folder.index:
            raise CheckpointError(
                f"{folder.name} has MiniMax-H3's original layout, of which only the transformer can be read. Name the "
                "folder with diffusers' layout, and add --component transformer=..."
            )

    def components(self) -> Mapping[str, Component]:
        return {
            "text_encoder": TEXT_ENCODER,
            "tokenizer": TOKENIZER,
            "processor": PROCESSOR,
            "vae": TWO_WAY_VAE,
            "transformer": DENOISER,
            "scheduler": SCHEDULER,
            "audio_scheduler": SCHEDULER,
            "audio_vae": VAE,
        }

    def unread(self, stage: str, name: str, model: Any) -> list[str]:
        if name != "text_encoder":
            return super().unread(stage, name, model)
        if (count := len(model.model.language_model.layers)) <= ENCODER_LAYERS:
            raise CheckpointError(f"its config has {count} layers; MiniMax-H3's has more than {ENCODER_LAYERS}")
        later = [f"model.language_model.layers.{index}" for index in range(ENCODER_LAYERS, count)]
        return [*later, "model.language_model.norm", "lm_head"]

    def describe(self) -> ModelInfo:
        vae, index = self.folder.skeleton("vae"), self.folder.index
        step = vae.spatial_compression_ratio * self.folder.skeleton("transformer").config.patch_size[2]
        clip, shortest = vae.config.clip_length, SHORTEST * FRAME_RATE
        frames = range(shortest + (vae.tokens_chunk_size - shortest) % clip, LONGEST * FRAME_RATE + 1, clip)
        canvas = Canvas(index.get("canvas_short_edge", 768), index.get("canvas_max_pixels", 768 * 1344))
        width, height = canvas.size(16 / 9, step)
        return ModelInfo(
            name=self.folder.name,
            family=self.name,
            defaults={"steps": 50, "width": width, "height": height, "frames": frames[0]},
            optional=frozenset({"flow_shift", *self.picture_inputs}),
            size_step=step,
            max_aspect=4,
            canvas=canvas,
            max_sequence_length=0,
            min_steps=2,  # it counts the ends of its schedule, so it runs one step fewer
            empty_prompt=False,
            formats=("mp4", "safetensors"),
            frames=frames,
            frame_rate=FRAME_RATE,
            warm_up={"steps": 2, "width": step, "height": step, "frames": frames[0]},
        )

    def workflows(self) -> Mapping[str, Any]:
        from diffusers import MiniMaxH3Blocks

        return {name: MiniMaxH3Blocks().get_workflow(name) for name in ("t2va", "fl2va")}

    def workflow(self, request: GenerateRequest) -> str:
        return "fl2va" if request.HasField("first_frame") or request.HasField("last_frame") else "t2va"

    def inputs(self, request: GenerateRequest) -> dict[str, Any]:
        return super().inputs(request) | {"num_frames": request.frames}

    def media(self, state: Any) -> Media:
        sound = Sound(state.get("audio")[0].cpu().numpy(), state.get("sampling_rate"))
        return Media.from_floats(state.get("videos")[0], FRAME_RATE, sound)
