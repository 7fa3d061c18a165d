"""CLIP's encoders, which are small enough for every rank to hold whole."""

from typing import ClassVar

from ..stored import StoredModel
from .base import Architecture


class _Clip(Architecture):
    """What CLIP's two encoders share: files may have one more level of names than the model, or one fewer."""

    splits = {}
    level: ClassVar[str]  # the prefix of names that transformers dropped in version 5. Files come with and without it
    projection: ClassVar[str]  # the one module whose name never has the prefix

    def adopt(self, contents: StoredModel) -> None:
        old = f"{self.level}."
        prefix = old if hasattr(self.model, self.level) else ""
        contents.rename(lambda name: name if name == self.projection else prefix + name.removeprefix(old))


class ClipText(_Clip):
    """CLIP's text encoder, without its final projection."""

    classes = ("CLIPTextModel",)
    level, projection = "text_model", "text_projection"
    fused = (("q_proj", "k_proj", "v_proj"),)
    unused = {"*embeddings.position_ids": "recomputed", "text_projection.*": "the output is taken before it"}
    adapter_names = {  # as diffusers wrote them before it used PEFT
        f"text_model.encoder.layers.#.self_attn.to_{part}": f"text_model.encoder.layers.#.self_attn.{part}_proj"
        for part in ("q", "k", "v", "out")
    }


class ClipVision(_Clip):
    """Wan 2.1 conditions on it."""

    classes = ("CLIPVisionModel", "CLIPVisionModelWithProjection")
    level, projection = "vision_model", "visual_projection"
    unused = {"*embeddings.position_ids": "recomputed", "visual_projection.*": "the output is taken before it"}
