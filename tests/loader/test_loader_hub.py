"""Hub ids, against a mock hub on loopback."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants

from quadtone.api.mesh import Mesh
from quadtone.api.model_options import ModelOptions
from quadtone.kernels.backend import Target
from quadtone.loader import CheckpointError, load_into, load_model
from quadtone.loader.files import hub as hub_module
from quadtone.loader.files.hub import Source
from quadtone.loader.fill import fill
from quadtone.loader.shard import Ranks
from quadtone.workers.model import Model
from quadtone.workers.preflight import preflight
from support.flux import transformer_inputs
from support.gguf_files import write_gguf
from support.hub import Hub

WEIGHTS = "diffusion_pytorch_model.safetensors"
CPU = Target("cpu")


@pytest.fixture
def hub(tiny_flux, tmp_path, monkeypatch):
    server = Hub()
    server.repos["acme/flux"] = tiny_flux
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    yield server
    server.stop()


def weights_sent(hub):
    return [name for name in hub.downloads if name.endswith(".safetensors")]


def output(source):
    return load_model(source, device="cpu")(**transformer_inputs())[0]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_pipeline_is_planned_from_headers_alone(hub, tiny_flux, honours_ranges):
    def reports(model):
        plans = preflight(Model(ModelOptions(model=model)), {"denoise": Mesh(2)}, CPU)
        return {name: plan.report() for stage in plans.values() for name, plan in stage.items()}

    hub.honours_ranges = honours_ranges
    assert reports("acme/flux") == reports(str(tiny_flux))
    assert weights_sent(hub) == []
    assert hub.ranged_bytes < sum(file.stat().st_size for file in tiny_flux.rglob("*.safetensors")) / 100


def test_a_stage_downloads_only_its_own_weights_and_not_those_replaced(hub, tiny_flux, tmp_path_factory):
    hub.repos["acme/finetunes"] = folder = tmp_path_factory.mktemp("finetunes")
    for name in ("a.safetensors", "b.safetensors"):
        shutil.copy(tiny_flux / "transformer" / WEIGHTS, folder / name)
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "describes another file"}}')
    Source.parse("acme/finetunes").fetch(weights=False)
    model = Model(ModelOptions(model="acme/flux", component="transformer=acme/finetunes/b.safetensors"))
    preflight(model, {}, CPU)
    assert weights_sent(hub) == []
    for name in model.models("denoise"):
        fill(model.plan(name, Ranks(), CPU), torch.device("cpu"))
    assert weights_sent(hub) == ["acme/finetunes/b.safetensors"]
    assert hub.ranged_bytes < (folder / "b.safetensors").stat().st_size / 50


def test_ranks_on_one_node_share_one_download(hub):
    with ThreadPoolExecutor(3) as pool:
        folders = set(pool.map(Source.fetch, [Source.parse("acme/flux/transformer")] * 3))
    assert len(folders) == 1
    assert weights_sent(hub) == [f"acme/flux/transformer/{WEIGHTS}"]


def test_the_cache_serves_when_the_hub_is_down(hub, tiny_flux):
    assert torch.equal(output("acme/flux/transformer"), output(tiny_flux / "transformer"))
    Source.parse("acme/flux/vae").open()
    hub.stop()
    hub_module._list.cache_clear()
    assert torch.equal(output("acme/flux/transformer"), output(tiny_flux / "transformer"))
    for component in ("vae", "text_encoder"):
        with pytest.raises(CheckpointError, match=f"'acme/flux/{component}' is not in this machine's cache"):
            load_model(f"acme/flux/{component}")
    with pytest.raises(CheckpointError, match="'acme/other' is not on this machine"):
        load_model("acme/other")


@pytest.mark.parametrize("read", [Source.open, Source.fetch])
def test_a_gated_model_asks_for_a_token(hub, tiny_flux, tmp_path_factory, read):
    hub.repos["acme/gated"] = folder = tmp_path_factory.mktemp("gated")
    shutil.copy(tiny_flux / "transformer" / WEIGHTS, folder)
    hub.gated.add("acme/gated")
    with pytest.raises(CheckpointError, match=r"acme/gated is gated.*HF_TOKEN"):
        read(Source.parse("acme/gated"))


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("acme/absent", None, "'acme/absent' is not on this machine, and Hugging Face did not provide it"),
        ("acme/flux/unet", None, "acme/flux has no file or folder named 'unet'"),
        ("acme/flux/vae", "v9", "acme/flux has no such revision"),
    ],
)
def test_wrong_names_are_explained(hub, name, revision, message):
    with pytest.raises(CheckpointError, match=message):
        Source.parse(name, revision).open()


def test_a_gguf_file_is_planned_from_its_header_and_only_it_is_downloaded(hub, tmp_path_factory):
    hub.repos["acme/gguf"] = folder = tmp_path_factory.mktemp("gguf")
    files = {kind: folder / f"a-{kind}.gguf" for kind in ("Q4_0", "Q8_0")}
    decoded = {kind: write_gguf(files[kind], {"a.weight": torch.randn(4, 32)}, {"a.weight": kind}) for kind in files}
    assert list(Source.parse("acme/gguf/a-Q8_0.gguf").open().tensors) == ["a.weight"]
    with pytest.raises(CheckpointError, match="several GGUF files; name one of"):
        Source.parse("acme/gguf").open()
    assert hub.downloads == []
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(32, 4, bias=False)})
    load_into(model, "acme/gguf/a-Q8_0.gguf", backend="reference")
    assert torch.equal(model.a(torch.eye(32)).T, decoded["Q8_0"]["a.weight"])
    assert hub.downloads == ["acme/gguf/a-Q8_0.gguf"]
