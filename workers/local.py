"""All stages one after another in this process, for calibration, comparison and benchmarks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..api.memory import Measures
from ..api.model_info import CheckRequests
from ..api.model_options import ModelOptions
from ..api.request import resolve
from ..kernels.backend import Target
from ..protos.v1.api_pb2 import GenerateRequest
from .engine.interface import StepResult
from .fit import MemoryPlanner, check_host, measures_to_fit, request_to_plan_for
from .memory import check_fit, free_memory
from .model import Model
from .preflight import preflight
from .stages import Stage, load_stage
from .weight_digests import weight_digests


@dataclass(frozen=True)
class LocalResult:
    data: bytes
    timings: dict[str, float]  # seconds, by stage
    cached_steps: int = 0


def fit_in_process(model: Model, device: torch.device, check: CheckRequests) -> Measures:
    """Check a model from its headers, and choose the measures that fit all stages on one device."""
    plans = preflight(model, {}, Target.of(device))
    requests = check(model.info)
    if device.type == "cpu":
        check_fit(plans, device)
        return Measures()
    planner = MemoryPlanner(model, plans, request_to_plan_for(model.info, requests))
    needs = replace(planner.needs(plans, {}), one_process=True)
    measures = measures_to_fit(needs, [model.family.stages], free_memory(device))
    check_host({stage: plans[stage] for stage in model.family.stages if measures.of(stage)})
    return measures


class LocalPipeline:
    """A whole pipeline on one device.

    `check` sees what the model accepts before any weight is read, and may raise. It returns the
    requests to make room for.
    """

    def __init__(
        self,
        options: ModelOptions | Model,
        device: torch.device | str = "cpu",
        check: CheckRequests = lambda info: (),
        on_load: Callable[[float], None] = lambda share: None,
    ) -> None:
        device = torch.device(device)
        self.model = options if isinstance(options, Model) else Model(options, device.type)
        self.measures = fit_in_process(self.model, device, check)

        names = self.model.family.stages

        def report_share(stages_loaded: int, share: float) -> None:
            on_load((stages_loaded + share) / len(names))

        self.stages: dict[str, Stage] = {}
        for index, name in enumerate(names):
            self.stages[name] = load_stage(
                self.model,
                name,
                device,
                on_load=partial(report_share, index),
                measures=self.measures,
            )
        if isinstance(options, ModelOptions):  # a caller's own Model may have no files
            self.model.weight_digests = weight_digests(self.model)

    def generate(self, request: GenerateRequest) -> LocalResult:
        request = resolve(request, self.model.info)
        data = b""
        timings = {}
        cached_steps = 0

        def on_step(steps_done: int, total_steps: int, result: StepResult) -> None:
            nonlocal cached_steps
            cached_steps = result.cached_steps

        for name, stage in self.stages.items():
            start = time.perf_counter()
            data = stage.run(request, data, on_step)
            timings[name] = time.perf_counter() - start
        return LocalResult(data, timings, cached_steps)
