"""All that a stage holds for one request.

Between calls, only the choice of LoRAs stays on the shared models, and each call selects its own.
So the engine could interleave the steps of several requests, although the server does not.
"""

import time
from dataclasses import dataclass, field

from ...protos.internal.stage_pb2 import KeyShare
from ...protos.v1.api_pb2 import GenerateRequest
from ..accelerate.modulation import ModulationAhead
from ..accelerate.step_cache import StepCache
from ..lora import LoraChoice
from .loop import DenoiseLoop


@dataclass(eq=False)
class RequestState:
    """One request on one rank. No other request reads or changes it, so steps can be interleaved.

    Only the denoise stage has a loop. That holds the latents, and its context holds the request's
    schedulers, guiders and generator.
    """

    request: GenerateRequest
    inputs: bytes  # the previous stage's result
    lora: LoraChoice
    # Whose request it is. Without a server, one caller has all of each cache.
    key_share: KeyShare = field(default_factory=lambda: KeyShare(share=1))
    loop: DenoiseLoop | None = None
    step_cache: StepCache | None = None
    modulations: list[ModulationAhead] = field(default_factory=list)
    unrounded_steps: frozenset[int] = frozenset()  # precise steps, if any layer would round
    revised_prompt: str | None = None  # set by the decode stage, from its inputs
    started: float = field(default_factory=time.monotonic)

    @property
    def steps_done(self) -> int:
        return self.loop.steps_done if self.loop else 0

    @property
    def total_steps(self) -> int:
        return self.loop.total_steps if self.loop else 0

    @property
    def pass_lora(self) -> LoraChoice:
        """The adapters of the pass that the request is in."""
        if self.lora.second_pass is not None and self.loop and self.loop.pass_index > 0:
            return self.lora.second_pass
        return self.lora

    @property
    def step_modulations(self) -> list[ModulationAhead]:
        """The modulations that the next step uses.

        An unrounded step computes its own. Otherwise it would compute later steps' unrounded too,
        which a resumed request would not.
        """
        if self.steps_done in self.unrounded_steps:
            return []
        return self.modulations

    def clear(self) -> None:
        """Let go of every tensor, even if the caller keeps this object."""
        self.inputs = b""
        self.lora = LoraChoice()
        self.loop = None
        self.step_cache = None
        self.modulations = []
