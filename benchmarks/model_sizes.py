"""Prints the weight bytes that one rank holds of each family, from the loader's plans at the published sizes.

python benchmarks/model_sizes.py

It needs no GPU and no download, and reads no weight.
"""

from typing import Any

import torch
from random_models import FLUX, H3, QWEN_IMAGE, WAN, Pipeline, RandomModel

from quadtone.kernels.backend import Target
from quadtone.loader.errors import CheckpointError
from quadtone.loader.planning.plan import Plan, make_plan
from quadtone.loader.shard import Ranks

DEGREES = (1, 2, 4, 8)
TARGET = Target("cpu")
FAMILIES = {"FLUX.1 dev": FLUX, "Wan2.2-A14B": WAN, "MiniMax-H3": H3, "Qwen-Image": QWEN_IMAGE}


def plan(pipeline: Pipeline, stage: str, component: str, **options: Any) -> Plan:
    model = RandomModel(pipeline, torch.device("cpu"), dtype="bfloat16", backend="reference", **options)
    return model.plan(component, Ranks(), TARGET, stage)


def rank_bytes(whole: Plan, degree: int) -> int:
    divided = make_plan(whole.model, whole.checkpoint, whole.options, Ranks(0, degree), TARGET, whole.architecture)
    return divided.report().weight_bytes


def main() -> None:
    print("| Model | Component | Weights |", " | ".join(f"TP={degree}" for degree in DEGREES), "|")
    print("|---|---|---|" + "--:|" * len(DEGREES))
    reasons = {}
    for family, pipeline in FAMILIES.items():
        encoder = next(name for name in pipeline if name.startswith("text_encoder"))
        rows: list[tuple[str, str, str, dict[str, Any]]] = [
            ("denoise", "transformer", "BF16", {}),
            ("denoise", "transformer", "FP8", {"quantization": "fp8"}),
            ("denoise", "transformer", "4-bit", {"svdquant": True}),
            ("denoise", "transformer", "4-bit, rest FP8", {"svdquant": True, "quantize_rest": "fp8"}),
            ("encode", encoder, "BF16", {}),
            ("encode", encoder, "FP8", {"quantization": f"{encoder}=fp8"}),
        ]
        for stage, component, label, options in rows:
            if "quantize_rest" in options and pipeline is not H3:
                continue
            whole, cells = plan(pipeline, stage, component, **options), []
            for degree in DEGREES:
                try:
                    cells.append(f"{rank_bytes(whole, degree) / 1e9:.1f}")
                except CheckpointError as error:
                    reasons[str(error)] = True
                    cells.append("none")
            print(f"| {family} | `{component}` | {label} |", " | ".join(cells), "|", flush=True)
    print("", *reasons, sep="\n")


if __name__ == "__main__":
    main()
