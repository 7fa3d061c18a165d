"""What a worker needs of a stage. Light to import: no torch."""

from typing import Protocol

from ...protos.v1.api_pb2 import GenerateRequest, Worker
from ..errors import NonFinite


class OnStep(Protocol):
    """Called after each denoising step. It raises to stop the stage."""

    def __call__(self, step: int, steps: int, finite: bool, prediction: bytes = b"", /, cached_steps: int = 0) -> None:
        """The steps done and in all, whether the latents are finite, and a prediction if a preview is due."""


class Engine(Protocol):
    def run(self, request: GenerateRequest, inputs: bytes, on_step: OnStep) -> bytes: ...

    def describe(self) -> Worker: ...

    def device_memory(self) -> int | None: ...


def stop_if_not_finite(step: int, steps: int, finite: bool, prediction: bytes = b"", cached_steps: int = 0) -> None:
    if not finite:
        raise NonFinite(f"the latents hold NaN or infinity after step {step} of {steps}")
