"""Krea 2 and its Turbo, from text."""

from collections.abc import Mapping
from typing import Any

import torch

from ...api.model_info import ModelInfo
from ...loader.errors import CheckpointError
from ..context import RequestContext
from ..folder import PipelineFolder
from .components import USUAL, VAE, Component, LanguageModel
from .picture import PictureFamily

# Settings of the classic pipeline that the blocks take for granted.
FIXED = {"text_encoder_select_layers": list(range(2, 36, 3)), "patch_size": 2}


class Krea2(PictureFamily):
    name = "krea2"
    pipelines = ("Krea2Pipeline", "Krea2ModularPipeline", "Krea2TurboModularPipeline")
    language_model = LanguageModel(layers=35)
    tile_above = 2048 * 2048

    def __init__(self, folder: PipelineFolder) -> None:
        super().__init__(folder)
        for key, value in FIXED.items():
            if (given := folder.index.get(key) or value) != value:
                raise CheckpointError(f"{folder.name} sets {key} to {given}; only {value} is supported")
        self.turbo = folder.index.get("is_distilled") or folder.is_variant("Turbo")
        self.blocks = "Krea2TurboAutoBlocks" if self.turbo else "Krea2AutoBlocks"

    def components(self) -> Mapping[str, Component]:
        return USUAL | {"vae": VAE}

    def describe(self) -> ModelInfo:
        defaults = {"steps": 8} if self.turbo else {"steps": 28, "guidance": 5.5, "negative_prompt": ""}
        return self.picture_info(
            defaults | {"max_sequence_length": 512},
            max_sequence_length=1024,
            classifier_free=None if self.turbo else "always",
        )

    def denoiser_overrides(self, context: RequestContext, given: Mapping[str, Any]) -> dict[str, Any]:
        # Nothing attends to the prompt's padding. Dropping it leaves no mask to rule out the fastest kernels.
        kept, positions = given["encoder_attention_mask"][0], given["position_ids"]
        return {
            "encoder_hidden_states": given["encoder_hidden_states"][:, kept],
            "position_ids": torch.cat([positions[: len(kept)][kept], positions[len(kept) :]]),
            "encoder_attention_mask": None,
        }
