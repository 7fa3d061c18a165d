"""Checks and times FLUX-, Wan- and H3-shaped layers, attention, and a FLUX.1 denoise step, all on random weights.

    python benchmarks/gpu.py [--small] [--json] [--only layers|attention|step]

It needs neither Ray nor a download. --small runs the same code on tiny shapes on the CPU, where the times mean nothing.
The exit status is 1 if a result is wrong.
"""

import argparse
import gc
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from quadtone.kernels.attention.fp8 import attention, attention_kernels, attention_refusal
from quadtone.kernels.backend import Kernel, Problem, Target
from quadtone.kernels.doctor import SAMPLES, candidates, seconds_per_call
from quadtone.kernels.linear.check import absence, examine, limit_for, moved
from quadtone.kernels.linear.choose import choose
from quadtone.kernels.linear.reference import ReferenceKernel
from quadtone.kernels.schemes.base import Weight
from quadtone.kernels.synthetic import random_weight, relative_error

Row = dict[str, Any]
Shapes = dict[str, list[tuple[int, int, int]]]

LAYERS: Shapes = {  # tokens, inputs, outputs
    "FLUX": [(4608, 3072, 3072), (4608, 3072, 12288), (4608, 12288, 3072)],
    "FLUX modulation": [(1, 3072, 18432)],
    "Wan": [(32760, 5120, 5120), (32760, 5120, 13824), (32760, 13824, 5120)],
    "H3": [(32768, 5376, 21504), (32768, 7168, 5376), (32768, 5376, 28672), (32768, 14336, 5376)],
}
SMALL_LAYERS: Shapes = {"FLUX": [(24, 128, 64), (24, 64, 128)]}
ATTENTION, SMALL_ATTENTION = {"FLUX": (4608, 24), "Wan": (32760, 40), "H3": (32768, 56)}, {"FLUX": (150, 2)}
SMALL_FLUX = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 64}
ATTENTION_LIMIT = 0.07  # against exact attention: four FP8 roundings of 2.7% each make 5.4%
STEP_LIMIT = 0.5  # against the dense model. It only tells a model from noise, which is off by 140%


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    small: bool

    def time(self, call: Callable[[], object]) -> float:
        return seconds_per_call(call, self.device, 0.001 if self.small else 0.15)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def problem(self, label: str, k: int, n: int) -> Problem:
        scheme, rank = SAMPLES[label]
        return Problem(scheme, n, k, rank, scheme.activation_bits, self.dtype, Target.of(self.device))

    def measure(self, call: Callable[[], Tensor], error: Callable[[Tensor], float], limit: float) -> Row:
        gpu = self.device.type == "cuda"
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        finding = examine(lambda: error(call()), limit)
        if finding.fault:
            return {"fault": finding.fault}
        peak = {"peak_bytes": torch.cuda.max_memory_allocated()} if gpu else {}
        return {"error": finding.error, "seconds": self.time(call)} | peak


def layers(setting: Setting) -> Iterator[Row]:
    """Every back end, at the lowest precision that any has, beside torch's dense linear."""
    for model, shapes in (SMALL_LAYERS if setting.small else LAYERS).items():
        for m, k, n in shapes:
            x = setting.normal(m, k)
            dense = setting.time(partial(linear, x, setting.normal(n, k), setting.normal(n)))
            for label in ("nvfp4", "int4", "fp8", "fp8 block") if m > 1 else ("nvfp4", "awq"):
                sample = setting.problem(label, k, n)
                weight, bits = random_weight(sample, setting.device), choose(sample).problem.activation_bits
                for kernel, problem in candidates(sample):
                    if problem.activation_bits == bits and not absence(kernel):
                        what = f"{label} {problem.precision} on {kernel.name}"
                        row = {"model": model, "shape": f"{m}×{k}×{n}", "what": what, "dense_seconds": dense}
                        yield row | _measure_layer(setting, kernel(weight, problem), weight, x)


def _measure_layer(setting: Setting, layer: Kernel, weight: Weight, x: Tensor) -> Row:
    """The reference runs on the CPU, so it computes only a spread of tokens and outputs, the last among them."""
    tokens, outputs = _spread(len(x)), _spread(weight.out_features)
    expected = ReferenceKernel(moved(weight, torch.device("cpu")).outputs(outputs), layer.problem)(x[tokens].cpu())
    limit = limit_for(type(layer), layer.problem)
    return setting.measure(lambda: layer(x), lambda y: relative_error(y[tokens][:, outputs].cpu(), expected), limit)


def _spread(size: int) -> Tensor:
    return torch.linspace(0, size - 1, min(size, 128)).long()


def attentions(setting: Setting) -> Iterator[Row]:
    """FP8 attention with its quantization, beside the fastest of torch's kernels."""
    kernels = attention_kernels(Target.of(setting.device))
    if not kernels:
        yield {"skipped": f"FP8 attention {attention_refusal(Target.of(setting.device)) or 'needs Triton'}"}
        return
    for model, (tokens, heads) in (SMALL_ATTENTION if setting.small else ATTENTION).items():
        q, k, v = setting.normal(3, 1, tokens, heads, 128).transpose(2, 3)
        times = []
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
            with suppress(RuntimeError), sdpa_kernel(backend):  # each device has only some
                times.append(setting.time(partial(scaled_dot_product_attention, q, k, v)))
        error = partial(_attention_error, expected=scaled_dot_product_attention(q[:, :, _spread(tokens)], k, v))
        for kernel in kernels:
            row = {"model": model, "shape": f"{tokens}×{heads}×128", "what": f"FP8 attention on {kernel}"}
            call = partial(attention, q, k, v, kernel=kernel)
            yield row | {"dense_seconds": min(times)} | setting.measure(call, error, ATTENTION_LIMIT)


def _attention_error(actual: Tensor, expected: Tensor) -> float:
    return relative_error(actual[:, :, _spread(actual.shape[2])], expected)


def steps(setting: Setting) -> Iterator[Row]:
    """One step at 1024×1024, with compiled blocks: dense, then the same weights quantized, with FP8 attention."""
    if find_spec("diffusers") is None:
        yield {"skipped": "the FLUX.1 step needs diffusers"}
        return
    if not setting.small and torch.cuda.mem_get_info()[1] < 30 << 30:
        yield {"skipped": "the FLUX.1 step needs 30 GiB of GPU memory for its dense model"}
        return
    from quadtone.workers.accelerate.attention import use_fp8_attention

    side, text = (4, 8) if setting.small else (64, 512)
    inputs = {
        "hidden_states": setting.normal(1, side**2, 64),
        "encoder_hidden_states": setting.normal(1, text, 64 if setting.small else 4096),
        "pooled_projections": setting.normal(1, 768),
        "timestep": torch.tensor([0.5], device=setting.device),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2).to(setting.device),
        "txt_ids": torch.zeros(text, 3, device=setting.device),
    }
    dense: Row = {}
    expected: list[Tensor] = []
    for label in (None, "nvfp4", "fp8"):
        model, what = _flux(setting), "dense"
        if label:
            what = _quantize(model, setting, label)
            if not attention_refusal(Target.of(setting.device)):
                what += f", FP8 attention on {use_fp8_attention(model, setting.device)}"
        if not setting.small:  # compiling for the CPU takes minutes
            model.compile_repeated_blocks(fullgraph=True)
        step = partial(_step, model, inputs)
        expected = expected or [step()]
        row = setting.measure(step, partial(relative_error, expected=expected[0]), STEP_LIMIT)
        row["weight_bytes"] = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        dense = dense or {"dense_seconds": row.get("seconds"), "dense_weight_bytes": row["weight_bytes"]}
        yield {"model": "FLUX.1 step", "shape": f"{side**2}+{text} tokens", "what": what} | row | dense
        del model, step
        torch.compiler.reset()
        gc.collect()


def _step(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    return model(**inputs).sample


def _flux(setting: Setting) -> Any:
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    torch.set_default_dtype(setting.dtype)
    with setting.device:
        model = FluxTransformer2DModel(**SMALL_FLUX if setting.small else {})
    torch.set_default_dtype(torch.float32)
    return model.eval()


def _quantize(model: Any, setting: Setting, label: str) -> str:
    """Swap every block's linears as the loader would, with Q, K and V fused. Returns what most of them run on."""
    from quadtone.loader.architectures.flux import Flux
    from quadtone.loader.layers import FusedPart, Fusion, ParallelLinear
    from quadtone.loader.shard import WHOLE, Ranks

    kinds = []
    for parent in [*model.transformer_blocks.modules(), *model.single_transformer_blocks.modules()]:
        own = [name for name, child in parent.named_children() if isinstance(child, nn.Linear)]
        fused = [names for names in Flux.fused if names[0] in own]
        for names in fused + [(name,) for name in own if not any(name in names for names in fused)]:
            parts = [getattr(parent, name) for name in names]
            dense = torch.cat([part.weight for part in parts]).float()
            # As in Nunchaku's checkpoints, modulation is weight-only.
            kind = "awq" if label == "nvfp4" and names == ("linear",) else label
            choice = choose(setting.problem(kind, dense.shape[1], len(dense)), device=setting.device)
            weight = _quantized(dense, torch.cat([part.bias for part in parts]), choice.problem)
            layer = ParallelLinear(choice.build(weight), WHOLE, Ranks(), setting.device)
            fusion = Fusion(layer, [part.out_features for part in parts])
            for index, name in enumerate(names):
                setattr(parent, name, FusedPart(fusion, index) if len(names) > 1 else layer)
            kinds.append(f"{kind} {choice.problem.precision} on {choice.backend.name}")
    return statistics.mode(kinds)


def _quantized(dense: Tensor, bias: Tensor, problem: Problem) -> Weight:
    """An arbitrary smoothing and low-rank branch cost the same time as calibrated ones."""
    (n, k), tensors = dense.shape, {"bias": bias}
    if problem.svd_rank:
        down, up = (dense.new_empty(size, problem.svd_rank).normal_(std=0.005).to(problem.dtype) for size in (k, n))
        tensors |= {"down": down, "up": up, "smooth": dense.new_ones(k)}
        dense = dense - up.float() @ down.float().T
    return Weight(problem.scheme, n, k, tensors | problem.scheme.quantize(dense))


def mean_speedups(rows: list[Row]) -> dict[str, float]:
    """The geometric mean over each model's layer shapes."""
    groups = defaultdict(list)
    for row in rows:
        if row["section"] == "layers" and "speedup" in row:
            groups[f"{row['model']}: {row['what']}"].append(row["speedup"])
    return {name: statistics.geometric_mean(speedups) for name, speedups in groups.items()}


def describe(row: Row) -> str:
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    title = f"{row['model']:<16}{row['shape']:<20}{row['what']:<34}"
    if "fault" in row:
        return f"{title} FAILED: it {row['fault']}"
    sizes = (f"  {name} {row[key] / 1e9:.2f} GB" for name in ("peak", "weight") if (key := f"{name}_bytes") in row)
    speedup = f"{row['speedup']:5.2f}×" if "speedup" in row else ""
    return f"{title} {row['seconds'] * 1e3:9.3f} ms  {speedup}  error {row['error']:.2%}{''.join(sizes)}"


SECTIONS = {"layers": layers, "attention": attentions, "step": steps}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny shapes on the CPU")
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table goes to standard error")
    parser.add_argument("--only", choices=SECTIONS, action="append", help="run only this section")
    options = parser.parse_args(arguments)
    if not options.small and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --small runs on the CPU")
    device = torch.device("cpu") if options.small else torch.device("cuda", torch.cuda.current_device())
    setting = Setting(device, torch.float32 if options.small else torch.bfloat16, options.small)
    name = "CPU" if options.small else torch.cuda.get_device_name()
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)

    say(f"{name}, torch {torch.__version__}; speeds are multiples of the dense {setting.dtype} form's")
    rows = []
    with torch.no_grad():
        for section in options.only or SECTIONS:
            for row in SECTIONS[section](setting):
                if row.get("seconds") and row["dense_seconds"]:
                    row["speedup"] = row["dense_seconds"] / row["seconds"]
                rows.append({"section": section} | row)
                say(describe(row))
    means = mean_speedups(rows)
    for title, speedup in means.items():
        say(f"mean, {title}: {speedup:.2f}×")
    if options.json:
        print(json.dumps({"device": name, "torch": torch.__version__, "rows": rows, "mean_speedups": means}))
    return int(any("fault" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
