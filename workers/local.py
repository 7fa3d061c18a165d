"""The three stages one after another in this process, for calibration, comparison and benchmarks."""

import time
from dataclasses import dataclass

import torch

from ..api.model_options import ModelOptions
from ..api.request import STAGES, resolve
from ..kernels.backend import Target
from ..loader.shard import Ranks
from ..protos.v1.api_pb2 import GenerateRequest
from .memory import check_fit
from .model import Model
from .preflight import preflight
from .stages.base import Stage


@dataclass(frozen=True)
class LocalResult:
    data: bytes
    timings: dict[str, float]


class LocalPipeline:
    def __init__(self, options: ModelOptions, device: torch.device | str = "cpu") -> None:
        device = torch.device(device)
        self.model = Model(options, device.type)
        check_fit(preflight(self.model, {}, Target.of(device)), device, bool(options.offload))
        self.stages = {name: Stage(self.model, name, Ranks(), device) for name in STAGES}

    def generate(self, request: GenerateRequest) -> LocalResult:
        request, data, timings = resolve(request, self.model.info), b"", {}
        for name, stage in self.stages.items():
            start = time.perf_counter()
            data = stage.run(request, data)
            timings[name] = time.perf_counter() - start
        return LocalResult(data, timings)
