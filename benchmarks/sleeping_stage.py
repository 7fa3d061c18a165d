"""A stage that sleeps in place of computing, so that a small machine can stand for many GPUs."""

import hashlib
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quadtone.api.catalog import StageSpec
from quadtone.api.lora import LoraOption
from quadtone.api.model_info import ModelInfo
from quadtone.protos.internal.stage_pb2 import KeyShare
from quadtone.protos.v1.api_pb2 import GenerateRequest, Worker
from quadtone.workers.engine.interface import AdapterReport, OnBlock, PendingSnapshot, StepResult

MODEL = ModelInfo(
    name="none",
    family="none",
    defaults={"steps": 4, "width": 16, "height": 16},
    optional=frozenset({"first_frame"}),
    size_step=16,
    max_sequence_length=1,
    warm_up={"steps": 1},
)
SNAPSHOT_HEADER = struct.Struct("<I32s")  # the steps done, and the digest


@dataclass(frozen=True)
class Costs:
    """What each stage pretends to cost."""

    seconds: Mapping[str, float] = field(default_factory=dict)  # by stage; for denoise, of a step
    result_bytes: Mapping[str, int] = field(default_factory=dict)  # by stage
    snapshot_bytes: int = 0
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # by stage: from files
    switch_seconds: Mapping[str, float] = field(default_factory=dict)  # by stage: from host memory
    weight_bytes: Mapping[str, int] = field(default_factory=dict)  # by stage


@dataclass
class SleepingState:
    digest: bytes
    total_steps: int
    steps_done: int = 0
    revised_prompt: str | None = None
    key_share: KeyShare = field(default_factory=KeyShare)


class SleepingStage:
    """Its result is a hash of the model, the request, the input, the adapters and every step."""

    def __init__(self, stage: str, costs: Costs) -> None:
        self.stage = stage
        self.costs = costs
        self.adapters: dict[str, bytes] = {}
        self.model_id = ""
        self.is_parked = False
        time.sleep(costs.load_seconds.get(stage, 0))

    def begin(self, request: GenerateRequest, inputs: bytes, on_block: OnBlock) -> SleepingState:
        parts = [self.model_id.encode(), request.SerializeToString(), inputs[:32]]
        parts += [self.adapters[name] for name in request.use_lora]
        total_steps = request.steps if self.stage == "denoise" else 0
        return SleepingState(hashlib.sha256(b"".join(parts)).digest(), total_steps)

    def step(self, state: SleepingState, on_block: OnBlock) -> StepResult:
        time.sleep(self.costs.seconds.get(self.stage, 0))
        state.digest = hashlib.sha256(state.digest).digest()
        state.steps_done += 1
        return StepResult(finite=True)

    def finish(self, state: SleepingState, on_block: OnBlock) -> bytes:
        if self.stage != "denoise":
            time.sleep(self.costs.seconds.get(self.stage, 0))
        return state.digest.ljust(self.costs.result_bytes.get(self.stage, 0))

    def release(self, state: SleepingState) -> None:
        pass

    def capture(self, state: SleepingState) -> PendingSnapshot:
        header = SNAPSHOT_HEADER.pack(state.steps_done, state.digest)
        return lambda: header.ljust(self.costs.snapshot_bytes)

    def resume(self, request: GenerateRequest, snapshot: bytes) -> SleepingState:
        steps_done, digest = SNAPSHOT_HEADER.unpack_from(snapshot)
        return SleepingState(digest, request.steps, steps_done)

    def add_adapter(
        self, name: str, files: Sequence[LoraOption], max_bytes: float
    ) -> AdapterReport:
        self.adapters[name] = Path(files[0].source).read_bytes()
        return AdapterReport(len(self.adapters[name]), [1])

    def remove_adapter(self, name: str) -> None:
        del self.adapters[name]

    def use_model(self, spec: StageSpec) -> None:
        if self.is_parked:
            time.sleep(self.costs.switch_seconds.get(self.stage, 0))
        self.is_parked = False
        self.model_id = spec.model_id

    def runs_from_host(self) -> bool:
        return False

    def host_bytes(self) -> int:
        return self.costs.weight_bytes.get(self.stage, 0)

    def copy_to_host(self) -> None:
        pass

    def park(self) -> None:
        self.is_parked = True

    def close(self) -> None:
        pass

    def describe(self) -> Worker:
        return Worker(device="none", weight_bytes=self.host_bytes())

    def device_memory(self) -> None:
        return None
