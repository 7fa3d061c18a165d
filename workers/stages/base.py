"""What the stages share: loading one rank's models, and running a request's calls on them."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, TypeVar

import torch

from ...api.catalog import StageSpec
from ...api.errors import SnapshotRejected
from ...api.lora import LoraOption
from ...api.memory import Measures, Offloading
from ...kernels.backend import Target
from ...loader.fill import fill
from ...loader.heap import trim_heap
from ...loader.planning.plan import Plan
from ...loader.planning.report import LoadReport
from ...loader.shard import Ranks
from ...protos.v1.api_pb2 import GenerateRequest, Worker
from ..accelerate.wan_vae import CompiledWanVae, compile_wan_vae
from ..engine.block_wrapper import BlockOptions, BlockWrapper
from ..engine.context import RequestContext
from ..engine.interface import AdapterReport, OnBlock, OnLoad, PendingSnapshot, StepResult
from ..engine.state import RequestState
from ..engine.workflow import Workflow
from ..errors import NonFinite
from ..lora import Adapters
from ..memory import check_fit
from ..model import Model
from ..parallel.mesh import MeshGroups
from .device_errors import guarded
from .model_setup import ModelSetup, ModelSetups
from .packing import unpack_state
from .weights import StageWeights, return_freed_memory

log = logging.getLogger(__name__)

T = TypeVar("T")
OnStep = Callable[[int, int, StepResult], None]  # receives the steps done and the steps in all

# After a shorter request, taking the heap's pages from the system again would slow the next one.
TRIM_HEAP_AFTER_SECONDS = 1


class Stage(ABC):
    """One rank of one stage: its models, and diffusers' blocks that run them.

    It implements `Engine`, and needs neither Ray nor gRPC. A stage without a denoising loop has no
    steps, and does all its work in `finish`.
    """

    name: ClassVar[str]

    def __init__(
        self,
        model: Model,
        device: torch.device,
        axes: MeshGroups,
        shares_device: bool,
        on_load: OnLoad,
        measures: Measures,
    ) -> None:
        self.model = model
        self.model_id = ""  # known once a server has called `use_model`
        self.family = model.family
        self.device = device
        self.axes = axes
        self.shares_device = shares_device
        self.measures = measures
        # With this set, the measures follow each model that the stage is switched to.
        self.choose_measures: Callable[[StageSpec], Measures] | None = None
        self.settings: dict[str, str] = {}  # those that `transform_models` has put in force
        self.reports: dict[str, LoadReport] = {}
        self._block_wrapper = BlockWrapper(device)
        # Offloaded models stay on the device for as long as any request needs them.
        self._active_requests: set[RequestState] = set()

        plans = self._read_weights(on_load)
        self.components = {name: plan.model for name, plan in plans.items()}
        writes_outputs = self.name == model.family.stages[-1]
        self.adapters = Adapters(model, plans, device, takes_digests=writes_outputs)
        self._compiled_vae: CompiledWanVae | None = None
        if "vae" in plans and model.options.compiles(device.type):
            required = bool(model.options.compile)
            self._compiled_vae = compile_wan_vae(plans["vae"].model, required, device)
        self.transform_models(plans)
        adapter_tensors = self.adapters.fixed_tensors()
        self.weights = StageWeights(plans, adapter_tensors, device, self._block_wrapper)
        self.weights.place(self._offloading)
        setup = ModelSetup.build(model, self.name, plans)
        self.workflows = setup.workflows
        self._setups = ModelSetups(self.name, setup, Target.of(device))

    def begin(
        self, request: GenerateRequest, inputs: bytes, on_block: OnBlock | None = None
    ) -> RequestState:
        state = RequestState(request, inputs, self.adapters.choose(request))
        with self._released_on_error(state):
            self._guarded(lambda: self._begin(state, on_block))
        return state

    def step(self, state: RequestState, on_block: OnBlock | None = None) -> StepResult:
        raise NotImplementedError(f"the {self.name} stage has no steps")

    def finish(self, state: RequestState, on_block: OnBlock | None = None) -> bytes:
        return self._guarded(lambda: self._finish(state, on_block))

    def release(self, state: RequestState) -> None:
        state.clear()
        if state in self._active_requests:
            self._guarded(lambda: self._deactivate(state))

    def capture(self, state: RequestState) -> PendingSnapshot:
        raise NotImplementedError(f"the {self.name} stage has no steps")

    def resume(self, request: GenerateRequest, snapshot: bytes) -> RequestState:
        raise SnapshotRejected(f"the {self.name} stage has no steps to resume")

    def run(
        self,
        request: GenerateRequest,
        inputs: bytes,
        on_step: OnStep | None = None,
        on_block: OnBlock | None = None,
    ) -> bytes:
        """Take a request through the whole stage without a pause.

        This is for callers that have no server. A served request is driven by `rpc/runner.py`.
        """
        state = self.begin(request, inputs, on_block)
        try:
            while state.steps_done < state.total_steps:
                result = self.step(state, on_block)
                if on_step is not None:
                    on_step(state.steps_done, state.total_steps, result)
                if not result.finite:
                    raise NonFinite(
                        "the latents hold NaN or infinity "
                        f"after step {state.steps_done} of {state.total_steps}"
                    )
            return self.finish(state, on_block)
        finally:
            self.release(state)

    def add_adapter(
        self, name: str, files: Sequence[LoraOption], max_bytes: float = math.inf
    ) -> AdapterReport:
        return self._guarded(lambda: self.adapters.add(name, files, max_bytes))

    def remove_adapter(self, name: str) -> None:
        self.adapters.remove(name)

    def use_model(self, spec: StageSpec) -> None:
        setup = self._setups.get(spec)
        if self.choose_measures is not None:
            self.measures = self.choose_measures(spec)
        self.model = setup.model
        self.model_id = spec.model_id
        self.family = setup.model.family
        self.workflows = setup.workflows
        self.adapters.use_model(setup.model, setup.plans)

        offloading_changes = self._offloading is not self.weights.offloading
        if offloading_changes:
            self.adapters.set_aside()
        self._guarded(lambda: self.weights.place(self._offloading))
        if offloading_changes:
            self._leave_room_for_others()

    def runs_from_host(self) -> bool:
        return self.device.type == "cpu" or bool(self.weights.offloading)

    def host_bytes(self) -> int:
        return self.weights.host_bytes

    def copy_to_host(self) -> None:
        self._guarded(self.adapters.set_aside)
        self._guarded(self.weights.copy_to_host)

    def park(self) -> None:
        self._guarded(self.adapters.set_aside)
        self._guarded(self.weights.park)
        self._leave_room_for_others()

    def close(self) -> None:
        self.weights.free()
        # Another thread may still ask for the device's memory, but all else can go.
        device = self.device
        for name in vars(self).keys() - {"device"}:
            delattr(self, name)
        return_freed_memory(device)

    def describe(self) -> Worker:
        settings = self._reported_settings()
        worker = Worker(device=str(self.device), settings=settings, slowdowns=self.slowdowns())
        worker.takes_turns = self.measures.turns
        for name, report in self.reports.items():
            worker.weight_bytes += report.weight_bytes
            worker.components[name] = report.summary()
            for backend, count in report.backends.items():
                worker.backends[backend] += count
        return worker

    def device_memory(self) -> int | None:
        if self.device.type != "cuda":
            return None
        return torch.cuda.memory_reserved(self.device)

    def slowdowns(self) -> list[str]:
        """The slower ways that this rank has fallen back on, each with its cure."""
        slowdowns = []
        for name, report in self.reports.items():
            slowdowns += [f"{name}: {text}" for text in report.slowdowns]
        if self._compiled_vae is not None and self._compiled_vae.failure:
            slowdowns.append(f"vae {self._compiled_vae.slowdown()}")
        offloaded_unasked = [] if self.name in self.model.options.offload else [self.name]
        for measure in self.measures.describe(offloaded_unasked):
            slowdowns.append(
                f"{measure}, to fit the GPU's memory. Quantize more of the model, or use more GPUs"
            )
        return slowdowns

    @property
    def in_lockstep(self) -> bool:
        """Whether all ranks run the same blocks, and so can agree to stop before any block."""
        return self.axes.cfg.size == 1

    @property
    def shards(self) -> Ranks:
        """The ranks that divide this stage's weights."""
        return self.axes.tp

    def transform_models(self, plans: Mapping[str, Plan]) -> None:  # noqa: B027
        """Change the models, once they have their weights and before they are offloaded."""

    def _begin(self, state: RequestState, on_block: OnBlock | None) -> None:  # noqa: B027
        """Run all that precedes the first step."""

    @abstractmethod
    def _finish(self, state: RequestState, on_block: OnBlock | None) -> bytes:
        """Run all that follows the last step."""

    def _open_workflow(
        self, request: GenerateRequest, inputs: bytes
    ) -> tuple[Workflow, RequestContext]:
        """Choose the request's workflow, and give it the previous stage's result."""
        workflow = self.workflows[self.family.workflow(request)]
        return workflow, workflow.start(request, unpack_state(inputs, self.device))

    @contextmanager
    def _running(self, state: RequestState, on_block: OnBlock | None) -> Iterator[None]:
        """Set the shared models up for one request. Every use of them happens inside this."""
        was_idle = not self._active_requests
        self._active_requests.add(state)
        if was_idle:
            self.weights.start_work()
        self.adapters.select(state.pass_lora)
        if not self.in_lockstep:
            on_block = None
        options = BlockOptions(on_block, state.step_cache, state.step_modulations)
        with self._block_wrapper.using(options):
            yield

    def _deactivate(self, state: RequestState) -> None:
        """Offload the models if no other request needs them, and hand freed memory back."""
        self._active_requests.remove(state)
        if not self._active_requests:
            self.weights.end_work()
        self._leave_room_for_others()
        if self.device.type == "cpu" and time.monotonic() - state.started > TRIM_HEAP_AFTER_SECONDS:
            trim_heap()

    def _leave_room_for_others(self) -> None:
        if self.device.type == "cuda" and (self.weights.offloading or self.shares_device):
            torch.cuda.empty_cache()  # what torch keeps in reserve is lost to the other stages

    @contextmanager
    def _released_on_error(self, state: RequestState) -> Iterator[None]:
        """For a state that the caller has not received yet, and so cannot release."""
        try:
            yield
        except BaseException:
            self.release(state)
            raise

    def _guarded(self, work: Callable[[], T]) -> T:
        return guarded(work, self.device)

    @property
    def _offloading(self) -> Offloading:
        """The way of offloading that the current model asks for, or needs."""
        if self.name in self.model.options.offload:
            return Offloading.LAYERS
        return self.measures.of(self.name)

    def _read_weights(self, on_load: OnLoad) -> dict[str, Plan]:
        offloading = self._offloading
        target = Target.of(self.device)
        plans = {
            name: self.model.plan(name, self.shards, target, self.name)
            for name in self.model.models(self.name)
        }
        home = torch.device("cpu") if offloading else self.device
        if home != self.device:
            check_fit({self.name: plans}, home, one_rank=True)
        check_fit({self.name: plans}, self.device, offloading is Offloading.LAYERS, one_rank=True)
        total_layers = sum(len(plan.layers) for plan in plans.values())
        layers_read = 0

        def on_layers(count: int) -> None:
            nonlocal layers_read
            layers_read += count
            on_load(layers_read / total_layers)

        for name, plan in plans.items():
            report = fill(plan, self.device, home, on_layers)
            log.info("%s rank %d, %s: %s", self.name, self.shards.rank, name, report.summary())
            log.debug("%s", report)
            self.reports[name] = report
        return plans

    def _reported_settings(self) -> dict[str, str]:
        model = self.model
        settings = {"dtype": model.provenance["dtype"], "activations": model.options.activations}
        replaced = sorted(model.provenance.get("component", {}).items())
        if replaced:
            settings["component"] = ", ".join(f"{name}={source}" for name, source in replaced)
        if model.options.tile_above:
            settings["tile_above"] = str(model.options.tile_above)
        if model.options.lora:
            settings["lora"] = self.adapters.summary
        if self.weights.offloading is Offloading.LAYERS:
            settings["offload"] = "layers"
        elif self.weights.offloading is Offloading.WHEN_IDLE:
            settings["offload"] = "when idle"
        return settings | self.settings
