"""FLUX.2 and FLUX.2 klein, from text and any references."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...api.model_info import ImageInput, ModelInfo
from ..folder import PipelineFolder
from .components import USUAL, Component, LanguageModel
from .picture import PictureFamily

REFERENCES = ImageInput(most=10, enlarge=False, min_side=64, max_aspect=8)


class Flux2(PictureFamily):
    name = "flux2"
    pipelines: ClassVar[tuple[str, ...]] = ("Flux2Pipeline", "Flux2ModularPipeline")
    blocks = "Flux2AutoBlocks"
    flows = {"default": "text2image", "image": "image_conditioned"}
    language_model = LanguageModel(layers=30)

    def components(self) -> Mapping[str, Component]:
        return USUAL

    def describe(self) -> ModelInfo:
        return self._info({"steps": 50, "guidance": 4.0})

    def _info(self, defaults: dict[str, Any], **facts: Any) -> ModelInfo:
        defaults = defaults | {"max_sequence_length": 512}
        return self.picture_info(defaults, 64 * self.step, max_sequence_length=512, image=REFERENCES, **facts)


class Flux2Klein(Flux2):
    """Distilled to four steps with no guidance, or its base, which is guided away from an empty prompt."""

    name = "flux2-klein"
    pipelines = ("Flux2KleinPipeline", "Flux2KleinModularPipeline", "Flux2KleinBaseModularPipeline")
    language_model = LanguageModel(layers=27)
    always_negative = True

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        self.distilled = folder.index.get("is_distilled", folder.is_variant("Flux2KleinAutoBlocks"))
        self.blocks = "Flux2KleinAutoBlocks" if self.distilled else "Flux2KleinBaseAutoBlocks"

    def describe(self) -> ModelInfo:
        if self.distilled:
            return self._info({"steps": 4})
        return self._info({"steps": 50, "guidance": 4.0}, classifier_free="always")
