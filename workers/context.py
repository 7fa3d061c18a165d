"""What a stage knows about the one request that it is running."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ..protos.v1.api_pb2 import GenerateRequest
from .rpc.engine import OnStep


@dataclass(frozen=True)
class RequestContext:
    """The home of all state that belongs to a request, so that none of it reaches the next."""

    request: GenerateRequest
    pipeline: Any  # diffusers' modular pipeline for this stage and this kind of request
    on_step: OnStep
    # Hooks and other changes to the models are entered here. They are undone when the request ends, however it ends.
    cleanup: ExitStack = field(default_factory=ExitStack)

    def generator(self) -> torch.Generator:
        """The request's noise, from its start. It is drawn on the CPU, so that a seed means the same on any device."""
        return torch.Generator("cpu").manual_seed(self.request.seed)
