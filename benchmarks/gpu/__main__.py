"""Checks and times Quadtone on a GPU, from a checkout with nothing installed and no network.

    python benchmarks/gpu [PART | SECTION]... [--wheels DIR] [--output FILE] [--blocks N] [--small]

Each part ends within 8 minutes. Each section runs in a process of its own, and appends its rows to
the output as JSON lines.
The exit status is 1 if a section was wrong, crashed, ran out of time or was skipped.

The rows have these fields:

- `step_seconds`: the denoise stage's time over its steps. `speedup` is BF16's time over that.
- `busy_seconds`, `launches`, `kernels`: one step in torch's profiler, as the sum of its kernels'
  times, their number, and the 40 that take longest.
- `host_seconds`: a step of FLUX.1 at 128×128, where the GPU waits for Python.
- `peak_bytes`, `weight_bytes`: the most that torch allocated, and the weights alone.
- `error`: the picture's distance from BF16's. With random weights it only tells a model from noise.
- `target`: the speedup that quantized attention aims for on an H100 at 32k tokens.
- `exact_share`: the share of blocks that sparse attention computes exactly.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[0] = str(
    ROOT / "benchmarks"
)  # in place of this folder, so that it is imported as a package

from gpu.sections import DEFAULT_PARTS, PARTS, SECTIONS  # noqa: E402


def make_importable(site: Path, wheels: Path | None) -> None:
    """Put this checkout, the tests' helpers and any wheels on the path, for children too."""
    site.mkdir()
    if wheels:
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--no-compile",
        ]
        subprocess.run(
            [*install, "--no-cache-dir", "--target", site, *wheels.glob("*.whl")], check=True
        )
    (site / "quadtone").symlink_to(ROOT)
    sys.path[:0] = paths = [str(site), str(ROOT / "tests")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"


def main() -> int:
    parts = (
        f"  {n}. {title}: {' '.join(s.name for s in SECTIONS if s.part == n)}"
        for n, title in PARTS.items()
    )
    parser = argparse.ArgumentParser(
        "python benchmarks/gpu",
        description=__doc__,
        epilog="\n".join(parts),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="PART | SECTION", help="what to run; parts 1 to 3 by default"
    )
    parser.add_argument(
        "--wheels", type=Path, metavar="DIR", help="the folder that `make gpu-wheels` filled"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("out-gpu.jsonl"), metavar="FILE", help="is appended to"
    )
    parser.add_argument(
        "--blocks",
        type=int,
        default=4,
        metavar="N",
        help="the depth of Wan's and H3's transformers",
    )
    parser.add_argument(
        "--small", action="store_true", help="rehearse on the CPU, where the times mean nothing"
    )
    options = parser.parse_args()
    names = set(options.names or map(str, PARTS if options.small else DEFAULT_PARTS))
    if unknown := names - {section.name for section in SECTIONS} - set(map(str, PARTS)):
        parser.error(f"there is no part or section {', '.join(sorted(unknown))}; --help lists them")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels; `make gpu-wheels` gathers them")

    with tempfile.TemporaryDirectory(prefix="quadtone-gpu-") as scratch:
        make_importable(Path(scratch, "site"), options.wheels)
        import torch

        if not options.small and not torch.cuda.is_available():
            parser.error("torch sees no GPU; --small runs on the CPU")
        from gpu.bench import Bench
        from gpu.runner import run

        chosen = [section for section in SECTIONS if names & {section.name, str(section.part)}]
        return int(
            not run(chosen, Bench(options.output, Path(scratch), options.small, options.blocks))
        )


if __name__ == "__main__":
    sys.exit(main())
