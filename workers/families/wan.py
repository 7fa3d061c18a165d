"""Wan 2.1 and Wan2.2-A14B, from text or from a first frame."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import diffusers
from diffusers import SchedulerMixin
from diffusers.configuration_utils import FrozenDict
from diffusers.modular_pipelines import PipelineState, SequentialPipelineBlocks
from torch import Tensor

from ...api.model_info import AreaLimit, ModelInfo
from ...api.options import MAX_FRAMES, MAX_SIDE
from ...api.pictures import blank_picture
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..engine.context import RequestContext
from ..folder import PipelineFolder
from ..media.output import Media
from . import recipes
from .base import Family, count_tokens
from .components import (
    DENOISER,
    IMAGE_ENCODER,
    PROCESSOR,
    SCHEDULER,
    TEXT_ENCODER,
    TOKENIZER,
    TWO_WAY_VAE,
    VAE,
    Component,
)
from .recipes import Recipe
from .schedulers import SOLVERS, current_timestep

FRAME_RATE = 16
TEXT_LENGTH = 512
# diffusers' converter writes this shift into most of Wan's folders, whatever their authors use.
CONVERTER_SHIFT = 3.0
HEADS_OF_1_3B = 12


def wan_timestep(scheduler: SchedulerMixin) -> Tensor:
    """The exact timestep. The loop rounds it, and bfloat16 holds only every fourth above 512."""
    # A scheduler that looks up its first timestep starts a step late when the second is equal.
    scheduler.set_begin_index(0)
    return current_timestep(scheduler)


def warm_up_frames(frame_stride: int) -> int:
    """The fewest frames that make three chunks for the VAE, whose third is the first to compile."""
    return 2 * frame_stride + 1


def wan_defaults(recipe: Recipe, folder: PipelineFolder) -> dict[str, object]:
    """The recipe's settings, with the scheduler's own shift where someone has chosen that."""
    defaults = recipe.defaults()
    config = folder.load_helper("scheduler").config
    if config.get("use_dynamic_shifting") or not config.get("use_flow_sigmas"):
        del defaults["flow_shift"]
    elif config.flow_shift != CONVERTER_SHIFT or "scheduler" in folder.options.component:
        defaults["flow_shift"] = config.flow_shift
    return defaults


def wan_prompt_tokens(folder: PipelineFolder, prompt: str) -> int:
    from diffusers.modular_pipelines.wan.encoders import prompt_clean

    return count_tokens(folder.load_helper("tokenizer"), prompt_clean(prompt))


class Wan(Family):
    """Wan2.2 has two experts, which take the steps above and below a boundary of noise."""

    name = "wan"
    pipelines: ClassVar[tuple[str, ...]] = (
        "WanPipeline",
        "WanImageToVideoPipeline",
        "WanModularPipeline",
        "WanImage2VideoModularPipeline",
        "Wan22ModularPipeline",
        "Wan22Image2VideoModularPipeline",
    )
    # These skip the blocks that resize to the picture's own shape, and ignore the request's size.
    picture_inputs = {"first_frame": "resized_image", "last_frame": "resized_last_image"}
    always_negative = True
    schedulers = ("unipc", "euler", "dpm++", *SOLVERS)
    tile_above = 864 * 512  # a little over 480p, where decoding nears 10 GB

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        self.boundary = folder.index.get("boundary_ratio")
        self.has_two_experts = self.boundary is not None
        self.experts = ["transformer"]
        if self.has_two_experts:
            self.experts.append("transformer_2")
        self.from_picture = "Image" in folder.index["_class_name"]
        self.with_clip = self.from_picture and not self.has_two_experts

    def components(self) -> Mapping[str, Component]:
        # diffusers' documentation loads the VAE and CLIP in float32.
        vae = TWO_WAY_VAE if self.from_picture else VAE
        components = {
            "text_encoder": TEXT_ENCODER,
            "tokenizer": TOKENIZER,
            "vae": replace(vae, float32=True),
        }
        if self.with_clip:
            components["image_encoder"] = replace(IMAGE_ENCODER, float32=True)
            components["image_processor"] = PROCESSOR
        for name in self.experts:
            components[name] = DENOISER
        components["scheduler"] = SCHEDULER
        return components

    @property
    def recipe(self) -> Recipe:
        config = self._configs["transformer"]
        if self.has_two_experts:
            return recipes.WAN22_I2V if self.from_picture else recipes.WAN22_T2V
        if not self.from_picture:
            if config.num_attention_heads == HEADS_OF_1_3B:
                return recipes.WAN21_T2V_1_3B
            return recipes.WAN21_T2V_14B
        if config.pos_embed_seq_len:
            return recipes.WAN21_FLF2V
        # The two sizes of image-to-video differ only in their names and their schedulers' shifts.
        if self.is_named("480p"):
            return recipes.WAN21_I2V_480P
        own_shift = self.own_scheduler().config.get("flow_shift")
        if self.is_named("720p") or own_shift == recipes.WAN21_I2V_720P.flow_shift:
            return recipes.WAN21_I2V_720P
        return recipes.WAN21_I2V_480P

    def prompt_tokens(self, prompt: str) -> int:
        return wan_prompt_tokens(self.folder, prompt)

    def describe(self) -> ModelInfo:
        vae = self.folder.skeleton("vae").config
        if vae.patch_size is not None:
            raise CheckpointError(
                f"vae has patch_size={vae.patch_size}, so it is Wan2.2 TI2V-5B's, not this model's"
            )
        frame_stride = 2 ** sum(vae.temperal_downsample)
        channels = vae.z_dim
        if self.from_picture:
            channels += vae.z_dim + frame_stride  # the picture's latents, and a mask
        self._check_experts(channels)

        config = self._configs["transformer"]
        size_step = 2 ** len(vae.temperal_downsample) * config.patch_size[1]
        max_side = min(MAX_SIDE, config.rope_max_seq_len * size_step)
        frame_limit = min(MAX_FRAMES + 1, config.rope_max_seq_len * frame_stride)
        recipe = self.recipe.for_size_step(size_step)
        recipe = replace(recipe, width=min(recipe.width, max_side))
        required = []
        if self.from_picture:
            required.append("first_frame")
        if config.pos_embed_seq_len:
            required.append("last_frame")
        optional = []
        if self.has_two_experts:
            optional.append("boundary_ratio")
        if self.has_two_experts and self.from_picture:
            optional.append("last_frame")
        side = 2 * size_step
        frames = warm_up_frames(frame_stride)
        warm_up = {"steps": 4, "width": side, "height": side, "frames": frames}
        return self.model_info(
            defaults=wan_defaults(recipe, self.folder),
            optional=tuple(optional),
            required=tuple(required),
            size_step=size_step,
            max_side=max_side,
            canvas=AreaLimit(recipe.width * recipe.height),
            max_sequence_length=TEXT_LENGTH,
            # With CLIP, the transformer takes its last 512 conditioning rows to be the text.
            sequence_step=TEXT_LENGTH if self.with_clip else 1,
            formats=("mp4", "safetensors", "png"),
            frames=range(1, frame_limit, frame_stride),
            frame_rate=FRAME_RATE,
            classifier_free="always",
            warm_up=warm_up | dict.fromkeys(required, blank_picture()),
        )

    def workflows(self) -> Mapping[str, SequentialPipelineBlocks]:
        if self.from_picture:
            return {flow: self._picture_workflow(flow) for flow in ("default", "last_frame")}
        if self.has_two_experts:
            return {"default": diffusers.Wan22Blocks()}
        return {"default": diffusers.WanBlocks()}

    def workflow(self, request: GenerateRequest) -> str:
        return "last_frame" if request.HasField("last_frame") else "default"

    def prepare_denoise(self, context: RequestContext) -> None:
        super().prepare_denoise(context)
        if self.has_two_experts:
            request = context.request
            context.pipeline.guider_2.guidance_scale = request.guidance_2 or request.guidance
            boundary = self.boundary
            if request.HasField("boundary_ratio"):
                boundary = request.boundary_ratio
            context.pipeline.register_to_config(boundary_ratio=boundary)

    def loop_inputs(self, context: RequestContext) -> dict[str, object]:
        # The loop compares each timestep with the experts' boundary, which would wait for a GPU.
        return {"timesteps": context.state.get("timesteps").cpu()}

    def denoiser_overrides(
        self, context: RequestContext, given: Mapping[str, Tensor]
    ) -> dict[str, Tensor | None]:
        return {"timestep": wan_timestep(context.pipeline.scheduler).expand(1)}

    def media(self, state: PipelineState) -> Media:
        return Media.from_floats(state.get("videos")[0], FRAME_RATE)

    @cached_property
    def _configs(self) -> dict[str, FrozenDict]:
        return {name: self.folder.skeleton(name).config for name in self.experts}

    def _picture_workflow(self, flow: str) -> SequentialPipelineBlocks:
        from diffusers.modular_pipelines.wan import encoders

        if flow == "last_frame":
            blocks = {
                "image_encoder": encoders.WanFirstLastFrameImageEncoderStep,
                "vae_encoder": encoders.WanFirstLastFrameVaeEncoderStep,
                "mask": encoders.WanPrepareFirstLastFrameLatentsStep,
            }
        else:
            blocks = {
                "image_encoder": encoders.WanImageEncoderStep,
                "vae_encoder": encoders.WanVaeEncoderStep,
                "mask": encoders.WanPrepareFirstFrameLatentsStep,
            }
        if self.with_clip:
            stock = diffusers.WanImage2VideoAutoBlocks()
        else:
            stock = diffusers.Wan22Image2VideoBlocks()
            del blocks["image_encoder"]
        for name in ("text_encoder", "denoise", "decode"):
            blocks[name] = stock.sub_blocks[name]
        return SequentialPipelineBlocks.from_blocks_dict(blocks)

    def _check_experts(self, channels: int) -> None:
        kind = "image" if self.from_picture else "text"
        clip = "a" if self.with_clip else "no"
        for name, config in self._configs.items():
            takes_clip = config.image_dim is not None
            if config.in_channels != channels or takes_clip != self.with_clip:
                raise CheckpointError(
                    f"{name} has in_channels={config.in_channels} and "
                    f"image_dim={config.image_dim}, but this {kind}-to-video pipeline gives it "
                    f"{channels} channels and {clip} CLIP embedding. "
                    "It belongs to another Wan model"
                )
