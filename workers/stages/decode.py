from typing import Any

from ..context import RequestContext
from .base import Stage


class DecodeStage(Stage):
    """Turns latents into frames and sound, and those into the bytes of the output file."""

    name = "decode"

    def prepare(self, context: RequestContext) -> dict[str, Any]:
        self.family.prepare_decode(context)
        return {}

    def result(self, context: RequestContext, state: Any, wanted: set[str]) -> bytes:
        return self.family.media(state).encode(context.request, self.model.provenance)
