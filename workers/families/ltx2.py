"""LTX-2, 2.3 and 2.5: video with sound, from text and optionally a first frame."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...api.model_info import Canvas, ModelInfo
from ...api.options import MAX_FRAMES
from ...protos.v1.api_pb2 import GenerateRequest
from ..context import RequestContext
from ..media.output import Media
from ..media.sound import Sound
from .base import Family
from .components import DENOISER, USUAL, VAE, Component, LanguageModel, Role

FRAME_RATE = 24
TEXT_LENGTH = 1024


class Ltx2(Family):
    name = "ltx2"
    pipelines = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ModularPipeline", "LTX25ModularPipeline")
    blocks = "LTX2AutoBlocks"
    flows = {"default": "text2video", "first_frame": "image2video"}
    picture_inputs = {"first_frame": "image"}
    language_model = LanguageModel()
    tile_above = 1280 * 720

    def components(self) -> Mapping[str, Component]:
        return USUAL | {
            "connectors": Component(Role.MODEL, ("encode",)),
            "transformer": replace(DENOISER, config_in=("decode",)),
            "audio_vae": VAE,
            "vocoder": Component(Role.MODEL, ("decode",)),
        }

    @cached_property
    def sigmas(self) -> list[float] | None:
        """The one schedule of a distilled model, whose folder is known by a scheduler that shifts nothing."""
        from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

        config = self.own_scheduler().config
        unshifted = config.get("shift") == 1 and not (config.use_dynamic_shifting or config.shift_terminal)
        return DISTILLED_SIGMA_VALUES if unshifted else None

    def describe(self) -> ModelInfo:
        vae, connectors = self.folder.skeleton("vae"), self.folder.skeleton("connectors").config
        step, stride = vae.spatial_compression_ratio, vae.temporal_compression_ratio
        registers = (connectors[f"{kind}_connector_num_learnable_registers"] or 1 for kind in ("video", "audio"))
        defaults = {"steps": len(self.sigmas), "guidance": 1.0} if self.sigmas else {"steps": 30, "guidance": 3.0}
        return self.model_info(
            defaults=defaults | {"width": 768, "height": 512, "frames": 121, "max_sequence_length": TEXT_LENGTH},
            optional=("negative_prompt", "first_frame"),
            size_step=step,
            min_side=2 * step,  # the VAE pads by reflection, which takes two latent pixels
            canvas=Canvas(512, 768 * 512),
            max_sequence_length=TEXT_LENGTH,
            sequence_step=math.lcm(*registers),
            min_steps=2 if self.own_scheduler().config.get("shift_terminal") else 1,
            fixed_steps=bool(self.sigmas),
            formats=("mp4", "safetensors"),
            frames=range(1, MAX_FRAMES + 1, stride),
            frame_rate=FRAME_RATE,
            classifier_free="always",
            warm_up={
                "steps": len(self.sigmas) if self.sigmas else 2,
                "width": 2 * step,
                "height": 2 * step,
                "frames": 4 * stride + 1,
            },
        )

    def inputs(self, request: GenerateRequest) -> dict[str, Any]:
        return super().inputs(request) | {"sigmas": self.sigmas}

    def prepare_encode(self, context: RequestContext) -> None:
        super().prepare_encode(context)
        if processor := getattr(context.pipeline, "video_processor", None):
            processor.register_to_config(vae_scale_factor=context.pipeline.vae.spatial_compression_ratio)

    def prepare_denoise(self, context: RequestContext) -> None:
        super().prepare_denoise(context)
        pipeline = context.pipeline
        for guider in (pipeline.guider, pipeline.audio_guider):
            # At guidance 1 a step is one pass, with none of the three kinds of guidance for either picture or sound.
            (guider.enable if context.request.guidance > 1 else guider.disable)()
            if not pipeline.transformer.config.perturbed_attn:
                guider.stg_scale = 0  # this model cannot skip a block's attention, so that pass would repeat the first

    def denoiser_overrides(self, context: RequestContext, given: Mapping[str, Any]) -> dict[str, Any]:
        # The connectors fill a prompt's padding in, so their masks are all ones, and would only slow attention.
        return {"encoder_attention_mask": None, "audio_encoder_attention_mask": None}

    def media(self, state: Any) -> Media:
        sound = Sound(state.get("audio")[0].float().cpu().numpy(), self._sample_rate)
        return Media.from_floats(state.get("videos")[0], FRAME_RATE, sound)

    @cached_property
    def _sample_rate(self) -> int:
        return self.folder.skeleton("vocoder").config.output_sampling_rate
