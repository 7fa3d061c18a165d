"""What a worker needs from a loaded stage. This module does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ...api.catalog import StageSpec
from ...api.lora import LoraOption
from ...protos.internal.stage_pb2 import KeyShare
from ...protos.v1.api_pb2 import GenerateRequest, Worker

# Every rank calls this between a model's blocks. It raises to stop the request.
OnBlock = Callable[[], None]
# Receives the share of a stage's layers that has been read from files.
OnLoad = Callable[[float], None]
# Serializes a captured state. It may run on another thread, while later steps run.
PendingSnapshot = Callable[[], bytes]


@dataclass(frozen=True)
class StepResult:
    """What one denoising step reports."""

    finite: bool  # whether the latents are free of NaN and infinity
    cached_steps: int = 0  # how many of the steps so far a step cache has skipped
    prediction: bytes = b""  # an input for the decode stage, when a preview is due


@dataclass(frozen=True)
class AdapterReport:
    """The cost and the effect of an adapter on one rank."""

    nbytes: int
    changed: Sequence[int]  # for each of its files, the number of layers that it changes
    unused: Sequence[str] = ()


class StepCounts(Protocol):
    """The part of a request's state that the worker uses."""

    key_share: KeyShare  # the worker sets it before the first `step` or `finish`

    @property
    def steps_done(self) -> int: ...

    @property
    def total_steps(self) -> int:
        """Zero in a stage that has no denoising loop."""

    @property
    def revised_prompt(self) -> str | None:
        """The enhancer's prompt, once the last stage has finished."""


State = TypeVar("State", bound=StepCounts)


class Engine(Protocol[State]):
    """One rank of one stage. All ranks of a replica make the same calls in the same order.

    A request is `begin` or `resume`, then `step` until all its steps are done, then `finish`.
    `release` follows, however the request ends. Calls for different requests may be interleaved.

    An engine holds one part, which several models may share. The methods from `use_model` to
    `close` are called only between requests, and use no collectives.
    """

    def begin(self, request: GenerateRequest, inputs: bytes, on_block: OnBlock) -> State:
        """Start from the previous stage's result, and run all that precedes the first step."""

    def step(self, state: State, on_block: OnBlock) -> StepResult:
        """Run the next denoising step."""

    def finish(self, state: State, on_block: OnBlock) -> bytes:
        """Run all that follows the last step, and return the stage's result."""

    def release(self, state: State) -> None:
        """Give back the memory that the request holds on this rank."""

    def capture(self, state: State) -> PendingSnapshot:
        """Freeze the state between two steps. Only rank 0 calls the returned function."""

    def resume(self, request: GenerateRequest, snapshot: bytes) -> State:
        """Rebuild a captured state. Every rank raises `SnapshotRejected` if it does not fit."""

    def add_adapter(
        self, name: str, files: Sequence[LoraOption], max_bytes: float
    ) -> AdapterReport:
        """Load an adapter that requests can name. Raises ValueError if a file does not fit.

        It also raises that as soon as the adapter takes more than `max_bytes`.
        """

    def remove_adapter(self, name: str) -> None: ...

    def use_model(self, spec: StageSpec) -> None:
        """Get ready to run this model, which has this part. It may follow `park`, or a failure."""

    def runs_from_host(self) -> bool:
        """Whether the weights are in host memory even while it runs, as they are on a CPU."""

    def host_bytes(self) -> int:
        """The host memory that it takes while it is parked."""

    def copy_to_host(self) -> None:
        """Keep a copy of the weights in host memory, unless it has one."""

    def park(self) -> None:
        """Give up the device, and wait in host memory for `use_model`."""

    def close(self) -> None:
        """Free the weights, wherever they are. The engine is not used again."""

    def describe(self) -> Worker: ...

    def device_memory(self) -> int | None: ...
