"""MiniMax-H3: video with sound, from text, a first or last frame, or references."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from diffusers.modular_pipelines import PipelineState

from ...api.model_info import Canvas, ClipInput, ImageInput, ModelInfo
from ...api.pictures import blank_picture
from ...api.request import given_pictures
from ...loader.errors import CheckpointError
from ...protos.v1.api_pb2 import GenerateRequest
from ..engine.context import RequestContext
from ..folder import PipelineFolder
from ..media.output import Media
from ..media.sound import Sound
from . import recipes
from .base import USUAL_PROMPT_TOKENS, Family, TokenCounts
from .blocks import NamedBlocks, inserted, only
from .components import (
    DENOISER,
    PROCESSOR,
    SCHEDULER,
    TWO_WAY_VAE,
    USUAL,
    VAE,
    Component,
    LanguageModel,
)
from .schedulers import SOLVERS, make_sound_scheduler

FRAME_RATE = 24
SHORTEST_SECONDS = 5
LONGEST_SECONDS = 15
REFERENCES_HINT = (
    "references need its other transformer. Serve it with --component transformer_ref=MODEL"
)


class MiniMaxH3(Family):
    """It has a transformer for text and frames, and one for references. Either or both may load."""

    name = "minimax-h3"
    pipelines = ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")
    blocks = "MiniMaxH3Blocks"
    picture_inputs = {"first_frame": "image", "last_frame": "last_image"}
    language_model = LanguageModel(layers=50, vision=True)
    schedulers = ("euler", *SOLVERS)
    on_host = ("text_token_tags",)
    loop_variables = ("latents", "audio_latents")
    recipe = recipes.MINIMAX_H3

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        if "video_vae" in folder.index:
            raise CheckpointError(
                f"{folder.name} has MiniMax-H3's original layout, of which only the transformer "
                "can be read. Name the folder with diffusers' layout, and add "
                "--component transformer=..."
            )
        names = ("transformer", "transformer_ref")
        named = [name for name in names if name in folder.options.component]
        held = [name for name in names if folder.holds(name)]
        self.denoisers = named or held[:1] or ["transformer"]
        self.flows = {}
        if "transformer" in self.denoisers:
            self.flows |= {"default": "t2va", "first_frame": "fl2va", "last_frame": "fl2va"}
        if "transformer_ref" in self.denoisers:
            self.flows |= {"image": "ref2va", "video": "ref2va"}

    def components(self) -> Mapping[str, Component]:
        components = dict(USUAL)
        del components["transformer"]
        for name in self.denoisers:
            components[name] = DENOISER
        components["processor"] = PROCESSOR
        components["audio_scheduler"] = SCHEDULER
        components["audio_vae"] = VAE
        if "image" in self.flows:
            components["audio_vae"] = TWO_WAY_VAE
        return components

    def describe(self) -> ModelInfo:
        vae = self.folder.skeleton("vae")
        size_step = self._size_step
        clip_length = vae.config.clip_length
        fewest_frames = SHORTEST_SECONDS * FRAME_RATE
        fewest_frames += (vae.tokens_chunk_size - fewest_frames) % clip_length
        width, height = self._canvas.size(16 / 9, size_step)
        recipe = replace(self.recipe, width=width, height=height, frames=fewest_frames)
        required = () if "default" in self.flows else ("image",)
        pictures = [name for name in self.picture_inputs if name in self.flows]
        warm_up = {"steps": 2, "width": size_step, "height": size_step, "frames": fewest_frames}
        clips = ClipInput(
            videos=3,
            sounds=3,
            most_references=12,
            min_frames=clip_length + vae.tokens_chunk_size,  # the least that the VAE takes unpadded
            needs={("audio",): ("image", "video")},
            not_with={"video": ("first_frame", "last_frame")},
        )
        return self.model_info(
            defaults=recipe.defaults(),
            optional=("generate_sound", *pictures),
            required=required,
            image=ImageInput(most=9, max_aspect=4) if "image" in self.flows else None,
            clips=clips if "video" in self.flows else None,
            hints=dict.fromkeys(("image", "video", "audio"), REFERENCES_HINT),
            size_step=size_step,
            max_aspect=4,
            canvas=self._canvas,
            max_sequence_length=0,
            min_steps=2,  # it counts the ends of its schedule, so it runs one step fewer
            empty_prompt=False,
            formats=("mp4", "safetensors"),
            frames=range(fewest_frames, LONGEST_SECONDS * FRAME_RATE + 1, clip_length),
            frame_rate=FRAME_RATE,
            warm_up=warm_up | {name: [blank_picture()] for name in required},
        )

    def workflow_blocks(self, flow: str) -> NamedBlocks:
        from .minimax_h3_references import OutlineReferences

        blocks = super().workflow_blocks(flow)
        if self.flows[flow] != "ref2va":
            return blocks
        first_of_denoise = next(iter(only(blocks, "denoise")))
        return inserted(blocks, first_of_denoise, {"denoise.references": OutlineReferences()})

    def pictures(self, request: GenerateRequest) -> dict[str, object]:
        from .minimax_h3_references import read_references

        if request.image or request.video:
            return read_references(request, self._canvas, self._size_step, self._sample_rate)
        return super().pictures(request)

    def prepare_encode(self, context: RequestContext) -> None:
        super().prepare_encode(context)
        context.pipeline.register_to_config(
            canvas_short_edge=self._canvas.short_side, canvas_max_pixels=self._canvas.max_pixels
        )
        short_edge = self.folder.index.get("reference_image_short_edge")
        if short_edge:
            context.pipeline.register_to_config(reference_image_short_edge=short_edge)

    def prepare_denoise(self, context: RequestContext) -> None:
        super().prepare_denoise(context)
        pipeline = context.pipeline
        pipeline.audio_scheduler = make_sound_scheduler(
            pipeline.audio_scheduler, pipeline.scheduler, context.request
        )

    def token_counts(self, request: GenerateRequest, info: ModelInfo) -> TokenCounts:
        from diffusers.modular_pipelines.minimax_h3.modular_pipeline import (
            audio_latent_num_frames,
            video_latent_num_frames,
        )

        vae = self.folder.skeleton("vae")
        frames = video_latent_num_frames(
            request.frames, vae.config.clip_length, vae.tokens_chunk_size
        )
        frames *= 1 + len(request.video)
        frames += sum(len(files) for files in given_pictures(request).values())
        area = request.width * request.height // info.size_step**2
        stereo = 2 * audio_latent_num_frames(request.frames)
        return TokenCounts(area * frames + stereo, USUAL_PROMPT_TOKENS)

    def media(self, state: PipelineState) -> Media:
        sound = Sound(state.get("audio")[0].cpu().numpy(), state.get("sampling_rate"))
        return Media.from_floats(state.get("videos")[0], FRAME_RATE, sound)

    @cached_property
    def _canvas(self) -> Canvas:
        return Canvas(
            self.folder.index.get("canvas_short_edge", self.recipe.height),
            self.folder.index.get("canvas_max_pixels", self.recipe.width * self.recipe.height),
        )

    @cached_property
    def _size_step(self) -> int:
        patch_size = self.folder.skeleton(self.denoisers[0]).config.patch_size[2]
        return self.folder.skeleton("vae").spatial_compression_ratio * patch_size

    @cached_property
    def _sample_rate(self) -> int:
        return self.folder.skeleton("audio_vae").config.sampling_rate
