"""Qwen-Image 2.1 and its Turbo, from text and any references. Its pictures have transparency."""

from collections.abc import Mapping

from diffusers import ModelMixin

from ...api.model_info import Canvas, ImageInput, ModelInfo
from ...protos.v1.api_pb2 import GenerateRequest
from ..compat.diffusers_qwen_image21 import remember_positions
from ..engine.context import RequestContext
from ..enhancers.qwen_image21 import QwenImage21Enhancer
from ..folder import PipelineFolder
from . import recipes
from .base import TokenCounts
from .components import PROCESSOR, USUAL, Component, LanguageModel
from .picture import PictureFamily
from .recipes import Recipe

# The authors' examples with references give no size, and diffusers then chooses this area.
EDIT_CANVAS = Canvas.of_area(1024 * 1024)
# The model uses its alpha channel when the prompt has these sentences, which its authors give.
TRANSPARENT_OPENING = "This is an RGBA image with transparency."
TRANSPARENT_CLOSING = "The image has alpha channel and the background is transparent."


class QwenImage21(PictureFamily):
    name = "qwen-image-2.1"
    pipelines = (
        "QwenImage21Pipeline",
        "QwenImage21ModularPipeline",
        "QwenImage21TurboModularPipeline",
    )
    flows = {"default": "text2image", "image": "image_conditioned"}
    language_model = LanguageModel(vision=True)
    enhancer = QwenImage21Enhancer
    keeps_alpha = True
    first_step_fills_kv_cache = True
    shares_attention_plans = True
    tile_above = 1536 * 1024  # its decode takes 10 GB there, and 27 GB at its default size

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        # The only schedule that a Turbo was distilled for.
        self.sigmas = folder.index.get("sample_sigmas")
        self.turbo = bool(self.sigmas) or folder.is_variant("Turbo")
        self.blocks = "QwenImage21TurboAutoBlocks" if self.turbo else "QwenImage21AutoBlocks"

    def components(self) -> Mapping[str, Component]:
        components = dict(USUAL)
        del components["tokenizer"]
        components["processor"] = PROCESSOR
        return components

    @property
    def recipe(self) -> Recipe:
        if self.turbo:
            return recipes.QWEN_IMAGE21_TURBO
        return recipes.QWEN_IMAGE21

    def describe(self) -> ModelInfo:
        defaults = self.recipe.defaults()
        image = ImageInput(most=10, shape_from=-1)
        facts: dict[str, object] = {"max_sequence_length": 0, "image": image, "canvas": EDIT_CANVAS}
        if self.sigmas:
            defaults["steps"] = len(self.sigmas)
        else:
            # The first step fills the KV cache, and compiles nothing.
            facts["warm_up"] = {"steps": 2}
        facts["optional"] = ("background",)
        if not self.turbo:
            facts["optional"] = ("background", "negative_prompt")
            facts["classifier_free"] = "with a negative prompt"
        return self.picture_info(defaults, fixed_steps=bool(self.sigmas), **facts)

    def token_counts(self, request: GenerateRequest, info: ModelInfo) -> TokenCounts:
        picture, prompt = super().token_counts(request, info)
        # A token covers one latent pixel, and a size step is two.
        return TokenCounts(4 * picture, prompt)

    def adapt_denoiser(self, denoiser: ModelMixin) -> None:
        remember_positions(denoiser)

    def loop_inputs(self, context: RequestContext) -> dict[str, object]:
        is_causal = context.pipeline.transformer.config.causal_condition
        return {
            "additional_cond_kwargs": {},
            "cache_enabled": context.state.get("use_kv_cache") and is_causal,
            "kv_caches": {},
        }

    def inputs(self, request: GenerateRequest) -> dict[str, object]:
        inputs = super().inputs(request) | {"sigmas": self.sigmas}
        if request.background == "transparent" and TRANSPARENT_OPENING not in request.prompt:
            inputs["prompt"] = f"{TRANSPARENT_OPENING} {request.prompt} {TRANSPARENT_CLOSING}"
        return inputs
