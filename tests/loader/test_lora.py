"""Adapters as they run: on every scheme, under TP, offloaded and compiled."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from quadtone.api.lora import LoraOption
from quadtone.api.model_options import ModelOptions
from quadtone.kernels.synthetic import relative_error
from quadtone.loader.fill import fill
from quadtone.loader.shard import Ranks
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.quantize.denoiser import Recipe
from quadtone.quantize.pipeline import quantize_pipeline
from quadtone.workers.lora import Adapters
from quadtone.workers.model import Model
from support.adapters import (
    KOHYA,
    TARGET,
    denoise,
    dequantized,
    factors,
    linears,
    lokr,
    merged_output,
    of_every_kind,
    saved,
    with_magnitude,
)
from support.flux import REQUEST, tiny_transformer, transformer_inputs
from support.stages import CPU, assert_differs, assert_matches, generate, load_stages, run_stages

ASK = {"prompt": "a cat", "seed": 1, **REQUEST, "steps": 2}


@pytest.fixture(scope="module", params=["dense", "fp8", "mxfp4", "svdquant-nvfp4", "svdquant-int4"])
def options(request, tiny_flux, tmp_path_factory):
    """Those of the tiny FLUX in each scheme."""
    scheme, options = request.param, {"model": str(tiny_flux), "activations": "full"}
    if scheme.startswith("svdquant"):
        runs, folder = [GenerateRequest(**ASK)], tmp_path_factory.mktemp(scheme) / "q"
        quantize_pipeline(
            ModelOptions(**options), Recipe(scheme, 8, fast="int4" in scheme), runs, folder, CPU
        )
        return options | {"model": str(folder)}
    return options if scheme == "dense" else options | {"quantization": scheme}


def test_it_equals_the_dequantized_model_with_the_lora_merged(
    tiny_flux, tmp_path, rank_pool, options
):
    shapes = linears(tiny_flux)
    one, first = factors(shapes)
    two, second = factors(
        {name: shape for name, shape in shapes.items() if "to_k" not in name}, rank=5, alpha=3.0
    )
    lora = [
        f"one={saved(tmp_path / 'one.safetensors', one)}",
        f"two={saved(tmp_path / 'two.safetensors', two)}",
    ]

    merged, state = tiny_transformer(), dequantized(options)
    for name in shapes:
        state[f"{name}.weight"] = (
            state[f"{name}.weight"] + 0.5 * first[name] - 0.7 * second.get(name, 0)
        )
    merged.load_state_dict(state)
    expected = merged(**transformer_inputs()).sample.detach()
    for size in (1, 2):
        base = rank_pool.run(size, denoise, options, [[]])[0][0]
        choices = [["two:-0.7", "one:0.5"], [], ["one:0"]]
        for adapted, removed, zero in rank_pool.run(
            size, denoise, options | {"lora": lora}, choices
        ):
            assert relative_error(adapted, expected) < 2e-5
            assert relative_error(base, expected) > 0.1
            assert torch.equal(removed, base)
            assert torch.equal(zero, base)


def test_every_kind_equals_the_dequantized_model_with_it_merged(
    tiny_flux, tmp_path, rank_pool, options
):
    state, names = dequantized(options), list(linears(tiny_flux))
    adapters = {f"turn{turn}": of_every_kind(state, names, turn) for turn in (0, 7, 14)}
    lora = [
        f"{name}={saved(tmp_path / f'{name}.safetensors', tensors)}"
        for name, (tensors, _) in adapters.items()
    ]
    weights = dict(zip(adapters, (1, 0.5, -0.5), strict=True))
    expected = [merged_output(state, adapters[name][1], weight) for name, weight in weights.items()]
    choices = [[], *([f"{name}:{weight}"] for name, weight in weights.items()), []]
    for size in (1, 2):
        for before, *adapted, after in rank_pool.run(
            size, denoise, options | {"lora": lora}, choices
        ):
            assert max(map(relative_error, adapted, expected)) < 2e-5
            assert min(relative_error(before, output) for output in expected) > 0.1
            assert relative_error(before, merged_output(state, {})) < 2e-5
            assert torch.equal(before, after)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_magnitude_spans_the_parts_of_a_fused_layer(tiny_flux, tmp_path, rank_pool, dim):
    options = {"model": str(tiny_flux), "activations": "full", "quantization": "fp8"}
    state = dequantized(options)
    keys = [
        f"single_transformer_blocks.0.{end}.weight"
        for end in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    weight = torch.cat([state[key] for key in keys])
    tensors, delta = with_magnitude(*lokr(*weight.shape), weight, dim)
    file = saved(
        tmp_path / "a.safetensors",
        {f"lora_unet_single_blocks_0_linear1.{k}": t for k, t in tensors.items()},
    )
    expected = merged_output(state, dict(zip(keys, delta.split([128, 128, 128, 512]), strict=True)))
    for (output,) in rank_pool.run(2, denoise, options | {"lora": file}, [[]]):
        assert (
            relative_error(output, expected)
            < 2e-5
            < 0.01
            < relative_error(output, merged_output(state, {}))
        )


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
            weights[key] = weights[key] + deltas.get(
                key.removeprefix("text_model.").replace(".weight", ""), 0
            )
        save_file(weights, file)
    lora = [
        saved(tmp_path / "always.safetensors", always),
        f"text={saved(tmp_path / 'text.safetensors', chosen)}",
    ]
    expected = generate(load_stages(merged), ASK)
    partly = generate(load_stages(tiny_flux, component={"transformer": str(merged)}), ASK)
    assert_differs(partly, expected)
    reported = load_stages(tiny_flux, lora=lora)["denoise"].describe().settings["lora"]
    assert (
        reported == f"always.safetensors, text=text.safetensors ({len(linears(tiny_flux))} layers)"
    )
    requests = [ASK, ASK | {"use_lora": ["text"]}, ASK]
    for size, more in ((2, {}), (1, {"offload": "layers"})):
        (before, adapted, after), _ = rank_pool.run(
            size, run_stages, tiny_flux, requests, {"lora": lora, **more}
        )[0]
        assert_matches(adapted, expected)
        assert_matches(before, partly)
        assert torch.equal(before["latents"], after["latents"])


@pytest.mark.parametrize(
    ("turn", "scheme"), [(3, {}), (0, {"quantization": "fp8", "activations": "full"})]
)
def test_compiled_code_follows_the_choice_without_recompiling(tiny_flux, tmp_path, turn, scheme):
    """Nor for another block, though its ranks differ and one of its layers has no adapter."""
    single = {
        name: shape for name, shape in linears(tiny_flux).items() if name.startswith("single_")
    }
    adapted = {
        "a": {name: shape for name, shape in single.items() if not name.endswith("0.proj_mlp")},
        "b": {name: shape for name, shape in single.items() if ".1." in name},
    }
    lora = [
        f"{key}={saved(tmp_path / f'{key}.safetensors', factors(shapes, rank=rank)[0])}"
        for rank, (key, shapes) in enumerate(adapted.items(), 1)
    ]
    options = {"model": str(tiny_flux), **scheme}
    state = {
        key: value
        for key, value in dequantized(options).items()
        if key.startswith("single_transformer_blocks.1")
    }
    mixed, _ = of_every_kind(state, list(adapted["b"]), turn)
    options["lora"] = [*lora, f"c={saved(tmp_path / 'c.safetensors', mixed)}"]
    choices = [["a"], [], ["a:2", "b"], ["b"], ["c"], ["a", "c:0.5"]]
    model, graphs, counts = Model(ModelOptions(**options, compile=True)), [], set()
    plan = model.plan("transformer", Ranks(), TARGET)
    fill(plan, CPU)
    adapters = Adapters(model, {"transformer": plan}, CPU)
    assert adapters.summary.endswith(f"({len(single) - 1 + 2} layers)")  # and two norms
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def packed(
        _, args, kwargs
    ):  # FLUX hands its later blocks views, whose strides alone would need a graph
        states = (name for name in kwargs if name.endswith("hidden_states"))
        return args, kwargs | {
            name: kwargs[name].clone(memory_format=torch.contiguous_format) for name in states
        }

    for block in plan.model.single_transformer_blocks:
        block.register_forward_pre_hook(packed, with_kwargs=True)
        block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
    for choice, expected in zip(choices, denoise(None, options, choices), strict=True):
        adapters.select(adapters.choose(GenerateRequest(use_lora=choice)))
        assert relative_error(plan.model(**transformer_inputs()).sample, expected) < 1e-5
        counts.add(len(graphs))
    assert counts == {1}


def test_adapters_come_and_go_and_leave_the_model_as_it_was(tiny_flux, tmp_path):
    options, names = {"model": str(tiny_flux)}, list(linears(tiny_flux))
    state, model = dequantized(options), Model(ModelOptions(**options))
    plan = model.plan("transformer", Ranks(), TARGET)
    fill(plan, CPU)
    modules, parameters = dict(plan.model.named_modules()), list(plan.model.parameters())
    adapters = Adapters(model, {"transformer": plan}, CPU)
    (first, deltas), (second, more) = of_every_kind(state, names), factors(linears(tiny_flux))
    both = {
        key: delta + 0.5 * more.get(key.removesuffix(".weight"), 0) for key, delta in deltas.items()
    }

    def output(*use_lora):
        adapters.select(adapters.choose(GenerateRequest(use_lora=use_lora)))
        return plan.model(**transformer_inputs()).sample

    base = output()
    adapters.add("first@1", [LoraOption("first", saved(tmp_path / "first.safetensors", first))])
    adapters.add(
        "named@1", [LoraOption("named", saved(tmp_path / "second.safetensors", second), 0.25)]
    )
    assert relative_error(output("first@1", "named@1:2"), merged_output(state, both)) < 2e-5
    adapters.remove("named@1")
    assert relative_error(output("first@1"), merged_output(state, deltas)) < 2e-5
    assert torch.equal(output(), base)
    assert dict(plan.model.named_modules()) == modules
    assert list(map(id, plan.model.parameters())) == list(map(id, parameters))
