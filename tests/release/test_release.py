"""The files that the release wrote still open.

The folder of samples is named after the commit that wrote it, and never changes. Its checkpoints
were made from a tiny random FLUX by `quadtone quantize`. `outputs.safetensors` is what that commit
computed from each, and `config.json` is what it read from `config.yaml`, which sets every key.
"""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from quadtone.api.config import load_config
from quadtone.api.model_options import ModelOptions
from quadtone.api.options import STAGES
from quadtone.cli.main import app
from quadtone.kernels.synthetic import relative_error
from quadtone.loader import load_model
from quadtone.workers.local import LocalPipeline
from support.serving import LocalService

SAMPLES = Path(__file__).parent / "1f90dc4"


def only_keys_of(old, new):
    return {key: only_keys_of(old[key], new[key]) for key in old} if isinstance(old, dict) else new


def test_a_config_means_what_it_meant():
    then = json.loads((SAMPLES / "config.json").read_text())
    then["offload"] = dict.fromkeys(STAGES, then["offload"])  # one value stands for every stage
    assert only_keys_of(then, load_config(SAMPLES / "config.yaml").model_dump(mode="json")) == then


@pytest.mark.parametrize("method", ["svdquant-nvfp4", "svdquant-int4", "fp8"])
def test_a_checkpoint_computes_what_it_computed(method):
    model = load_model(SAMPLES / method, device="cpu", activations="full")
    result = model(**load_file(SAMPLES / "inputs.safetensors")).sample
    for name, then in load_file(SAMPLES / "outputs.safetensors").items():
        assert (relative_error(result, then) <= 1e-5) == (name == method)


def records(folder):
    return map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())


def run_again(name, folder, *flags):
    out = shutil.copytree(SAMPLES / name, folder / name)
    arguments = "batch", SAMPLES / "prompts.csv", "--out", out, "--steps", 4, *flags
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert (result.exit_code, result.stderr) == (0, "2 rows: 2 already done, 0 to do\n")
    for path in (SAMPLES / name).glob("*.png"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    for then, now in zip(records(SAMPLES / name), records(out), strict=True):
        migrated = {"format_version", "model"} if "served" in then["model"] else set()
        for key in then.keys() - migrated:
            assert now[key] == then[key]


def test_a_finished_batch_is_not_redone(tmp_path):
    run_again(
        "batch",
        tmp_path,
        "--model",
        "demo-dense",
        "--quantization",
        "fp8",
        "--device",
        "cpu",
        "--in-process",
    )


@pytest.fixture(scope="module")
def demo():
    return LocalPipeline(ModelOptions())


def test_a_servers_batch_is_not_redone_and_new_outputs_keep_its_metadata(demo, tmp_path):
    with LocalService(info=demo.model.info, engine=demo.stages.get, warm_up=False) as service:
        run_again("served-batch", tmp_path, "--server", service.address)
        with service.client() as client:
            [path] = client.generate(
                "a red circle on black", seed=1, steps=4, width=32, height=32, embed_prompt=True
            ).save(tmp_path / "a.png")
    now = Image.open(path).info
    then = Image.open(SAMPLES / "served-batch/000001.png").info
    assert now.keys() == then.keys()
    notes = json.loads(now["quadtone"])
    for added in ("weights", "device", "software"):
        del notes[added]
    assert notes == json.loads(then["quadtone"]) | {"format_version": 2, "long_prompt": "whole"}
