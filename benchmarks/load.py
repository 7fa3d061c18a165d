"""Time and peak memory of loading synthetic FLUX checkpoints on the CPU. Linux only.

    python benchmarks/load.py [--small] [--json] [--repeats N] [--scratch DIR]

Each load runs in a process of its own, with the files in the page cache. A rank needs no peers to load, so rank 0 is
measured alone. Quantized layers go to the reference back end, which keeps them as the loader hands them over.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file
from torch import Tensor

from quadtone.kernels.backend import Target
from quadtone.loader.files.checkpoint import open_checkpoint
from quadtone.loader.fill import fill
from quadtone.loader.planning.options import LoadOptions
from quadtone.loader.planning.plan import make_plan
from quadtone.loader.planning.skeleton import build_skeleton
from quadtone.loader.shard import Ranks

DTYPE = torch.bfloat16
# Nunchaku's layers: outputs and inputs, in widths of the model.
STREAM = {"qkv_proj{}": (3, 1), "out_proj{}": (1, 1), "mlp{}_fc1": (4, 1), "mlp{}_fc2": (1, 4)}
Load = Callable[[Path], int]  # returns the bytes that it holds


def noise(*shape: int, dtype: torch.dtype = DTYPE) -> Tensor:
    """One random row, repeated: the values do not affect loading, and drawing them all would take longer."""
    row = torch.rand(shape[-1]) + 0.5 if dtype.is_floating_point else torch.randint(127, shape[-1:])
    return row.to(dtype).expand(shape).contiguous()


def nunchaku_block(width: int, streams: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    for stream in streams:
        for name, (outputs, inputs) in STREAM.items():
            n, k = outputs * width, inputs * width
            shapes = {"wscales": (k // 64, n), "smooth": (k,), "lora_down": (k, 32), "lora_up": (n, 32), "bias": (n,)}
            yield f"{name.format(stream)}.qweight", noise(n, k // 2, dtype=torch.int8)
            yield from ((f"{name.format(stream)}.{suffix}", noise(*shape)) for suffix, shape in shapes.items())
        name, n = (f"norm1{stream}.linear", 6 * width) if len(streams) == 2 else ("norm.linear", 3 * width)
        yield f"{name}.qweight", noise(n // 4, width // 2, dtype=torch.int32)
        yield from ((f"{name}.{suffix}", noise(width // 64, n)) for suffix in ("wscales", "wzeros"))
        yield f"{name}.bias", noise(n)


def write(folder: Path, kind: str, heads: int, blocks: int) -> None:
    """As many double blocks as single ones."""
    sizes = {"joint_attention_dim": 128 * heads, "num_layers": blocks, "num_single_layers": blocks}
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_attention_heads=heads, **sizes)
    model.save_config(folder)
    packed = kind == "nunchaku int4"
    shapes = {key: like.shape for key, like in model.state_dict().items()}
    tensors = {k: noise(*shape) for k, shape in shapes.items() if not packed or "blocks" not in k or "attn.norm" in k}
    for index in range(blocks if packed else 0):
        for prefix, streams in (("transformer_blocks", ("", "_context")), ("single_transformer_blocks", ("",))):
            tensors |= {f"{prefix}.{index}.{key}": tensor for key, tensor in nunchaku_block(128 * heads, streams)}
    metadata = {"quantization_config": json.dumps({"method": "svdquant"})} if packed else {"format": "pt"}
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors", metadata)


def quadtone(degree: int, quantization: str | None, folder: Path) -> int:
    checkpoint, options = open_checkpoint(folder), LoadOptions(quantization, backend="reference")
    plan = make_plan(build_skeleton(checkpoint.config, DTYPE), checkpoint, options, Ranks(0, degree), Target("cpu"))
    return fill(plan, torch.device("cpu")).weight_bytes


def diffusers(disable_mmap: bool, folder: Path) -> int:
    model = FluxTransformer2DModel.from_pretrained(folder, torch_dtype=DTYPE, disable_mmap=disable_mmap)
    for parameter in () if disable_mmap else model.parameters():
        parameter.data = parameter.data.clone()  # until now it only mapped the file
    return sum(parameter.nbytes for parameter in model.parameters())


def loads(kind: str) -> dict[str, Load]:
    ours: dict[str, Load] = {f"TP={degree}": partial(quadtone, degree, None) for degree in (1, 4)}
    if kind != "dense":
        return ours
    ours |= {f"online fp8, TP={degree}": partial(quadtone, degree, "fp8") for degree in (1, 4)}
    return ours | {"diffusers, copied": partial(diffusers, False), "diffusers, disable_mmap": partial(diffusers, True)}


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(load: Load, folder: Path, warm_up: Path) -> tuple[float, float, int, int]:
    load(warm_up)  # so that the idle process already has the libraries' code in memory
    idle, start, cpu = memory("VmRSS"), time.perf_counter(), time.process_time()
    held = load(folder)
    return time.perf_counter() - start, time.process_time() - cpu, memory("VmHWM") - idle, held


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def run(scratch: Path, small: bool, repeats: int) -> Iterator[dict[str, Any]]:
    for kind, depths in {"dense": (1, 3), "nunchaku int4": (3, 9)}.items():
        apart(write, scratch / kind, kind, 4, 1)
        for blocks in (1,) if small else depths:
            apart(write, folder := scratch / "measured", kind, 4 if small else 24, blocks)
            sizes = [t.dtype.itemsize * torch.Size(t.shape).numel() for t in open_checkpoint(folder).tensors.values()]
            for name, load in loads(kind).items():
                runs = [apart(measure, load, folder, scratch / kind) for _ in range(repeats)]
                seconds, cpu, peaks, held = zip(*runs, strict=True)
                figures = {"seconds": min(seconds), "cpu_seconds": min(cpu), "held": held[0], "peak": max(peaks)}
                limit = None if "diffusers" in name else int(1.25 * held[0]) + max(sizes)
                yield {"checkpoint": kind, "stored": sum(sizes), "load": name, **figures, "limit": limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny checkpoints, to check that the benchmark runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    parser.add_argument("--repeats", type=int, default=3, help="the best time and the highest peak are given")
    parser.add_argument("--scratch", type=Path, help="where to write the checkpoints, of up to 3.1 GB")
    arguments = parser.parse_args()
    if not arguments.json:
        print(
            "| Checkpoint | GB | Load | Seconds | CPU seconds | Held, GB | Peak, GB | Limit, GB |\n" + "|---" * 8 + "|"
        )
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        for row in run(Path(scratch), arguments.small, arguments.repeats):
            stored, *sizes = (
                f"{row[key] / 1e9:.2f}" if row[key] else "" for key in ("stored", "held", "peak", "limit")
            )
            cells = [
                row["checkpoint"],
                stored,
                row["load"],
                f"{row['seconds']:.2f}",
                f"{row['cpu_seconds']:.2f}",
                *sizes,
            ]
            print(json.dumps(row) if arguments.json else f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
