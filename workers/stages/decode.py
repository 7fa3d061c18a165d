"""The decode stage."""

from collections.abc import Mapping

from ...loader.planning.plan import Plan
from ...loader.shard import Ranks
from ..engine.context import REVISED_PROMPT
from ..engine.interface import OnBlock
from ..engine.state import RequestState
from ..engine.workflow import run_blocks
from ..media.channels import without_unwanted_channels
from ..media.repaint import blend_repaint
from ..parallel.tiles import divide_tiles
from ..provenance import describe_run
from .base import Stage


class DecodeStage(Stage):
    """Turns latents into frames and sound, and those into the bytes of the output file.

    Its ranks divide the tiles of a frame, and each holds the whole VAE.
    """

    name = "decode"

    @property
    def shards(self) -> Ranks:
        return Ranks()

    @property
    def in_lockstep(self) -> bool:
        return not self._divides_tiles

    @property
    def _divides_tiles(self) -> bool:
        return self.axes.tp.size > 1

    def transform_models(self, plans: Mapping[str, Plan]) -> None:
        if self._divides_tiles:
            divide_tiles(plans["vae"].model, self.axes.tp)

    def _finish(self, state: RequestState, on_block: OnBlock | None) -> bytes:
        request = state.request
        with self._running(state, on_block):
            workflow, context = self._open_workflow(request, state.inputs)
            if self._divides_tiles:
                context.use_tiling = True
            run_blocks(workflow.blocks, context)
        if self.axes.tp.rank > 0:
            return b""  # only rank 0's result is fetched
        state.revised_prompt = context.state.get(REVISED_PROMPT)
        media = self.family.media(context.state)
        if request.HasField("mask") and not request.video:
            media = blend_repaint(media, request)
        media = without_unwanted_channels(media, request)
        return media.encode(request, self._provenance(state))

    def _provenance(self, state: RequestState) -> dict[str, object]:
        """What the output's metadata says of the model."""
        provenance = describe_run(self.model, self.adapters, self.device, state.request)
        if self._divides_tiles:
            provenance["tiled"] = True
        if state.revised_prompt is not None:
            provenance[REVISED_PROMPT] = state.revised_prompt
        return provenance
