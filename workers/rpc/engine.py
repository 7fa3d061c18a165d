"""What a worker needs of a stage. Light to import: no torch."""

from collections.abc import Callable
from typing import Protocol

from ...protos.v1.api_pb2 import GenerateRequest, Worker
from ..errors import NonFinite

# Called after each denoising step with the steps done, the steps in all, and whether the latents are finite.
# It raises to stop the stage.
OnStep = Callable[[int, int, bool], None]


class Engine(Protocol):
    def run(self, request: GenerateRequest, inputs: bytes, on_step: OnStep) -> bytes: ...

    def describe(self) -> Worker: ...

    def device_memory(self) -> int | None: ...


def stop_if_not_finite(step: int, steps: int, finite: bool) -> None:
    if not finite:
        raise NonFinite(f"the latents hold NaN or infinity after step {step} of {steps}")
