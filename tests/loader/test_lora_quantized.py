"""Adapters on layers whose shards end inside a block, and on a quantized table of tokens."""

from pathlib import Path

import pytest
import torch
import transformers

from quadtone.kernels.numbers import rotate
from quadtone.kernels.synthetic import relative_error
from quadtone.loader import CheckpointError
from quadtone.loader.architectures.base import Architecture
from quadtone.loader.files.checkpoint import open_checkpoint
from quadtone.loader.fill import fill
from quadtone.loader.lora.file import read_changes
from quadtone.loader.lora.layers import AdaptedModel
from quadtone.loader.lora.load import load_adapter
from quadtone.loader.lora.match import match_changes
from quadtone.loader.planning.options import LoadOptions
from quadtone.loader.planning.plan import make_plan
from quadtone.loader.shard import ROW, Ranks
from support.adapters import TARGET, lora, saved, with_magnitude
from support.checkpoints import module_of
from support.dialects import codes, text
from support.gguf_files import write_gguf

N, K = 8, 768
CPU = torch.device("cpu")


def matched(source, plan):
    return match_changes(read_changes(open_checkpoint(Path(source))), plan)


def adapted_output(group, base, adapter, x):
    module, ranks = module_of({"fc": (N, K, False)}), Ranks.of(group)
    rows, options = type("Rows", (Architecture,), {"splits": {"*": ROW}}), LoadOptions(None, (), "full", "reference")
    fill(plan := make_plan(module, open_checkpoint(Path(base)), options, ranks, TARGET, rows(module)), CPU)
    (adapters := AdaptedModel(plan, CPU)).add("a", load_adapter(matched(adapter, plan), plan, CPU))
    adapters.select({"a": 1})
    return module.fc(x.chunk(ranks.size, dim=1)[ranks.rank])


@pytest.mark.parametrize("kind", ["rotated", "Q4_K"])
def test_each_rank_adapts_its_own_inputs(rank_pool, tmp_path, kind):
    if kind == "rotated":
        layer = {"fc.weight": codes(N, K, dtype=torch.int8), "fc.weight_scale": torch.tensor(0.01)}
        base = saved(tmp_path / "base.safetensors", layer | {"fc.comfy_quant": text({"convrot": True})})
        weight = rotate(layer["fc.weight"] * 0.01, 256)
    else:
        base = tmp_path / "base.gguf"
        weight = write_gguf(base, {"fc.weight": torch.empty(N, K)}, {"fc.weight": kind})["fc.weight"]
    x, other = torch.randn(3, K), torch.randn(N, K)
    for own, delta in (with_magnitude(*lora(N, K), weight, 1), ({"set_weight": other}, other - weight)):
        adapter = saved(tmp_path / "adapter.safetensors", {f"fc.{end}": tensor for end, tensor in own.items()})
        assert relative_error(rank_pool.run(2, adapted_output, base, adapter, x)[0], x @ (weight + delta).T) < 2e-5


def test_a_change_to_a_quantized_table_of_tokens_is_refused(tmp_path):
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=32, d_model=32, d_kv=8, d_ff=32, num_layers=1))
    tensors = {key: tensor for key, tensor in model.state_dict().items() if "embed_tokens" not in key}
    write_gguf(tmp_path / "t5.gguf", tensors, {"shared.weight": "Q8_0"})
    plan = make_plan(model, open_checkpoint(tmp_path / "t5.gguf"), LoadOptions(), Ranks(), TARGET)
    with pytest.raises(CheckpointError, match="changes shared, which is stored quantized"):
        matched(saved(tmp_path / "adapter.safetensors", {"shared.diff": torch.ones(32, 32)}), plan)
