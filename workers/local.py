"""The three stages one after another in this process, for calibration, comparison and benchmarks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ..api.model_info import ModelInfo
from ..api.model_options import ModelOptions
from ..api.options import STAGES
from ..api.request import resolve
from ..kernels.backend import Target
from ..protos.v1.api_pb2 import GenerateRequest
from .memory import check_fit
from .model import Model
from .preflight import preflight
from .rpc.engine import stop_if_not_finite
from .stages import load_stage


@dataclass(frozen=True)
class LocalResult:
    data: bytes
    timings: dict[str, float]
    cached_steps: int = 0


class LocalPipeline:
    """A whole pipeline on one device. `check` sees what the model accepts before a weight is read, and may raise."""

    def __init__(
        self,
        options: ModelOptions | Model,
        device: torch.device | str = "cpu",
        check: Callable[[ModelInfo], object] | None = None,
        on_load: Callable[[float], None] = lambda share: None,
    ) -> None:
        device = torch.device(device)
        self.model = options if isinstance(options, Model) else Model(options, device.type)
        check_fit(preflight(self.model, {}, Target.of(device)), device, bool(self.model.options.offload))
        if check:
            check(self.model.info)

        def report(before: int, share: float) -> None:
            on_load((before + share) / len(STAGES))

        self.stages = {
            name: load_stage(self.model, name, device, on_load=partial(report, n)) for n, name in enumerate(STAGES)
        }

    def generate(self, request: GenerateRequest) -> LocalResult:
        def on_step(step: int, steps: int, finite: bool, prediction: bytes = b"", cached_steps: int = 0) -> None:
            stop_if_not_finite(step, steps, finite)
            cached.append(cached_steps)

        cached = [0]
        request, data, timings = resolve(request, self.model.info), b"", {}
        for name, stage in self.stages.items():
            start = time.perf_counter()
            data = stage.run(request, data, on_step)
            timings[name] = time.perf_counter() - start
        return LocalResult(data, timings, cached[-1])
