"""Runs the same prompts and seeds through two models, and reports how the results differ."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from ...api.model_options import ModelOptions
from ...api.request import given_options, resolve, single
from ...api.seeds import seed_from_field
from ...kernels.backend import Target
from ...protos.v1.api_pb2 import GenerateRequest
from ...workers.local import fit_in_process
from ...workers.memory import WillNotFit
from ...workers.model import Model
from ...workers.stages.prompt_length import check_prompt_lengths
from ..calibrate import Progress
from ..staging import staged
from .metrics import Metric, load_lpips, psnr, sound_snr, ssim, summarize
from .page import Json, figures, page
from .render import render

FORMAT_VERSION = 1
PAGE = "index.html"
REPORT = "report.json"
MUST_MATCH = ("prompt", "seed", "width", "height", "frames")  # between the two sides' runs
LPIPS_SMALLEST = 32  # the pixels of width and height that AlexNet needs
# Beyond this size the page shows no more pairs. One of 1024×1024 pictures takes about 6 MB.
PAGE_BYTES = 200_000_000

FilePair = tuple[Path, Path]  # A's and B's result of one run


@dataclass(frozen=True)
class Side:
    """One of the two things that are compared."""

    options: ModelOptions
    request: GenerateRequest  # what this side changes in every request


def compare_models(
    sides: Sequence[Side],
    requests: Sequence[GenerateRequest],
    output: Path,
    device: torch.device,
    min_psnr: float | None = None,
    progress: Progress = lambda *_: None,
    built_in_prompts: bool = False,
) -> Json:
    """Write the page and the report, and return the report. Each request has its seed."""
    side_a, side_b = sides
    model_a, runs_a = _check_side("a", side_a, requests, device)
    model_b, runs_b = _check_side("b", side_b, requests, device)
    _check_alike(runs_a, runs_b)
    report: Json = {"format_version": FORMAT_VERSION, "device": str(Target.of(device))}

    with staged(output) as folder, _scratch(folder) as scratch:
        # Download first. Otherwise it would count as time to load, and B's could fail after all of
        # A's runs.
        for source in (*model_a.sources.values(), *model_b.sources.values()):
            source.fetch()

        files = {}
        for label, side, model, runs in (
            ("a", side_a, model_a, runs_a),
            ("b", side_b, model_b, runs_b),
        ):
            files[label] = [scratch / f"{label}{index}" for index in range(len(runs))]
            on_run = partial(progress, f"Running {label.upper()}")
            costs = render(side.options, runs, device, files[label], on_run)
            report[label] = {"settings": _settings(side, model, runs[0]), **costs}
        report["calibration_prompts"] = built_in_prompts and _was_calibrated(report)

        file_pairs = list(zip(files["a"], files["b"], strict=True))
        metrics = _metrics(runs_a, device)
        pairs: list[Json] = []
        for run, paths in zip(runs_a, file_pairs, strict=True):
            scores = score_files(paths, metrics, device)
            pairs.append({"prompt": run.prompt, "seed": seed_from_field(run.seed), **scores})
            progress("Measuring", len(pairs), len(runs_a))

        summary = {name: summarize([pair[name] for pair in pairs]) for name in scores}
        passed = None
        if min_psnr is not None:
            passed = summary["psnr"]["mean"] >= min_psnr
        report |= {"summary": summary, "min_psnr": min_psnr, "passed": passed, "pairs": pairs}
        shown = _with_figures(pairs, file_pairs)
        (folder / PAGE).write_text(page(report, shown), encoding="utf-8")
        (folder / REPORT).write_text(json.dumps(report, indent=2) + "\n")
    return report


def _settings(side: Side, model: Model, run: GenerateRequest) -> Json:
    """A side's model options, with the request options that it or its config sets."""
    configured = {
        name: value for name, value in given_options(run).items() if name in side.options.defaults
    }
    return model.provenance | configured | given_options(side.request)


def _was_calibrated(report: Json) -> bool:
    """Say whether either side has the one dialect that `quadtone quantize` calibrates."""
    components = [*report["a"]["quantized"].values(), *report["b"]["quantized"].values()]
    return any(component["dialect"] == "svdquant" for component in components)


def _metrics(runs: Sequence[GenerateRequest], device: torch.device) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {"psnr": psnr, "ssim": ssim}
    if all(min(run.width, run.height) >= LPIPS_SMALLEST for run in runs):
        lpips = load_lpips(device)
        if lpips:
            metrics["lpips"] = lpips
    return metrics


def _with_figures(pairs: Sequence[Json], files: Sequence[FilePair]) -> list[tuple[Json, str]]:
    """Order the pairs, the most different first, and draw as many as the page has room for."""
    shown = []
    room = PAGE_BYTES
    for pair, paths in sorted(zip(pairs, files, strict=True), key=lambda row: row[0]["psnr"]):
        markup = _figures(paths) if room > 0 else ""
        shown.append((pair, markup))
        room -= len(markup)
    return shown


def _check_side(
    label: str, side: Side, requests: Sequence[GenerateRequest], device: torch.device
) -> tuple[Model, list[GenerateRequest]]:
    """Return a side's model and runs. It reads only headers, so B's faults show before A runs."""
    try:
        model = Model(side.options, device.type)
        runs = _runs(requests, side.request, model)
        check_prompt_lengths(runs, model.family, model.info)
        fit_in_process(model, device, lambda info: runs)
        return model, runs
    except WillNotFit as error:
        raise ValueError(
            f"side {label.upper()}: {error}. A comparison runs on one device, without --tp, "
            f"and takes the other options as --set-{label} KEY=VALUE"
        ) from error
    except ValueError as error:
        raise ValueError(f"side {label.upper()}: {error}") from error


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Yield a folder for raw results. Its name is fixed, so killed runs do not pile them up."""
    scratch = folder / ".results"
    shutil.rmtree(scratch, ignore_errors=True)
    if any(folder.iterdir()):
        raise ValueError(f"{folder} is in the way; remove it or choose another name")
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


def _runs(
    requests: Sequence[GenerateRequest], changes: GenerateRequest, model: Model
) -> list[GenerateRequest]:
    """Apply a side's changes to the requests, and split them into runs of one output each."""
    runs = []
    for request in requests:
        changed = GenerateRequest()
        for part in (request, changes, GenerateRequest(format="safetensors")):
            changed.MergeFrom(part)
        resolved = resolve(changed, model.info)
        runs += [single(resolved, index) for index in range(resolved.count)]
    return runs


def _check_alike(runs_a: list[GenerateRequest], runs_b: list[GenerateRequest]) -> None:
    for a, b in zip(runs_a, runs_b, strict=True):
        for name in MUST_MATCH:
            if getattr(a, name) != getattr(b, name):
                raise ValueError(
                    f"{name} is {getattr(a, name)} for A and {getattr(b, name)} for B, so their "
                    "results cannot be laid over each other. Give --size and --frames, and models "
                    "that make the same kind of result"
                )


def _frames(file: safe_open) -> torch.Tensor:
    """Read a result's frames as RGB. Transparent ones are laid over white."""
    frames = file.get_tensor("frames")
    if frames.shape[3] == 3:
        return frames
    colours = frames[..., :3]
    opacity = frames[..., 3:] / 255
    return (255 - (255 - colours) * opacity).round().byte()


def score_files(
    paths: FilePair, metrics: dict[str, Metric], device: torch.device
) -> dict[str, float]:
    """Score the second result against the first."""
    with safe_open(paths[0], "pt") as first, safe_open(paths[1], "pt") as second:
        a = _frames(first).to(device)
        b = _frames(second).to(device)
        scores = {name: metric(a, b) for name, metric in metrics.items()}
        shared_keys = set(first.keys()) & set(second.keys())
        if "audio" in shared_keys:
            scores["sound_snr"] = sound_snr(first.get_tensor("audio"), second.get_tensor("audio"))
        return scores


def _figures(paths: FilePair) -> str:
    with safe_open(paths[0], "pt") as first, safe_open(paths[1], "pt") as second:
        frame_rate = json.loads(first.metadata()["quadtone"]).get("frame_rate")
        return figures(_frames(first), _frames(second), frame_rate)
