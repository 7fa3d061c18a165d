"""The most bytes that torch's CPU allocator holds, beyond the weights, while one block of each kind runs."""

import math
from itertools import accumulate
from typing import Any

import torch

from parallel.cases import CASES, PROMPT_TOKENS
from quadtone.api.mesh import Mesh
from quadtone.loader.fill import fill
from quadtone.loader.shard import Ranks
from quadtone.planner.work import Denoiser
from quadtone.workers.families.base import TokenCounts

CPU = torch.device("cpu")
# Each model at a quarter of its width, and two sizes of picture or video with their grids of tokens.
QUARTER = {"num_layers": 1, "num_attention_heads": 6}
SQUARES = {"512×512": (1, 32, 32), "1024×1024": (1, 64, 64)}
RUNS = {
    "FLUX.1": (QUARTER | {"num_single_layers": 1}, SQUARES),
    "Wan 14B": (
        QUARTER | {"num_attention_heads": 10, "ffn_dim": 3456},
        {"416×240, 9 frames": (3, 15, 26), "832×480, 5 frames": (2, 30, 52)},
    ),
    "Qwen-Image": (QUARTER, SQUARES),
}


def peak_bytes(model: Any, inputs: dict[str, Any]) -> int:
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        model(**inputs)
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(small: bool) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for name, (config, sizes) in list(RUNS.items())[: 1 if small else None]:
        plan = CASES[name].plan(Ranks(), CPU, "float32", **config)
        denoisers = {size: Denoiser(plan, TokenCounts(math.prod(grid), PROMPT_TOKENS)) for size, grid in sizes.items()}
        fill(plan, CPU)
        for size, grid in sizes.items():
            peak = peak_bytes(plan.model, CASES[name].inputs(grid, CPU, torch.float32))
            estimate = denoisers[size].work(Mesh()).activation_bytes
            megabytes = {"Measured, MB": round(peak / 1e6), "Planner, MB": round(estimate / 1e6)}
            rows.append({"Model": name, "Size": size, **megabytes, "Ratio": round(estimate / peak, 2)})
    return rows
