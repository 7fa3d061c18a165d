"""One rank of one stage: its models, and the blocks that run them. It needs neither Ray nor gRPC."""

import gc
import logging
import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.modular_pipelines import PipelineState

from ...kernels.backend import Target
from ...loader.fill import fill
from ...loader.planning.report import LoadReport
from ...loader.shard import Ranks
from ...protos.v1.api_pb2 import GenerateRequest, Worker
from ..accelerate.offload import Offload
from ..errors import OutOfMemory, WorkerBroken
from ..lora import Adapters
from ..memory import check_fit, is_streamed
from ..model import Model
from ..rpc.engine import OnStep, stop_if_not_finite
from .blocks import needed_after, split_stages, watch_steps
from .prompt_cache import PromptCache
from .state import pack, unpack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workflow:
    pipeline: Any
    needed_later: set[str]


class Stage:
    def __init__(
        self, model: Model, name: str, ranks: Ranks, device: torch.device, shares_device: bool = False
    ) -> None:
        self.model, self.name, self.device, self.shares_device = model, name, device, shares_device
        self.reports: dict[str, LoadReport] = {}
        self.settings = {"dtype": model.provenance["dtype"], "activations": model.options.activations}
        if replaced := model.provenance.get("component"):
            self.settings["component"] = ", ".join(f"{name}={source}" for name, source in sorted(replaced.items()))
        self.offloads: list[Offload] = []
        self.cache = PromptCache() if name == "encode" else None
        self.components = self._load(ranks)
        self.workflows = {key: self._assemble(blocks) for key, blocks in model.family.workflows().items()}
        self._on_step: OnStep = stop_if_not_finite

    def run(self, request: GenerateRequest, inputs: bytes, on_step: OnStep = stop_if_not_finite) -> bytes:
        """From the previous stage's result to this one's. The last stage's is the output file."""
        if self.cache and (result := self.cache.get(request)):
            return result
        result, shortage = b"", None
        try:
            with self._at_work():
                result = self._run(request, inputs, on_step)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                shortage = str(error)
            elif isinstance(error, torch.AcceleratorError) or re.search(
                r"(CUDA|HIP) error|Error \[(CUDA|HIP)", str(error)
            ):
                raise WorkerBroken(str(error)) from error  # such an error stays with the process
            else:
                raise
        if shortage is not None:
            # Only out here has the traceback let go of the step's tensors, which other stages may need the room of.
            gc.collect()
            torch.cuda.empty_cache()
            raise OutOfMemory(shortage)
        if self.cache:
            self.cache.put(request, result)
        return result

    def describe(self) -> Worker:
        worker = Worker(device=str(self.device), settings=self.settings)
        for name, report in self.reports.items():
            worker.weight_bytes += report.weight_bytes
            worker.components[name] = report.summary()
            for backend, count in report.backends.items():
                worker.backends[backend] += count
        return worker

    def device_memory(self) -> int | None:
        return torch.cuda.memory_reserved(self.device) if self.device.type == "cuda" else None

    def _at_work(self) -> ExitStack:
        with ExitStack() as stack:
            if (self.offloads or self.shares_device) and self.device.type == "cuda":
                stack.callback(torch.cuda.empty_cache)  # what torch keeps in reserve is lost to other processes
            for offload in self.offloads:
                stack.enter_context(offload.active())
            for name in self.reports if self.name == "denoise" else ():
                hook = self.components[name].register_forward_pre_hook(self._override, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            return stack.pop_all()

    def _override(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | self.model.family.denoiser_overrides()

    def _run(self, request: GenerateRequest, inputs: bytes, on_step: OnStep) -> bytes:
        family, self._on_step = self.model.family, on_step
        workflow, given = self.workflows[family.workflow(request)], family.inputs(request)
        carried = unpack(inputs, self.device) if inputs else {"values": {}, "kwargs_mapping": {}}
        values = given | carried["values"]
        values |= {name: values[name].cpu() for name in family.on_host if name in values}
        if self.name == "encode":  # it draws no noise, which is why its result can serve any seed
            values |= family.pictures(request)
        elif self.name == "denoise":
            values["generator"] = torch.Generator("cpu").manual_seed(request.seed)
        self.adapters.select(request)
        family.configure(self.name, workflow.pipeline, request)
        state = workflow.pipeline(state=PipelineState(values, carried["kwargs_mapping"]))
        if self.name == "decode":
            return family.media(state).encode(request, self.model.provenance)
        # The next stage has the request, so it is sent only what this one and those before it have produced.
        grouped = (
            {name for names in state.kwargs_mapping.values() for name in names} if self.name == "encode" else set()
        )
        sent = {
            name: value
            for name, value in state.values.items()
            if name in workflow.needed_later | grouped and not (name in given and _same(value, given[name]))
        }
        return pack({"values": sent, "kwargs_mapping": state.kwargs_mapping})

    def _after_step(self, block_state: Any, index: int) -> None:
        self._on_step(index + 1, len(block_state.timesteps), bool(block_state.latents.isfinite().all()))

    def _load(self, ranks: Ranks) -> dict[str, Any]:
        model = self.model
        offload, target = bool(model.options.offload), Target.of(self.device)
        plans = {name: model.plan(name, ranks, target, self.name) for name in model.models(self.name)}
        check_fit({self.name: plans}, self.device, offload, one_rank=True)
        for name, plan in plans.items():
            self.reports[name] = fill(plan, self.device, torch.device("cpu") if offload else None)
            log.info("%s rank %d, %s: %s", self.name, ranks.rank, name, self.reports[name].summary())
            log.debug("%s", self.reports[name])
        self.adapters = Adapters(model, plans, self.device)
        if model.options.lora:
            self.settings["lora"] = self.adapters.summary
        if self.name == "denoise":
            for plan in plans.values():
                self._accelerate(plan.model)
        if offload:
            self.offloads = [Offload(plan.model, self.device, is_streamed(name)) for name, plan in plans.items()]
            self.settings["offload"] = "layers"
        names = model.family.components()[self.name]
        return {name: plans[name].model if name in plans else model.load_helper(name) for name in names}

    def _accelerate(self, transformer: Any) -> None:
        if self.model.options.attention == "fp8":
            from ..accelerate.attention import use_fp8_attention

            self.settings["attention"] = use_fp8_attention(transformer, self.device)
        if self.model.options.compile:
            self.settings["compile"] = "blocks"
            if not self.model.options.offload:
                transformer.compile_repeated_blocks(fullgraph=True)
                return
            # That would also trace the hooks which fetch a block's weights.
            for block in transformer.modules():
                if type(block).__name__ in transformer._repeated_blocks:
                    block.forward = torch.compile(block.forward, fullgraph=True)

    def _assemble(self, blocks: Any) -> Workflow:
        stages = split_stages(blocks)
        watch_steps(stages[self.name], self._after_step)
        pipeline = stages[self.name].init_pipeline()
        known = pipeline.component_names
        pipeline.register_components(**{name: part for name, part in self.components.items() if name in known})
        for name in self.model.family.geometry().get(self.name, ()):
            # Not registered, or diffusers might take the meta device for the pipeline's own.
            setattr(pipeline, name, self.model.skeleton(name))
        return Workflow(pipeline, needed_after(self.name, stages))


def _same(value: Any, given: Any) -> bool:
    return type(value) is type(given) and not isinstance(value, torch.Tensor) and bool(value == given)
