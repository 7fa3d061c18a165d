"""CLIP's encoders, which are small enough for every rank to hold whole."""

from typing import ClassVar

from ..stored import StoredModel
from .base import Architecture


class _Clip(Architecture):
    splits = {}
    level: ClassVar[str]  # of names. transformers dropped it in version 5, and files of both kinds are about
    projection: ClassVar[str]  # which stands outside that level

    def adopt(self, contents: StoredModel) -> None:
        old = f"{self.level}."
        prefix = old if hasattr(self.model, self.level) else ""
        contents.rename(lambda name: name if name == self.projection else prefix + name.removeprefix(old))


class ClipText(_Clip):
    level, projection = "text_model", "text_projection"
    fused = (("q_proj", "k_proj", "v_proj"),)
    unused = {"*embeddings.position_ids": "recomputed", "text_projection.*": "the output is taken before it"}


class ClipVision(_Clip):
    """Wan 2.1 conditions on it."""

    level, projection = "vision_model", "visual_projection"
    unused = {"*embeddings.position_ids": "recomputed", "visual_projection.*": "the output is taken before it"}
