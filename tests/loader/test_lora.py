import json
import shutil
from pathlib import Path

import pytest
import torch
from diffusers.loaders import lora_conversion_utils as converters
from safetensors.torch import load_file, save_file

from quadtone.api.model_options import ModelOptions
from quadtone.kernels.backend import Target
from quadtone.kernels.synthetic import relative_error
from quadtone.loader import CheckpointError
from quadtone.loader.files.checkpoint import open_checkpoint
from quadtone.loader.fill import fill
from quadtone.loader.lora.file import read_pairs
from quadtone.loader.lora.layers import attach
from quadtone.loader.lora.match import match_pairs
from quadtone.loader.shard import Ranks, Window
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.quantize.denoiser import Recipe
from quadtone.quantize.pipeline import quantize_pipeline
from quadtone.workers.lora import Adapters, _read
from quadtone.workers.model import Model
from quadtone.workers.preflight import preflight
from support.flux import REQUEST, tiny_transformer, transformer_inputs
from support.stages import CPU, assert_differs, assert_matches, generate, load_stages, run_stages

TARGET = Target("cpu")
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
ASK = {"prompt": "a cat", "seed": 1, **REQUEST, "steps": 2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def factors(shapes, prefix="transformer.", suffixes=PEFT, rank=2, alpha=None):
    """Random tensors for layers of these (outputs, inputs), and what each adds to its layer's weight."""
    tensors, deltas = {}, {}
    for name, (n, k) in shapes.items():
        down, up = torch.randn(rank, k) / k**0.5, torch.randn(n, rank) * 0.3
        key = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
        tensors |= {f"{key}.{suffixes[0]}": down, f"{key}.{suffixes[1]}": up}
        if alpha is not None:
            tensors[f"{key}.alpha"] = torch.tensor(alpha)
        deltas[name] = up @ down * (1 if alpha is None else alpha / rank)
    return tensors, deltas


def linears(folder, component="transformer"):
    plan = Model(ModelOptions(model=str(folder))).plan(component, Ranks(), TARGET)
    return {name: layer.window.shape for name, layer in plan.layers.items()}


def saved(path, tensors, metadata=None):
    save_file(tensors, path, metadata)
    return str(path)


def changes(folder, source):
    """What an adapter adds to each weight, by component and layer."""
    model = Model(ModelOptions(model=str(folder)))
    plans = {name: plan for stage in preflight(model, {}, TARGET).values() for name, plan in stage.items()}
    return {
        f"{component}.{name}": pair.scale * pair.up.whole() @ pair.down.whole()
        for component, pairs in _read(model, str(source), plans).items()
        for name, pair in pairs.items()
    }


def denoise(group, options, choices):
    model = Model(ModelOptions(**options))
    plan = model.plan("transformer", Ranks.of(group), TARGET)
    fill(plan, CPU)
    adapters, outputs = Adapters(model, {"transformer": plan}, CPU), []
    for choice in choices:
        adapters.select(GenerateRequest(use_lora=choice))
        outputs.append(plan.model(**transformer_inputs()).sample)
    return outputs


def dequantized(options):
    plan = Model(ModelOptions(**options)).plan("transformer", Ranks(), TARGET)
    state = {name: tensor.stored.whole() for name, tensor in plan.tensors.items()}
    for name, layer in plan.layers.items():
        weight = layer.stored.read(layer.window, torch.float32, CPU)
        state |= {f"{name}.weight": weight.effective(), f"{name}.bias": weight.tensors["bias"]}
    return state


@pytest.mark.parametrize("scheme", ["dense", "fp8", "mxfp4", "svdquant-nvfp4", "svdquant-int4"])
def test_it_equals_the_dequantized_model_with_the_lora_merged(tiny_flux, tmp_path, rank_pool, scheme):
    options = {"model": str(tiny_flux), "activations": "full"}
    if scheme.startswith("svdquant"):
        runs = [GenerateRequest(**ASK)]
        quantize_pipeline(ModelOptions(**options), Recipe(scheme, 8, fast="int4" in scheme), runs, tmp_path / "q", CPU)
        options["model"] = str(tmp_path / "q")
    elif scheme != "dense":
        options["quantization"] = scheme
    shapes = linears(tiny_flux)
    one, first = factors(shapes)
    two, second = factors({name: shape for name, shape in shapes.items() if "to_k" not in name}, rank=5, alpha=3.0)
    lora = [f"one={saved(tmp_path / 'one.safetensors', one)}", f"two={saved(tmp_path / 'two.safetensors', two)}"]

    merged, state = tiny_transformer(), dequantized(options)
    for name in shapes:
        state[f"{name}.weight"] = state[f"{name}.weight"] + 0.5 * first[name] - 0.7 * second.get(name, 0)
    merged.load_state_dict(state)
    expected = merged(**transformer_inputs()).sample.detach()
    for size in (1, 2):
        base = rank_pool.run(size, denoise, options, [[]])[0][0]
        choices = [["two:-0.7", "one:0.5"], [], ["one:0"]]
        for adapted, removed, zero in rank_pool.run(size, denoise, options | {"lora": lora}, choices):
            assert relative_error(adapted, expected) < 2e-5
            assert relative_error(base, expected) > 0.1
            assert torch.equal(removed, base)
            assert torch.equal(zero, base)


def summed_layer(group, folder, source, x):
    from quadtone.loader.architectures.base import Architecture
    from quadtone.loader.planning.options import LoadOptions
    from quadtone.loader.planning.plan import make_plan
    from quadtone.loader.shard import Split
    from support.checkpoints import module_of

    class Halved(Architecture):
        splits = {"*": Split("row", (1, 3))}  # noqa: RUF012

        def adopt(self, contents):
            if contents.layers("left"):
                contents.join_inputs("fc", {"left": 1, "right": 3})

    module, ranks = module_of({"fc": (6, 32, False)}), Ranks.of(group)
    plan = make_plan(module, open_checkpoint(folder), LoadOptions(), ranks, TARGET, Halved(module))
    fill(plan, CPU)
    for layer in attach(plan, {"a": match_pairs(read_pairs(open_checkpoint(Path(source))), plan)}, CPU):
        layer.select({"a": 1})
    own = Window((), Halved.splits["*"].ranges("in", 32, ranks)).inputs
    return module.fc(x[:, [column for run in own for column in run]])


def test_a_layer_stored_as_a_sum_of_two(tmp_path, rank_pool):
    """As Nunchaku stores the last layer of FLUX's single blocks."""
    weight, x, (tensors, deltas) = torch.randn(6, 32), torch.randn(3, 32), factors({"fc": (6, 32)})
    base = tmp_path / "base.safetensors"
    saved(base, {"left.weight": weight[:, :8].contiguous(), "right.weight": weight[:, 8:].contiguous()})
    for y in rank_pool.run(2, summed_layer, base, saved(tmp_path / "lora.safetensors", tensors), x):
        torch.testing.assert_close(y, x @ (weight + deltas["fc"]).T)


def test_whole_requests_with_text_encoders_adapted(tiny_flux, tmp_path, rank_pool):
    always, chosen = {}, {}
    merged = shutil.copytree(tiny_flux, tmp_path / "merged")
    for component, prefix, adapter in (
        ("transformer", "lora_transformer_", always),
        ("text_encoder", "lora_te1_text_model_", chosen),
        ("text_encoder_2", "lora_te3_", chosen),
    ):
        tensors, deltas = factors(linears(tiny_flux, component), prefix, KOHYA, alpha=1)
        adapter |= tensors
        file = next((merged / component).glob("*.safetensors"))
        weights = load_file(tiny_flux / component / file.name)
        for key in weights:
            weights[key] = weights[key] + deltas.get(key.removeprefix("text_model.").replace(".weight", ""), 0)
        save_file(weights, file)
    lora = [saved(tmp_path / "always.safetensors", always), f"text={saved(tmp_path / 'text.safetensors', chosen)}"]
    expected = generate(load_stages(merged), ASK)
    partly = generate(load_stages(tiny_flux, component={"transformer": str(merged)}), ASK)
    assert_differs(partly, expected)
    reported = load_stages(tiny_flux, lora=lora)["denoise"].describe().settings["lora"]
    assert reported == f"always.safetensors, text=text.safetensors ({len(linears(tiny_flux))} layers)"
    requests = [ASK, ASK | {"use_lora": ["text"]}, ASK]
    for size, more in ((2, {}), (1, {"offload": "layers"})):
        (before, adapted, after), _ = rank_pool.run(size, run_stages, tiny_flux, requests, {"lora": lora, **more})[0]
        assert_matches(adapted, expected)
        assert_matches(before, partly)
        assert torch.equal(before["latents"], after["latents"])


def test_compiled_code_follows_the_choice_without_recompiling(tiny_flux, tmp_path):
    """Nor for another block, though its ranks differ and one of its layers has no adapter."""
    single = {name: shape for name, shape in linears(tiny_flux).items() if name.startswith("single_")}
    adapted = {
        "a": {name: shape for name, shape in single.items() if not name.endswith("0.proj_mlp")},
        "b": {name: shape for name, shape in single.items() if ".1." in name},
    }
    lora = [
        f"{key}={saved(tmp_path / f'{key}.safetensors', factors(shapes, rank=rank)[0])}"
        for rank, (key, shapes) in enumerate(adapted.items(), 1)
    ]
    options, choices = {"model": str(tiny_flux), "lora": lora}, [["a"], [], ["a:2", "b"], ["b"]]
    model, graphs, counts = Model(ModelOptions(**options, compile=True)), [], set()
    plan = model.plan("transformer", Ranks(), TARGET)
    fill(plan, CPU)
    adapters = Adapters(model, {"transformer": plan}, CPU)
    assert adapters.summary.endswith(f"({len(single) - 1} layers)")
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def packed(_, args, kwargs):  # FLUX hands its later blocks views, whose strides alone would need a graph
        states = (name for name in kwargs if name.endswith("hidden_states"))
        return args, kwargs | {name: kwargs[name].clone(memory_format=torch.contiguous_format) for name in states}

    for block in plan.model.single_transformer_blocks:
        block.register_forward_pre_hook(packed, with_kwargs=True)
        block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
    for choice, expected in zip(choices, denoise(None, options, choices), strict=True):
        adapters.select(GenerateRequest(use_lora=choice))
        assert relative_error(plan.model(**transformer_inputs()).sample, expected) < 1e-5
        counts.add(len(graphs))
    assert counts == {1}


FLUX = {
    **{f"double_blocks.0.{s}_attn.qkv": (384, 128) for s in ("img", "txt")},
    **{f"double_blocks.0.{s}_attn.proj": (128, 128) for s in ("img", "txt")},
    **{f"double_blocks.0.{s}_mlp.0": (512, 128) for s in ("img", "txt")},
    **{f"double_blocks.0.{s}_mlp.2": (128, 512) for s in ("img", "txt")},
    **{f"double_blocks.0.{s}_mod.lin": (768, 128) for s in ("img", "txt")},
    "single_blocks.1.linear2": (128, 640),
    "single_blocks.1.modulation.lin": (384, 128),
    "time_in.in_layer": (128, 256),
    "img_in": (128, 16),
}


def authors_layers(folder, names):
    """The authors' names of some layers, with the shapes of the layers that they stand for."""
    shapes = linears(folder)
    return {
        theirs: (shapes[ours][0] * (3 if "qkv" in theirs else 1), shapes[ours][1]) for theirs, ours in names.items()
    }


WAN = {
    **{
        f"blocks.0.{old}.{x}": f"blocks.0.{new}.to_{x}"
        for old, new in (("self_attn", "attn1"), ("cross_attn", "attn2"))
        for x in "qkv"
    },
    "blocks.0.self_attn.o": "blocks.0.attn1.to_out.0",
    "blocks.0.cross_attn.o": "blocks.0.attn2.to_out.0",
    "blocks.0.ffn.0": "blocks.0.ffn.net.0.proj",
    "blocks.0.ffn.2": "blocks.0.ffn.net.2",
}
H3 = {
    "blocks.1.attn.qkv_proj": "transformer_blocks.1.attn.to_q",
    "blocks.1.attn.out_proj": "transformer_blocks.1.attn.to_out.0",
    "blocks.1.mlp.fc1": "transformer_blocks.1.ff.net.0.proj",
    "blocks.1.adaln_proj.linear": "transformer_blocks.1.adaln_proj.linear",
    "token_refiner.blocks.0.mlp.fc2": "token_refiner.refiner_blocks.0.ff.net.2",
    "final_layer.video_out": "proj_out",
}
QWEN = {
    name: name for name in (f"transformer_blocks.0.{end}" for end in ("attn.add_k_proj", "img_mlp.net.2", "txt_mod.1"))
}


@pytest.mark.parametrize("prefix", ["lora_unet_", "diffusion_model."])
@pytest.mark.parametrize("family", ["flux", "wan21", "qwen-image", "h3"])
def test_kohya_and_comfyui_names_mean_what_diffusers_converters_say(tiny, tiny_flux, tmp_path, family, prefix):
    wan = converters._convert_musubi_wan_lora_to_diffusers
    names, convert = {
        "flux": (None, converters._convert_kohya_flux_lora_to_diffusers),
        "wan21": (WAN, wan if prefix == "lora_unet_" else converters._convert_non_diffusers_wan_lora_to_diffusers),
        "qwen-image": (QWEN, converters._convert_non_diffusers_qwen_lora_to_diffusers),
        "h3": (H3, converters._convert_non_diffusers_minimax_h3_lora_to_diffusers),
    }[family]
    folder = tiny(family) if names else tiny_flux
    tensors, _ = factors(authors_layers(folder, names) if names else FLUX, prefix, KOHYA, rank=4, alpha=1.5)
    actual, theirs = changes(folder, saved(tmp_path / "lora.safetensors", tensors)), convert(dict(tensors))
    theirs = {f"transformer.{key.removeprefix('transformer.')}": t for key, t in theirs.items()}  # FLUX's omits some
    modules = {key.removesuffix(".lora_A.weight") for key in theirs if key.endswith(".lora_A.weight")}
    assert len(modules) >= len(tensors) // 3
    torch.testing.assert_close(
        actual, {m: theirs[f"{m}.lora_B.weight"] @ theirs[f"{m}.lora_A.weight"] for m in modules}
    )


def test_rows_that_are_cut_or_reordered(tiny, tiny_flux, tmp_path):
    """diffusers' converters assume full-size models for these."""
    shapes = {"single_blocks.0.linear1": (896, 128), "final_layer.adaLN_modulation.1": (256, 128)}
    tensors, deltas = factors(shapes, "lora_unet_", KOHYA, alpha=1.0)
    fused, modulation = deltas.values()
    parts = (
        f"transformer.single_transformer_blocks.0.{end}" for end in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    )
    expected = dict(zip(parts, fused.split([128, 128, 128, 512]), strict=True))
    expected["transformer.norm_out.linear"] = modulation.roll(128, 0)
    torch.testing.assert_close(changes(tiny_flux, saved(tmp_path / "flux.safetensors", tensors)), expected)

    diffsynth = "lora_A.default.weight", "lora_B.default.weight"
    tensors, deltas = factors({"blocks.0.attn.qkv_proj": (384, 64)}, "", diffsynth)
    keys = deltas["blocks.0.attn.qkv_proj"].view(4, 3, 32, 64)[:, 1].flatten(0, 1)
    actual = changes(tiny("h3"), saved(tmp_path / "h3.safetensors", tensors))
    torch.testing.assert_close(actual["transformer.transformer_blocks.0.attn.to_k"], keys)


@pytest.mark.parametrize("place", ["header", "folder"])
@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"lora_alpha": 8}, (2, 2)),
        ({"lora_alpha": 8, "use_rslora": True}, (4, 4)),
        ({"lora_alpha": 8, "alpha_pattern": {"proj": 99, "proj_out": 2}}, (2, 0.5)),
    ],
)
def test_alpha_from_pefts_config(tiny_flux, tmp_path, place, config, scales):
    shapes = {"x_embedder": (128, 16), "single_transformer_blocks.0.proj_out": (128, 640)}
    tensors, deltas = factors(shapes, "transformer." if place == "header" else "base_model.model.", rank=4)
    carried = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in config.items()})}
    saved(tmp_path / "adapter_model.safetensors", tensors, carried if place == "header" else None)
    if place == "folder":
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    expected = {f"transformer.{name}": scale * deltas[name] for name, scale in zip(shapes, scales, strict=True)}
    torch.testing.assert_close(changes(tiny_flux, tmp_path), expected)


def test_alpha_from_the_header(tiny_flux, tmp_path):
    tensors, deltas = factors({"x_embedder": (128, 16)}, rank=4)
    actual = changes(tiny_flux, saved(tmp_path / "turbo.safetensors", tensors, {"alpha": "1"}))
    torch.testing.assert_close(actual, {"transformer.x_embedder": deltas["x_embedder"] / 4})


@pytest.mark.parametrize(
    ("file", "prefix", "expert"),
    [
        ("high_noise_model", "transformer.", "transformer"),
        ("style_LowNoise", "transformer.", "transformer_2"),
        ("Lightning_4steps-lora_LOW_fp16", "diffusion_model.", "transformer_2"),
        ("low_poly_high_noise", "diffusion_model.", "transformer"),
        ("yellow_flowers", "transformer.", "transformer"),
        ("style", "transformer_2.", "transformer_2"),
    ],
)
def test_which_expert_is_adapted(tiny, tmp_path, file, prefix, expert):
    name = "blocks.0.attn2.to_v"
    tensors, _ = factors({name: linears(tiny("wan22"))[name]}, prefix)
    assert list(changes(tiny("wan22"), saved(tmp_path / f"{file}.safetensors", tensors))) == [f"{expert}.{name}"]


def test_an_adapter_that_names_no_expert_is_refused(tiny, tmp_path):
    name = "blocks.0.attn2.to_v"
    tensors, _ = factors({name: linears(tiny("wan22"))[name]}, "diffusion_model.")
    with pytest.raises(CheckpointError, match="does not say which this is for"):
        changes(tiny("wan22"), saved(tmp_path / "style.safetensors", tensors))


def pair(name, n=128, k=128, **more):
    return factors({name: (n, k)}, "", **more)[0]


TO_Q = "transformer.transformer_blocks.0.attn.to_q"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (pair("transformer.transformer_blocks.7.attn.to_q"), r"match no linear layer .*blocks\.7"),
        (pair("lora_unet_double_blocks_0_img_attn_gate"), "match no linear layer .*img_attn_gate"),
        (pair("text_encoder.text_projection"), "match no linear layer of CLIPTextModel"),
        (pair("text_encoders.t5xxl.transformer.shared"), "match no linear layer of T5EncoderModel"),
        (pair("vae.decoder.mid_block.attentions.0.to_q"), r"match no linear layer .*vae\.decoder"),
        (pair("transformer_2.proj_out"), "has no transformer_2"),
        (pair("transformer.proj_out", 64, 3072), "64 outputs by 3072 inputs, and proj_out has 16 by 128"),
        (pair("lora_unet_double_blocks_0_img_attn_qkv", 384), "stored twice"),
        (pair("lora_transformer_transformer_blocks_0_attn_to_q"), "another of its keys"),
        ({f"{TO_Q}.dora_scale": torch.ones(128)}, "no DoRA.*dora_scale"),
        ({f"{TO_Q}.lora_down.weight": torch.ones(2, 128)}, "only plain LoRA"),
        ({f"{TO_Q}.lora_B.weight": torch.ones(128, 3)}, r"expected \(128, 2\)"),
        ({f"{TO_Q}.alpha": torch.ones(2)}, "expected one number"),
        ({"transformer.proj_out.lora_A.weight": torch.ones(2, 128)}, "without its up factor"),
    ],
)
def test_nothing_is_skipped(tiny_flux, tmp_path, extra, message):
    source = saved(tmp_path / "lora.safetensors", pair(TO_Q) | extra)
    with pytest.raises(CheckpointError, match=f"lora.safetensors: .*{message}"):
        preflight(Model(ModelOptions(model=str(tiny_flux), lora=[source])), {}, TARGET)


def test_other_refusals(tiny_flux, tmp_path):
    good, bad = saved(tmp_path / "good.safetensors", pair(TO_Q)), pair(TO_Q, alpha=torch.nan)
    with pytest.raises(CheckpointError, match="NaN"):
        denoise(None, {"model": str(tiny_flux), "lora": saved(tmp_path / "bad.safetensors", bad)}, [])
    saved(tmp_path / "bad.safetensors", pair("transformer.other"))
    for lora, message in (
        ([f"a={good}", f"a={good}"], "more than one adapter"),
        ([str(tmp_path)], "several files"),
        ([str(tmp_path / "absent.safetensors")], "does not exist"),
        ([str(tiny_flux / WEIGHTS)], "only plain LoRA"),
    ):
        with pytest.raises(CheckpointError, match=message):
            preflight(Model(ModelOptions(model=str(tiny_flux), lora=lora)), {}, TARGET)
