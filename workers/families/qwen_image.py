"""Qwen-Image, from text."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...api.model_info import ModelInfo
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..context import RequestContext
from ..media.output import Media
from .base import Family
from .components import (
    DENOISER,
    SCHEDULER,
    TEXT_ENCODER,
    TOKENIZER,
    VAE,
    Component,
)

# Settings of the transformer that only other pipelines can run.
VARIANTS = {
    "guidance_embeds": "a guidance-distilled model",
    "zero_cond_t": "Qwen-Image-Edit",
    "use_additional_t_cond": "Qwen-Image-Layered",
    "use_layer3d_rope": "Qwen-Image-Layered",
}


class QwenImage(Family):
    name = "qwen-image"
    pipelines = ("QwenImagePipeline", "QwenImageModularPipeline")
    tile_above = 2048 * 2048

    def components(self) -> Mapping[str, Component]:
        return {
            "text_encoder": TEXT_ENCODER,
            "tokenizer": TOKENIZER,
            "transformer": DENOISER,
            "scheduler": SCHEDULER,
            "vae": VAE,
        }

    def unread(self, stage: str, name: str, model: Any) -> list[str]:
        return ["model.visual", "lm_head"] if name == "text_encoder" else super().unread(stage, name, model)

    def describe(self) -> ModelInfo:
        config = self.folder.skeleton("transformer").config
        for key in filter(config.get, VARIANTS):
            raise CheckpointError(f"transformer sets {key}, as {VARIANTS[key]} does, which is not supported")
        scale = 2 ** len(self.folder.skeleton("vae").config.temperal_downsample)
        return ModelInfo(
            name=self.folder.name,
            family=self.name,
            defaults={
                "steps": 50,
                "width": 128 * scale,
                "height": 128 * scale,
                "guidance": 4.0,
                "max_sequence_length": 512,
            },
            optional=frozenset({"negative_prompt", "flow_shift"}),
            size_step=2 * scale,
            max_sequence_length=1024,
            # Stretching a schedule of one step to a given end divides by zero.
            min_steps=2 if self.folder.load_helper("scheduler").config.get("shift_terminal") else 1,
            classifier_free="with a negative prompt",
            warm_up={"steps": 2, "width": 8 * scale, "height": 8 * scale},
        )

    def workflows(self) -> Mapping[str, Any]:
        from diffusers import QwenImageAutoBlocks

        return {"default": QwenImageAutoBlocks().get_workflow("text2image")}

    def inputs(self, request: GenerateRequest) -> dict[str, Any]:
        return super().inputs(request) | {
            "negative_prompt": request.negative_prompt,
            "max_sequence_length": request.max_sequence_length,
        }

    def prepare_encode(self, context: RequestContext) -> None:
        super().prepare_encode(context)
        # Here the guider only says whether to encode a negative prompt.
        context.pipeline.guider.guidance_scale = 2 if context.request.HasField("negative_prompt") else 1

    def prepare_denoise(self, context: RequestContext) -> None:
        super().prepare_denoise(context)
        context.pipeline.guider.guidance_scale = context.request.guidance

    def denoiser_overrides(self, context: RequestContext) -> dict[str, Any]:
        # One prompt is never padded, and even a mask of ones rules out the fastest attention kernels.
        return {"encoder_hidden_states_mask": None}

    def embedded_timesteps(self, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        return timesteps.to(dtype) / 1000

    def media(self, state: Any) -> Media:
        return Media.from_floats(state.get("images"))
