"""Times Wan2.2 and MiniMax-H3 with quantized weights against BF16, on random weights of the published sizes.

    python benchmarks/gpu_video.py [--small] [--json] [--only wan|h3] [--blocks N]

Wan2.2:      --attention fp8 alone, then --quantization fp8 --attention fp8 --offload layers
MiniMax-H3:  a SVDQuant transformer with --quantization text_encoder=fp8

Stages run one after another, and their peaks are added. BF16 needs an 80 GB GPU; --blocks makes the transformers
shallower for a smaller one. --small runs the same code on tiny shapes on the CPU, where the times mean nothing.
The exit status is 1 if a result is wrong.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from gpu import STEP_LIMIT, Row, Setting, describe
from random_models import H3, WAN, Pipeline, RandomModel, changed
from torch import Tensor

from quadtone.api.request import resolve
from quadtone.kernels.attention.fp8 import attention_refusal
from quadtone.kernels.backend import Target
from quadtone.kernels.synthetic import relative_error
from quadtone.loader.fill import fill
from quadtone.loader.shard import Ranks
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.errors import NonFinite, OutOfMemory
from quadtone.workers.memory import WillNotFit, check_fit
from quadtone.workers.rpc.engine import stop_if_not_finite
from quadtone.workers.stages import load_stage
from quadtone.workers.stages.state import pack, unpack

STEPS, PROMPT_TOKENS = 5, 512
SMALL_TRANSFORMER = {"num_attention_heads": 1, "num_layers": 3, "ffn_dim": 128, "text_dim": 32}
SMALL_WAN = changed(WAN, transformer=SMALL_TRANSFORMER, transformer_2=SMALL_TRANSFORMER)
SMALL_H3 = changed(
    H3,
    transformer=SMALL_TRANSFORMER | {"hidden_size": 128, "time_embed_hidden_dim": 64, "time_embed_dim": 64},
    text_encoder={
        "text_config": {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 51}
        | {"num_attention_heads": 1, "num_key_value_heads": 1},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    vae={"decoder_num_layers": 1, "layers_per_block": 1},
    audio_vae={"encoder_rates": [2], "decoder_rates": [2], "decoder_kernel_sizes": [4], "resblock_kernel_sizes": [3]},
)


def wan(setting: Setting, blocks: dict[str, int]) -> Iterator[Row]:
    """One pass of one expert. A guided step makes two."""
    if reason := attention_refusal(Target.of(setting.device)):
        yield {"skipped": f"Wan2.2: FP8 attention {reason}"}
        return
    pipeline = changed(SMALL_WAN if setting.small else WAN, transformer=blocks, transformer_2=blocks)
    text = setting.normal(1, 8, 32) if setting.small else setting.normal(1, PROMPT_TOKENS, 4096)
    request = {"guidance": 1} | ({"width": 32, "height": 32, "frames": 5} if setting.small else {})

    def run(model: RandomModel) -> tuple[Row, Tensor]:
        return _denoise(setting, model, request, {"prompt_embeds": text, "negative_prompt_embeds": text})

    variants: dict[str, dict[str, Any]] = {
        "dense": {},
        "FP8 attention": {"attention": "fp8"},
        "FP8, FP8 attention, offloaded": {"quantization": "fp8", "attention": "fp8", "offload": "layers"},
    }
    yield from _compare(setting, "Wan2.2 step", pipeline, variants, run)


def h3(setting: Setting, blocks: dict[str, int]) -> Iterator[Row]:
    """The encoder once and the default number of steps, from the time of one. Decoding is left out."""

    def run(model: RandomModel) -> tuple[Row, Tensor]:
        encoded, text = _encode(setting, model)
        tags = torch.ones(text.shape[1], dtype=torch.long)
        request = {"width": 32, "height": 32} if setting.small else {}
        row, latents = _denoise(setting, model, request, {"prompt_embeds": text, "text_token_tags": tags})
        row["seconds"] *= model.info.defaults["steps"] - 1
        return row | {key: row[key] + value for key, value in encoded.items()}, latents

    quantized = {"svdquant": True, "quantization": "text_encoder=fp8"}
    pipeline = changed(SMALL_H3 if setting.small else H3, transformer=blocks)
    yield from _compare(setting, "H3 video", pipeline, {"dense": {}, "SVDQuant, FP8 encoder": quantized}, run)


def _compare(
    setting: Setting,
    name: str,
    pipeline: Pipeline,
    variants: dict[str, dict[str, Any]],
    run: Callable[[RandomModel], tuple[Row, Tensor]],
) -> Iterator[Row]:
    """The first variant is the one that the others are held to."""
    dense: tuple[Row, Tensor] | None = None
    for what, options in variants.items():
        try:
            row, latents = run(RandomModel(pipeline, setting.device, **options))
        except (WillNotFit, OutOfMemory, torch.OutOfMemoryError):
            yield {"skipped": f"{name}, {what}, does not fit on this device; try --blocks"}
            return
        except NonFinite:
            yield {"model": name, "shape": "", "what": what, "fault": "gave NaN or infinity"}
            return
        dense = dense or (row, latents)
        row |= {"model": name, "what": what, "error": relative_error(latents, dense[1])}
        row["speedup"] = dense[0]["seconds"] / row["seconds"]
        if "peak_bytes" in row:
            row["peak_saving"] = 1 - row["peak_bytes"] / dense[0]["peak_bytes"]
        yield row if row["error"] <= STEP_LIMIT else row | {"fault": f"is {row['error']:.0%} from the dense model"}


def _encode(setting: Setting, model: RandomModel) -> tuple[Row, Tensor]:
    _forget(setting)
    plan = model.plan("text_encoder", Ranks(), Target.of(setting.device), "encode")
    check_fit({"encode": {"text_encoder": plan}}, setting.device)
    report, encoder = fill(plan, setting.device), plan.architecture.model.model
    tokens = torch.arange(8 if setting.small else PROMPT_TOKENS, device=setting.device)[None]
    call = partial(encoder, input_ids=tokens, use_cache=False)
    _forget(setting)
    text = call().last_hidden_state
    return {"seconds": setting.time(call), "weight_bytes": report.weight_bytes} | _peak(setting), text


def _denoise(setting: Setting, model: RandomModel, fields: Row, encoded: dict[str, Tensor]) -> tuple[Row, Tensor]:
    _forget(setting)
    stage, ends = load_stage(model, "denoise", setting.device), []
    request = resolve(GenerateRequest(prompt="random", seed=0, steps=STEPS, **fields), model.info)

    def on_step(step: int, steps: int, finite: bool) -> None:
        ends.append(time.perf_counter())  # learning `finite` has waited for the device
        stop_if_not_finite(step, steps, finite)

    _forget(setting)
    result = stage.run(request, pack({"values": encoded, "kwargs_mapping": {}}), on_step)
    row = {
        "shape": f"{request.width}×{request.height}×{request.frames}",
        "seconds": statistics.median(later - earlier for earlier, later in pairwise(ends)),
        "weight_bytes": stage.describe().weight_bytes,
    }
    return row | _peak(setting), unpack(result, torch.device("cpu"))["values"]["latents"]


def _forget(setting: Setting) -> None:
    """Earlier models, and the peak of drawing weights."""
    gc.collect()
    if setting.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _peak(setting: Setting) -> Row:
    return {"peak_bytes": torch.cuda.max_memory_allocated()} if setting.device.type == "cuda" else {}


SECTIONS = {"wan": wan, "h3": h3}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny shapes on the CPU")
    parser.add_argument("--json", action="store_true", help="print one JSON object; the table goes to standard error")
    parser.add_argument("--only", choices=SECTIONS, help="run only this model")
    parser.add_argument("--blocks", type=int, help="the depth of each transformer")
    options = parser.parse_args(arguments)
    if not options.small and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --small runs on the CPU")
    device = torch.device("cpu") if options.small else torch.device("cuda", torch.cuda.current_device())
    setting = Setting(device, torch.float32 if options.small else torch.bfloat16, options.small)
    name, rows = "CPU" if options.small else torch.cuda.get_device_name(), []
    torch.manual_seed(0)
    with torch.no_grad():
        for section in [options.only] if options.only else SECTIONS:
            for row in SECTIONS[section](setting, {"num_layers": options.blocks} if options.blocks else {}):
                rows.append(row)
                print(describe(row), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps({"device": name, "torch": torch.__version__, "blocks": options.blocks, "rows": rows}))
    return int(any("fault" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
