"""FLUX.1 dev and schnell."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...api.model_info import ModelInfo
from ...protos.v1.api_pb2 import GenerateRequest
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


class Flux(Family):
    name = "flux"
    pipelines = ("FluxPipeline", "FluxModularPipeline")

    def components(self) -> Mapping[str, Component]:
        return {
            "text_encoder": TEXT_ENCODER,
            "text_encoder_2": TEXT_ENCODER,
            "tokenizer": TOKENIZER,
            "tokenizer_2": TOKENIZER,
            "transformer": DENOISER,
            "scheduler": SCHEDULER,
            "vae": VAE,
        }

    def describe(self) -> ModelInfo:
        scale = 2 ** (len(self.folder.skeleton("vae").config.block_out_channels) - 1)
        distilled = not self.folder.skeleton("transformer").config.guidance_embeds
        return ModelInfo(
            name=self.folder.name,
            family=self.name,
            defaults={
                "steps": 4 if distilled else 28,
                "width": 128 * scale,
                "height": 128 * scale,
                "guidance": 3.5,
                "max_sequence_length": 512,
            },
            optional=frozenset({"flow_shift"}),
            size_step=2 * scale,
            max_sequence_length=512,
            warm_up={"steps": 1, "width": 8 * scale, "height": 8 * scale},
        )

    def workflows(self) -> Mapping[str, Any]:
        from diffusers import FluxAutoBlocks

        return {"default": FluxAutoBlocks().get_workflow("text2image")}

    def inputs(self, request: GenerateRequest) -> dict[str, Any]:
        return super().inputs(request) | {
            "guidance_scale": request.guidance,
            "max_sequence_length": request.max_sequence_length,
        }

    def embedded_timesteps(self, timesteps: Tensor, dtype: torch.dtype) -> Tensor:
        return (timesteps / 1000).to(dtype) * 1000

    def media(self, state: Any) -> Media:
        return Media.from_floats(state.get("images"))
