"""The one stage of a classic pipeline, which encodes, denoises and decodes in a single call."""

from dataclasses import dataclass
from typing import cast

import torch

from ...api.errors import InvalidRequest, SnapshotRejected
from ...protos.v1.api_pb2 import GenerateRequest
from ..engine.interface import OnBlock, PendingSnapshot, StepResult
from ..engine.state import RequestState
from ..engine.stepped_call import SteppedCall
from ..families.generic.classic import ClassicFamily
from ..families.generic.probe import is_refusal
from ..families.generic.prompts import PromptWatch
from ..media.channels import without_unwanted_channels
from ..media.repaint import blend_repaint
from ..provenance import describe_run
from .denoise import DenoiseStage
from .prompt_length import length_for_whole_prompts


@dataclass(eq=False)
class CallState(RequestState):
    """A request whose steps are those of a suspended call."""

    call: SteppedCall | None = None

    @property
    def steps_done(self) -> int:
        return self.call.steps_done if self.call else 0

    @property
    def total_steps(self) -> int:
        return self.call.total_steps if self.call else 0

    def clear(self) -> None:
        if self.call is not None:
            self.call.close()
            self.call = None
        super().clear()


class ClassicStage(DenoiseStage):
    """Takes a request to its output file. Its models are loaded and changed as a denoiser's are."""

    def begin(
        self, request: GenerateRequest, inputs: bytes, on_block: OnBlock | None = None
    ) -> RequestState:
        state = CallState(request, inputs, self.adapters.choose(request))
        with self._released_on_error(state):
            self._guarded(lambda: self._begin(state, on_block))
        return state

    def capture(self, state: RequestState) -> PendingSnapshot:
        raise NotImplementedError("a classic pipeline cannot be paused")

    def resume(self, request: GenerateRequest, snapshot: bytes) -> RequestState:
        raise SnapshotRejected("a classic pipeline cannot be resumed")

    @property
    def _classic(self) -> ClassicFamily:
        return cast(ClassicFamily, self.family)

    def _begin(self, state: RequestState, on_block: OnBlock | None) -> None:
        assert isinstance(state, CallState)
        request = state.request
        if request.prompt and "prompt" not in self._classic.signature.names:
            raise InvalidRequest("prompt must be empty, because this pipeline reads none")
        arguments = self._classic.arguments(request)
        reads_whole = request.long_prompt == "whole"
        if reads_whole:
            length = length_for_whole_prompts(request, self.family, self.model.info)
            if length:
                arguments["max_sequence_length"] = length
        watch = PromptWatch()
        pipeline = self._classic.pipeline(self.components, watch)
        # Some pipelines draw noise without their generator. It too must be the same on every rank.
        torch.manual_seed(request.seed)
        state.call = SteppedCall(pipeline, arguments, request.steps)
        try:
            self._step(state, on_block)
        except (ValueError, TypeError) as error:
            if is_refusal(error):
                raise InvalidRequest(f"the pipeline refuses this request: {error}") from error
            raise
        if reads_whole:
            watch.check()

    def _step(self, state: RequestState, on_block: OnBlock | None) -> StepResult:
        tiling = self._classic.tiling(self.components, state.request)
        with self._running(state, on_block), tiling:
            _call_of(state).advance()
        return StepResult(finite=True)  # the latents are out of reach, so the frames are checked

    def _finish(self, state: RequestState, on_block: OnBlock | None) -> bytes:
        request = state.request
        media = self._classic.result(_call_of(state).output, request)
        if self.axes.tp.rank > 0 or self.axes.sp.rank > 0:
            return b""  # only rank 0's result is fetched
        if request.HasField("mask"):
            media = blend_repaint(media, request)
        media = without_unwanted_channels(media, request)
        return media.encode(request, describe_run(self.model, self.adapters, self.device, request))


def _call_of(state: RequestState) -> SteppedCall:
    if not isinstance(state, CallState) or state.call is None:
        raise ValueError("the request has been released")
    return state.call
