"""FLUX.1-schnell at its published size, with random weights, served through Ray on the CPU. Linux only.

    python benchmarks/full_size.py FOLDER [--small] [--json] [--write-only] [--size PIXELS] [--steps N]

The first run writes 17 GB into FOLDER, and later ones reuse it. The denoiser runs at TP=2 and T5 is quantized to FP8
as it loads. That takes about 17 GB of memory. The picture is left in FOLDER.

A worker's memory is given above that of an idle worker: the same rank serving a model of a few megabytes, after one
small request. That one has the libraries and the compiled kernels in memory, and next to no weights.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from flux_files import SCHNELL, SMALL, write_pipeline
from load import apart, memory
from timing import markdown

from quadtone.api.config import load_config
from quadtone.client import Client, Progress
from quadtone.cluster.launch import check_model, launch
from quadtone.gateway.credentials import Credentials

Figures = dict[str, Any]

PROMPT_TOKENS = 256  # the length that schnell was trained with
SETTINGS = {"tp": 2, "quantization": "text_encoder_2=fp8", "device": "cpu", "port": 0, "warm_up": False}


@contextmanager
def serving(folder: Path) -> Iterator[Client]:
    config = load_config(model=str(folder), **SETTINGS)
    with launch(config, check_model(config), Credentials()) as deployment:
        deployment.wait_ready()
        with Client(deployment.address) as client:
            yield client


def workers(client: Client) -> dict[str, dict[str, Any]]:
    return {
        f"{worker.stage} {worker.rank}": {
            "backends": dict(worker.backends),
            "weights": worker.weight_bytes,
            "resident": memory("VmRSS", worker.pid),
            "peak": memory("VmHWM", worker.pid),
        }
        for worker in client.info().workers
    }


def run(folder: Path, size: int, steps: int, tokens: int) -> Figures:
    """Start a server, and make one picture."""
    start, ends = time.monotonic(), {}

    def note(event: Progress) -> None:
        if event.stage == "denoise" and event.step:
            ends[event.step] = time.monotonic()

    with serving(folder) as client:
        seconds, loaded = time.monotonic() - start, workers(client)
        options = {"width": size, "height": size, "steps": steps, "max_sequence_length": tokens}
        result = client.generate("a heron", seed=0, on_progress=note, **options)
        rows = {name: row | {"loaded": loaded[name]["resident"]} for name, row in workers(client).items()}
    result.save(folder / "picture.png")
    step = (ends[steps] - ends[1]) / (steps - 1)  # without the first, which may compile kernels
    return {"seconds": {"start": seconds, "step": step, **result.timings}, "workers": rows}


def run_idle() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        apart(write_pipeline, Path(folder), SMALL)
        return apart(run, Path(folder), 64, 2, 16)


def above_idle(figures: Figures, idle: Figures) -> Figures:
    rows = {}
    for name, row in figures["workers"].items():
        base = idle["workers"][name]["resident"] - idle["workers"][name]["weights"]
        rows[name] = row | {"idle": base, "ratio": (max(row["loaded"], row["resident"]) - base) / row["weights"]}
    return {"seconds": {"idle start": idle["seconds"]["start"], **figures["seconds"]}, "workers": rows}


def show(figures: Figures) -> None:
    print("Seconds: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in figures["seconds"].items()))
    sizes = {"Weights": "weights", "Idle": "idle", "Loaded": "loaded", "After a picture": "resident", "Peak": "peak"}
    rows = [
        {"Worker": name, "Back ends": ", ".join(sorted(row["backends"]))}
        | {f"{title}, GB": f"{row[key] / 1e9:.2f}" for title, key in sizes.items()}
        | {"Above idle / weights": f"{row['ratio']:.2f}"}
        for name, row in figures["workers"].items()
    ]
    print(markdown(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the model is, or is to be written")
    parser.add_argument("--small", action="store_true", help="write a tiny model, to check that the benchmark runs")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument("--write-only", action="store_true", help="write the model, and do not run it")
    parser.add_argument("--size", type=int, default=256, help="the picture's width and height")
    parser.add_argument("--steps", type=int, default=2, choices=range(2, 5))
    arguments = parser.parse_args()
    if not (arguments.folder / "model_index.json").exists():
        apart(write_pipeline, arguments.folder, SMALL if arguments.small else SCHNELL)
    if arguments.write_only:
        return
    with redirect_stdout(sys.stderr):  # Ray relays its workers' output
        idle = None if arguments.small else run_idle()  # the small model is its own baseline
        figures = run(arguments.folder, arguments.size, arguments.steps, PROMPT_TOKENS)
    figures = above_idle(figures, idle or figures)
    if arguments.json:
        print(json.dumps(figures))
    else:
        show(figures)


if __name__ == "__main__":
    main()
