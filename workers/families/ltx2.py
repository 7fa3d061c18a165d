"""LTX-2, 2.3 and 2.5: video with sound, from text and optionally a first and a last frame."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath

from diffusers import ModelMixin, SchedulerMixin
from diffusers.modular_pipelines import PipelineState, SequentialPipelineBlocks
from torch import Tensor, nn

from ...api.lora import LoraOption
from ...api.model_info import Canvas, ModelInfo, SecondPass
from ...api.options import MAX_FRAMES
from ...api.pictures import read_picture
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..engine.context import RequestContext
from ..enhancers.ltx2 import Ltx2Enhancer
from ..media.output import Media
from ..media.sound import Sound
from . import recipes
from .base import Family
from .blocks import NamedBlocks
from .components import DENOISER, USUAL, VAE, Component, LanguageModel, Role
from .ltx2_passes import SECOND_PASS_SIGMAS, in_two_passes
from .recipes import Recipe
from .schedulers import min_steps

FRAME_RATE = 24
TEXT_LENGTH = 1024
# The block that spatio-temporal guidance skips in LTX-2.0. diffusers' default, 28, is that of 2.3.
FIRST_RELEASE_STG_BLOCK = 29
# LTX-2.5's repository has the distilled model's scheduler, which its full transformer needs
# changed. The two transformers have equal configs, so the full one is known by its name.
FULL_TRANSFORMER = re.compile(r"^transformer_full$|ltx[-_]?2.*[-_.]dev(?![a-z])")
FULL_SCHEDULE = {"use_dynamic_shifting": True, "shift_terminal": 0.1}
UPSAMPLER = "latent_upsampler"
# The authors' distilled LoRAs, which lie at the top of their repositories.
DISTILLED_LORAS = (
    "ltx-2.5-22b-distilled-lora-450-bf16.safetensors",
    "ltx-2.3-22b-distilled-lora-384-1.1.safetensors",
    "ltx-2.3-22b-distilled-lora-384.safetensors",
    "ltx-2-19b-distilled-lora-384.safetensors",
)
NO_UPSAMPLER = f"it has no latent upsampler. Load one with --component {UPSAMPLER}=SOURCE"
NO_DISTILLED_LORA = (
    "the second pass of an undistilled transformer needs its authors' distilled LoRA. "
    "Load it with --lora distilled=FILE"
)
TWO_PASSES = " in two passes"  # ends the name of a workflow


class Ltx2(Family):
    name = "ltx2"
    pipelines = (
        "LTX2Pipeline",
        "LTX2ImageToVideoPipeline",
        "LTX2ModularPipeline",
        "LTX25ModularPipeline",
    )
    blocks = "LTX2AutoBlocks"
    flows = {"default": "text2video", "first_frame": "image2video", "last_frame": "condition"}
    picture_inputs = {"first_frame": "image"}
    language_model = LanguageModel()
    enhancer = Ltx2Enhancer
    tile_above = 1280 * 720
    loop_variables = ("latents", "audio_latents")
    unlisted = (UPSAMPLER,)

    def components(self) -> Mapping[str, Component]:
        components = USUAL | {
            "connectors": Component(Role.MODEL, ("encode",)),
            "transformer": replace(DENOISER, config_in=("decode",)),
            "audio_vae": VAE,
            "vocoder": Component(Role.MODEL, ("decode",)),
        }
        if self.has_second_pass:
            components[UPSAMPLER] = Component(Role.MODEL, ("denoise",))
            components["vae"] = replace(components["vae"], stages=self.stages)
        return components

    def addable(self) -> Mapping[str, tuple[str, str]]:
        return {UPSAMPLER: ("diffusers", "LTX2LatentUpsamplerModel")}

    def unread(self, stage: str, name: str, model: nn.Module) -> list[str]:
        if stage == "denoise" and name == "vae":
            return ["encoder", "decoder"]  # the upsampler needs only the latents' statistics
        return super().unread(stage, name, model)

    @cached_property
    def has_second_pass(self) -> bool:
        if not self.folder.provides(UPSAMPLER):
            return False
        return self._is_distilled or self._distilled_lora is not None

    def second_pass_lora(self) -> LoraOption | None:
        # A download leaves out an upsampler from elsewhere, and still needs the LoRA.
        has_upsampler = self.folder.holds(UPSAMPLER) or UPSAMPLER in self.folder.options.component
        if has_upsampler and not self._is_distilled:
            return self._distilled_lora
        return None

    @cached_property
    def sigmas(self) -> list[float] | None:
        """A distilled model's only schedule. Such a model's scheduler shifts nothing."""
        from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

        return DISTILLED_SIGMA_VALUES if _shifts_nothing(self.own_scheduler()) else None

    @cached_property
    def is_first_release(self) -> bool:
        """Whether it is LTX-2.0, and not 2.3 or later."""
        return not self.folder.skeleton("transformer").config.perturbed_attn

    @property
    def recipe(self) -> Recipe:
        if self.sigmas:
            if self.folder.skeleton("transformer").config.use_keyframes_abs_pos_embedding:
                return recipes.LTX25_DISTILLED
            return recipes.LTX2_DISTILLED
        if self.is_first_release:
            return recipes.LTX2
        return recipes.LTX23

    def own_scheduler(self) -> SchedulerMixin:
        scheduler = super().own_scheduler()
        chosen_by_user = "scheduler" in self.folder.options.component
        if (
            _shifts_nothing(scheduler)
            and _is_full_transformer(self.model_names())
            and not chosen_by_user
        ):
            return type(scheduler).from_config(scheduler.config, **FULL_SCHEDULE)
        return scheduler

    def prompt_tokens(self, prompt: str) -> int:
        return super().prompt_tokens(prompt.strip())

    def describe(self) -> ModelInfo:
        vae = self.folder.skeleton("vae")
        connectors = self.folder.skeleton("connectors").config
        size_step = vae.spatial_compression_ratio
        min_side = 2 * size_step  # the VAE pads by reflection, which takes two latent pixels
        frame_stride = vae.temporal_compression_ratio
        video_registers = connectors.video_connector_num_learnable_registers or 1
        audio_registers = connectors.audio_connector_num_learnable_registers or 1
        defaults = self.recipe.defaults()
        second_pass = None
        no_second_pass = NO_UPSAMPLER
        warm_up_side = min_side
        if self.has_second_pass:
            self._check_upsampler(vae.config.latent_channels)
            defaults["upsample"] = True
            second_pass = SecondPass(steps=len(SECOND_PASS_SIGMAS), guided_calls=4)
            warm_up_side *= 2
        elif self.folder.provides(UPSAMPLER):
            if UPSAMPLER in self.folder.options.component:
                raise CheckpointError(f"{UPSAMPLER} cannot be used: {NO_DISTILLED_LORA}")
            no_second_pass = NO_DISTILLED_LORA
        return self.model_info(
            defaults=defaults,
            second_pass=second_pass,
            hints={"upsample": no_second_pass},
            optional=(
                "negative_prompt",
                "stg_scale",
                "first_frame",
                "last_frame",
                "generate_sound",
            ),
            size_step=size_step,
            min_side=min_side,
            canvas=Canvas(self.recipe.height, self.recipe.width * self.recipe.height),
            max_sequence_length=TEXT_LENGTH,
            sequence_step=math.lcm(video_registers, audio_registers),
            min_steps=min_steps(self.own_scheduler()),
            fixed_steps=bool(self.sigmas),
            formats=("mp4", "safetensors"),
            frames=range(1, MAX_FRAMES + 1, frame_stride),
            frame_rate=FRAME_RATE,
            classifier_free="always",
            warm_up={
                "steps": len(self.sigmas) if self.sigmas else 2,
                "width": warm_up_side,
                "height": warm_up_side,
                "frames": 4 * frame_stride + 1,
            },
        )

    def workflows(self) -> Mapping[str, SequentialPipelineBlocks]:
        workflows = dict(super().workflows())
        if self.has_second_pass:
            for flow in self.flows:
                blocks = in_two_passes(self.workflow_blocks(flow))
                workflows[flow + TWO_PASSES] = SequentialPipelineBlocks.from_blocks_dict(blocks)
        return workflows

    def workflow(self, request: GenerateRequest) -> str:
        if request.upsample:
            return super().workflow(request) + TWO_PASSES
        return super().workflow(request)

    def later_passes(self, request: GenerateRequest) -> list[int]:
        if request.upsample:
            return [len(SECOND_PASS_SIGMAS)]
        return []

    def inputs(self, request: GenerateRequest) -> dict[str, object]:
        return super().inputs(request) | {"sigmas": self.sigmas}

    def pictures(self, request: GenerateRequest) -> dict[str, object]:
        if not request.HasField("last_frame"):
            return super().pictures(request)
        from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition

        conditions = []
        if request.HasField("first_frame"):
            conditions.append(LTX2VideoCondition(read_picture(request.first_frame), index=0))
        conditions.append(LTX2VideoCondition(read_picture(request.last_frame), index=-1))
        return {"conditions": conditions}

    def prepare_encode(self, context: RequestContext) -> None:
        super().prepare_encode(context)
        processor = getattr(context.pipeline, "video_processor", None)
        if processor is not None:
            processor.register_to_config(
                vae_scale_factor=context.pipeline.vae.spatial_compression_ratio
            )

    def workflow_blocks(self, flow: str) -> NamedBlocks:
        from .ltx2_given_frames import keep_given_frames

        blocks = super().workflow_blocks(flow)
        keep_given_frames(blocks)
        return blocks

    def adapt_denoiser(self, denoiser: ModelMixin) -> None:
        from ..compat.diffusers_ltx2 import allow_skipping, skip_without_a_tensor

        allow_skipping(denoiser)
        for block in denoiser.transformer_blocks:
            block.register_forward_pre_hook(skip_without_a_tensor, with_kwargs=True)

    def prepare_denoise(self, context: RequestContext) -> None:
        super().prepare_denoise(context)
        pipeline = context.pipeline
        if self.is_first_release:
            pipeline.guider.spatio_temporal_guidance_blocks = [FIRST_RELEASE_STG_BLOCK]
        for guider in (pipeline.guider, pipeline.audio_guider):
            if context.request.guidance > 1:
                guider.enable()
            else:
                # A step is then one pass, with none of the three kinds of guidance.
                guider.disable()
            guider.stg_scale = self._stg_scale(context.request)

    def denoiser_overrides(
        self, context: RequestContext, given: Mapping[str, Tensor]
    ) -> dict[str, Tensor | None]:
        # The connectors fill in a prompt's padding, so the masks are all ones and only cost time.
        return {"encoder_attention_mask": None, "audio_encoder_attention_mask": None}

    def media(self, state: PipelineState) -> Media:
        sound = Sound(state.get("audio")[0].float().cpu().numpy(), self._sample_rate)
        return Media.from_floats(state.get("videos")[0], FRAME_RATE, sound)

    def _stg_scale(self, request: GenerateRequest) -> float:
        """The request's scale, or else diffusers' default, which is 0 before LTX-2.3."""
        if request.HasField("stg_scale"):
            return request.stg_scale
        return 0.0 if self.is_first_release else 1.0

    def _check_upsampler(self, latent_channels: int) -> None:
        config = self.folder.skeleton(UPSAMPLER).config
        scale = config.rational_spatial_scale if config.use_rational_resampler else 2
        if config.temporal_upsample or scale != 2:
            raise CheckpointError(
                f"{UPSAMPLER} must double the width and the height, and nothing else. "
                "Use the authors' spatial upscaler x2"
            )
        if config.in_channels != latent_channels:
            raise CheckpointError(
                f"{UPSAMPLER} takes {config.in_channels} channels, "
                f"and the VAE's latents have {latent_channels}"
            )

    @property
    def _is_distilled(self) -> bool:
        """Whether the transformer is distilled. One that replaces a full one says so by name."""
        replacement = PurePath(self.folder.options.component.get("transformer", ""))
        return bool(self.sigmas) or "distilled" in replacement.name.lower()

    @cached_property
    def _distilled_lora(self) -> LoraOption | None:
        """The `--lora` that has that word in its name or its file's, or else the folder's own."""
        for option in self.folder.options.adapters:
            if "distilled" in f"{option.name} {option.label}".lower():
                return option
        for name in DISTILLED_LORAS:
            source = self.folder.root / name
            if source.exists():
                return LoraOption(None, str(source))
        return None

    @cached_property
    def _sample_rate(self) -> int:
        return self.folder.skeleton("vocoder").config.output_sampling_rate


def _is_full_transformer(names: list[str]) -> bool:
    """The first of a model's names that says which transformer it has decides."""
    for name in names:
        if "distilled" in name.lower():
            return False
        if FULL_TRANSFORMER.search(name.lower()):
            return True
    return False


def _shifts_nothing(scheduler: SchedulerMixin) -> bool:
    config = scheduler.config
    return config.get("shift") == 1 and not (config.use_dynamic_shifting or config.shift_terminal)
