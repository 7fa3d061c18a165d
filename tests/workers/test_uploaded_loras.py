"""An adapter that is uploaded to loaded stages gives the result that it does as `--lora`."""

import hashlib
import io
import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from quadtone.api.lora import versioned
from quadtone.client import Client
from quadtone.client.upload import Upload
from quadtone.loader.lora import load
from quadtone.protos.internal.stage_pb2 import LoadRequest
from quadtone.workers.rpc.adapters import HeldAdapters
from support.adapters import factors, linears, saved
from support.compiling import compiled_with
from support.flux import REQUEST
from support.keys import keys_file
from support.serving import in_process
from support.stages import assert_differs, assert_matches, generate, load_stages

ASK = {"prompt": "a cat", "seed": 1, **REQUEST, "steps": 2}


def upload(stages, name, file):
    """As the gateway passes it on. Returns the request that uses it."""
    first, *rest = Upload(name, [file]).messages()
    order = LoadRequest(lora=first.lora.SerializeToString(), limit=1 << 30)
    for stage in stages.values():
        if (
            failure := HeldAdapters(stage, None)
            .load(order, b"".join(one.chunk for one in rest))
            .failure
        ):
            raise ValueError(failure)
    model = stages["encode"].model
    model.info = replace(model.info, loras=(versioned(name, ""),))
    return ASK | {"use_lora": model.info.loras}


@pytest.mark.parametrize(
    "options", [{}, {"offload": "layers"}, {"quantization": "fp8", "activations": "full"}]
)
def test_it_equals_the_same_file_at_the_start_and_leaves_other_requests_alone(
    tiny_flux, tmp_path, options
):
    tensors = (
        factors(linears(tiny_flux))[0]
        | factors(linears(tiny_flux, "text_encoder"), "text_encoder.")[0]
    )
    file = f"{saved(tmp_path / 'a.safetensors', tensors)}:0.5"
    stages = load_stages(tiny_flux, **options)
    before, request = generate(stages, ASK), upload(stages, "a", file)
    adapted = generate(stages, request)
    assert_matches(adapted, generate(load_stages(tiny_flux, lora=[file], **options), ASK))
    assert_differs(adapted, before)
    assert torch.equal(generate(stages, ASK)["latents"], before["latents"])


def test_a_small_file_that_expands_is_refused_before_all_of_it_is_loaded(
    tiny_flux, tmp_path, monkeypatch
):
    """Each of its LoKrs is stored as two vectors, and is loaded as a matrix of the layer's size."""
    layers = linears(tiny_flux)
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        tensors[f"transformer.{name}.lokr_w1"] = torch.ones(1, 1)
        tensors[f"transformer.{name}.lokr_w2_a"] = torch.ones(outputs, 1)
        tensors[f"transformer.{name}.lokr_w2_b"] = torch.ones(1, inputs)
    file = Path(saved(tmp_path / "small.safetensors", tensors))
    lora = next(Upload("small", [file]).messages()).lora.SerializeToString()
    stage = load_stages(tiny_flux)["denoise"]
    weight_branch = Mock(wraps=load._weight_branch)
    monkeypatch.setattr(load, "_weight_branch", weight_branch)

    request = LoadRequest(lora=lora, limit=1 << 30, largest=file.stat().st_size)
    response = HeldAdapters(stage, None).load(request, file.read_bytes())
    assert response.failure_kind == "InvalidRequest"
    assert "the key's share of lora_cache_mib" in response.failure
    assert 0 < weight_branch.call_count < len(layers) / 2
    assert not stage.adapters.added


def test_an_output_names_a_keys_own_adapter_and_not_its_owner(tiny_flux, tmp_path):
    tensors = factors(linears(tiny_flux))[0]
    shared = saved(tmp_path / "shared.safetensors", tensors)
    own = saved(tmp_path / "own.safetensors", {key: 2 * value for key, value in tensors.items()})
    keys = keys_file(tmp_path, boutique={"loras": [], "add_loras": True})
    with (
        in_process(model=str(tiny_flux), lora=f"ink={shared}", keys_file=keys) as address,
        Client(address, token="boutique") as client,
    ):
        version = client.add_lora("ink", own).lora.version
        data = client.generate(**ASK, use_lora="ink").data
    metadata = " ".join(map(str, Image.open(io.BytesIO(data)).info.values()))
    assert hashlib.sha256(Path(own).read_bytes()).hexdigest() in metadata
    assert '"ink"' in metadata
    for private in ("boutique", version, "shared.safetensors"):
        assert private not in metadata


def test_a_config_beside_the_file_counts_as_it_does_on_disk(tiny_flux, tmp_path):
    tensors, stages = factors(linears(tiny_flux), "base_model.model.")[0], load_stages(tiny_flux)
    file = saved(tmp_path / "adapter_model.safetensors", tensors)
    unscaled = generate(stages, upload(stages, "a", file))
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 1}))
    scaled = generate(stages, upload(stages, "b", tmp_path))
    assert_matches(scaled, generate(load_stages(tiny_flux, lora=[str(tmp_path)]), ASK))
    assert_differs(scaled, unscaled)

    Path(file).rename(tmp_path / "one.safetensors"), saved(tmp_path / "two.safetensors", tensors)
    with pytest.raises(ValueError, match="may describe any file there"):
        upload(stages, "c", tmp_path / "one.safetensors")


def test_compiled_code_serves_adapters_of_any_rank_without_a_graph_for_each(tiny_flux, tmp_path):
    shapes = {
        name: shape for name, shape in linears(tiny_flux).items() if name.startswith("single_")
    }
    files = [
        saved(tmp_path / f"{rank}.safetensors", factors(shapes, rank=rank)[0])
        for rank in (2, 20, 40, 70, 130)
    ]
    counts = []
    with compiled_with() as graphs:
        stages = load_stages(tiny_flux, compile=True)
        before = generate(stages, ASK)
        for file in files:
            adapted = generate(stages, upload(stages, Path(file).stem, file))
            counts.append(len(graphs))
        assert torch.equal(generate(stages, ASK)["latents"], before["latents"])
        assert counts[1] == counts[-1] == len(graphs)
    assert_matches(adapted, generate(load_stages(tiny_flux, lora=[str(files[-1])]), ASK))


def test_an_error_quotes_only_the_ends_of_a_long_source(tiny_flux):
    with pytest.raises(ValueError, match="does not exist") as caught:
        load_stages(tiny_flux, lora=["x" * 100_000])
    assert len(str(caught.value)) < 1000
