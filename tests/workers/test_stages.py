"""The three stages with real models and no Ray, against diffusers' own pipeline."""

import copyreg
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from quadtone.api.config import load_config
from quadtone.api.model_options import ModelOptions
from quadtone.api.request import resolve
from quadtone.cluster.checks import check_models
from quadtone.kernels.synthetic import relative_error
from quadtone.loader import CheckpointError
from quadtone.loader.shard import Ranks
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.errors import NonFinite
from quadtone.workers.local import LocalPipeline
from quadtone.workers.model import Model
from quadtone.workers.parallel.mesh import MeshGroups
from quadtone.workers.stages import load_stage
from quadtone.workers.stages.packing import unpack
from support.flux import REQUEST, diffusers_result, save_tiny_flux, tiny_transformer

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pipeline(tiny_flux):
    return LocalPipeline(ModelOptions(model=str(tiny_flux)))


def picture(pipeline, prompt="a heron", **options):
    data = pipeline.generate(
        GenerateRequest(**{"prompt": prompt, "seed": 1} | REQUEST | options)
    ).data
    return np.asarray(Image.open(io.BytesIO(data)), dtype=int)


def distance(ours, theirs):
    return np.abs(ours - np.asarray(theirs, dtype=int)).max()


def latents(group, folder):
    model, data = Model(ModelOptions(model=str(folder))), b""
    request = resolve(GenerateRequest(prompt="a heron", seed=1, **REQUEST), model.info)
    for stage in ("encode", "denoise"):
        data = load_stage(model, stage, CPU, MeshGroups(Ranks.of(group))).run(request, data)
    return unpack(data, CPU)["values"]["latents"]


def test_the_picture_is_diffusers_own_and_depends_on_each_option_that_shapes_it(
    tiny_flux, pipeline
):
    expected = diffusers_result(tiny_flux, "a heron", 1)
    assert distance(picture(pipeline), expected) <= 1
    others = {
        "prompt": "a zebra",
        "seed": 2,
        "steps": 3,
        "guidance": 1.0,
        "flow_shift": 9,
        "max_sequence_length": 4,
    }
    checked_elsewhere = {
        "width",
        "height",
        "count",
        "format",
        "use_lora",
        "previews",
        "priority",
        "embed_prompt",
        "cache",
        "precise_steps",
        "model",
        "aspect_ratio",
        "output_compression",
    }
    checked_elsewhere |= {
        "image",
        "mask",
        "output_width",
        "output_height",
        "strength",
        "scheduler",
        "long_prompt",
    }
    for name in sorted(pipeline.model.info.fields - checked_elsewhere):
        assert distance(picture(pipeline, **{name: others[name]}), expected) > 4, name
    assert distance(picture(pipeline), expected) <= 1
    assert (
        distance(picture(pipeline, width=48), diffusers_result(tiny_flux, "a heron", 1, width=48))
        <= 1
    )


def test_no_generator_is_copied_because_torch_leaks_each_copy(pipeline, monkeypatch):
    expected = picture(pipeline)
    monkeypatch.setitem(
        copyreg.dispatch_table, torch.Generator, lambda _: pytest.fail("a generator was copied")
    )
    assert distance(picture(pipeline), expected) == 0


def test_schnell(tmp_path, pipeline):
    save_tiny_flux(tmp_path, schnell=True)
    schnell = LocalPipeline(ModelOptions(model=str(tmp_path)))
    assert distance(picture(schnell), diffusers_result(tmp_path, "a heron", 1)) <= 1
    assert (schnell.model.info.defaults["steps"], pipeline.model.info.defaults["steps"]) == (4, 50)


@pytest.mark.parametrize("size", [2, 4])
def test_sharded_latents_match(tiny_flux, rank_pool, size):
    expected = latents(None, tiny_flux)
    for result in rank_pool.run(size, latents, tiny_flux):
        assert relative_error(result, expected) <= 1e-5


def test_nan_in_the_latents_or_the_picture_is_an_error(pipeline):
    calls = []

    def poison(module, inputs, output):
        calls.append(module)
        return output * torch.nan if len(calls) == 2 else output

    with (
        pipeline.stages["denoise"].components["transformer"].proj_out.register_forward_hook(poison),
        pytest.raises(NonFinite, match="after step 2 of 4"),
    ):
        picture(pipeline)
    with (
        pipeline.stages["decode"]
        .components["vae"]
        .decoder.register_forward_hook(lambda m, x, y: y * torch.nan),
        pytest.raises(NonFinite, match="VAE"),
    ):
        picture(pipeline)


def test_a_failed_request_leaves_no_hook_on_the_denoiser(pipeline):
    def fail(step, steps, result):
        raise KeyError

    request = resolve(GenerateRequest(prompt="a heron", **REQUEST), pipeline.model.info)
    transformer = pipeline.stages["denoise"].components["transformer"]
    hooks = list(transformer._forward_pre_hooks)
    with pytest.raises(KeyError):
        pipeline.stages["denoise"].run(request, pipeline.stages["encode"].run(request, b""), fail)
    assert list(transformer._forward_pre_hooks) == hooks


def test_a_component_can_be_replaced_by_a_folder_or_a_bare_file(tiny_flux, tmp_path):
    other = tiny_transformer()
    other.save_pretrained(tmp_path / "other")
    shutil.copy(
        tmp_path / "other" / "diffusion_pytorch_model.safetensors", tmp_path / "bare.safetensors"
    )
    expected = diffusers_result(tiny_flux, "a heron", 1, components={"transformer": other})
    for source in ("other", "bare.safetensors"):
        options = ModelOptions(model=str(tiny_flux), component=[f"transformer={tmp_path / source}"])
        assert distance(picture(LocalPipeline(options)), expected) <= 1


def test_each_option_reaches_its_component_and_no_other():
    options = ModelOptions(
        quantization=["text_encoder=fp8"], activations="full", backend="reference", dtype="bf16"
    )
    pipeline = LocalPipeline(options)
    encode, denoise, decode = (stage.describe() for stage in pipeline.stages.values())
    assert "fp8 weight-only on reference" in encode.components["text_encoder"]
    assert "fp8 weight-only on reference" in encode.components["text_encoder_2"]
    assert "nvfp4 weight-only on reference" in denoise.components["transformer"]
    assert (
        "fp8"
        not in denoise.components["transformer"]
        + decode.components["vae"]
        + encode.components["vae"]
    )
    assert denoise.settings["dtype"] == "bfloat16"
    assert pipeline.generate(GenerateRequest(prompt="a red circle on black", steps=1)).data


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": ["fp8"]}, "'fp8' was asked for, but the checkpoint is already svdquant"),
        ({"quantization": ["vae=fp8"]}, "--quantization names 'vae'"),
        ({"component": ["unet=."]}, "--component names 'unet'"),
        ({"ignore": ["to_q"]}, "neither is given"),
        (
            {"model": "demo-dense", "quantization": ["fp8"], "ignore": ["to_z"]},
            "'to_z' matches no layer",
        ),
        ({"model": "demo-dense", "quantize_rest": "fp8"}, "this one is dense; use --quantization"),
        ({"encoder_tp": 3}, "text_encoder_2: .* 4 attention heads do not divide by 3"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(CheckpointError, match=message):
        check_models(load_config(device="cpu", **settings))


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("model_index.json", None, "not a diffusers pipeline folder"),
        (
            "model_index.json",
            {"_class_name": "StableDiffusionPipeline"},
            "StableDiffusionPipeline, which is not supp",
        ),
        ("tokenizer_2/tokenizer.json", None, "tokenizer_2: .* no vocabulary"),
        ("vae/diffusion_pytorch_model.safetensors", None, "vae: .* has no .safetensors"),
        ("tokenizer_2/tokenizer.json", "{}", "tokenizer_2: cannot load"),
        (
            "model_index.json",
            {"_class_name": "FluxPipeline", "text_encoder": 5},
            "text_encoder is 5 in the index",
        ),
        (
            "scheduler/scheduler_config.json",
            {"shift": "x"},
            "scheduler_config.json has shift='x'; it must be a number",
        ),
        (
            "scheduler/scheduler_config.json",
            "[]",
            "scheduler_config.json does not hold a JSON object",
        ),
        (
            "transformer/config.json",
            {"_class_name": "X", "num_layers": 10**6},
            "num_layers=1000000; the limit is",
        ),
        pytest.param("vae/config.json", '{"a":' * 40 + "1" + "}" * 40, "nested deeper", id="deep"),
        pytest.param("vae/config.json", "[" * 100_000, "nested deeper", id="very deep"),
        ("quadtone.json", {"format_version": 2}, "format version 2"),
        ("quadtone.json", {"defaults": {"width": 33}}, "quadtone.json: width is 33"),
    ],
)
def test_a_damaged_folder_is_refused(tiny_flux, tmp_path, path, content, message):
    folder = shutil.copytree(tiny_flux, tmp_path / "model")
    (folder / path).write_text(
        content if isinstance(content, str) else json.dumps(content)
    ) if content else (folder / path).unlink()
    with pytest.raises(CheckpointError, match=message):
        check_models(load_config(model=str(folder), device="cpu"))
