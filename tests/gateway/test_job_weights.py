"""After a restart, a job goes on only with the weights that it was accepted for."""

import json
import os
import shutil
import time
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from quadtone.api.config import load_config
from quadtone.api.model_options import ModelOptions
from quadtone.api.weights import SECOND_PASS_LORA, changed_weights, weights_used_by
from quadtone.cluster.checks import check_models
from quadtone.loader.files import stamps
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.model import Model
from quadtone.workers.weight_digests import lineage_of, weight_digests
from support.adapters import factors, linears, saved
from support.fake_stage import INFO, FakeStage
from support.serving import failure, fake_model, serving, until

WEIGHTS = {"transformer": "1", "vae": "2", "LoRA ink": "3", "fixed LoRAs": "4"}


def digests(folder, **settings):
    model = Model(ModelOptions(model=str(folder), **settings))
    model.pin()
    return weight_digests(model)


def fine_tune(folder):
    """Change one tensor in the middle, and leave the file's size and time as they were."""
    [file] = folder.glob("*.safetensors")
    status = file.stat()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[sorted(tensors)[len(tensors) // 2]] += 0.01
    save_file(tensors, file, {"format": "pt"})
    assert file.stat().st_size == status.st_size
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def model(name, id, **changes):
    return fake_model(name, id, replace(INFO, name=name), weights=WEIGHTS | changes)


class StopsAtTheThirdOutput(FakeStage):
    def step(self, state, on_block):
        while state.request.seed >= 2:
            time.sleep(0.01)
            on_block()  # it raises when the server stops
        return super().step(state, on_block)


def half_done_job(state_dir):
    """Stop a server after two of a job's four outputs. Returns its id and those outputs."""
    settings = {"models": [model("flux", "old")], "engine": StopsAtTheThirdOutput}
    with serving(state_dir=state_dir, warm_up=False, **settings) as (_, client, _):
        job = client.submit("a", seed=0, count=4)
        until(lambda: len(job.status().outputs) == 2)
        return job.id, [job.output(index).data for index in (0, 1)]


def test_other_weights_fail_it_and_its_finished_outputs_stay(tmp_path):
    id, finished = half_done_job(tmp_path)
    models = [model("flux", "new", transformer="other")]
    with serving(state_dir=tmp_path, models=models, warm_up=False) as (_, client, _):
        job = client.job(id)
        assert failure(job.result)[1].endswith(
            "model flux no longer has the weights that the job was accepted for "
            "(changed: transformer); its first 2 outputs can be fetched"
        )
        assert [job.output(index).data for index in (0, 1)] == finished
        assert len(job.status().outputs) == 2


def test_it_follows_its_weights_to_another_name(tmp_path):
    id, finished = half_done_job(tmp_path)
    unused = {"LoRA ink": "other", "controlnet": "added"}
    models = [model("flux", "new", vae="other"), model("renamed", "moved", **unused)]
    with serving(state_dir=tmp_path, models=models, warm_up=False) as (_, client, _):
        outputs = client.job(id).result().outputs
    assert [output.model for output in outputs] == ["flux", "flux", "renamed", "renamed"]
    assert [output.data for output in outputs[:2]] == finished


def test_a_job_needs_only_the_optional_weights_that_it_uses():
    optional = ["LoRA ink", "controlnet", "prompt_enhancer", "latent_upsampler", SECOND_PASS_LORA]
    weights = dict.fromkeys(["vae", "fixed LoRAs", *optional], "0")
    assert list(weights_used_by(GenerateRequest(), False, weights)) == ["vae", "fixed LoRAs"]
    request = GenerateRequest(use_lora=["ink:2"], enhance=True, upsample=True)
    assert weights_used_by(request, True, weights) == weights


def test_a_moved_copy_with_other_ranks_and_defaults_has_the_same_weights(tiny_flux, tmp_path):
    [first] = check_models(load_config(model=str(tiny_flux), device="cpu"))
    copy = shutil.copytree(tiny_flux, tmp_path / "renamed", copy_function=shutil.copy)
    (copy / "quadtone.json").write_text(json.dumps({"defaults": {"steps": 3}}))
    config = copy / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": "other"}))
    settings = {"tp": 2, "defaults": {"guidance": 2}, "offload": "layers"}
    [second] = check_models(load_config(model=str(copy), device="cpu", **settings))
    assert second.id != first.id
    assert second.weights == first.weights
    assert second.lineage == first.lineage != ()
    assert {"transformer", "text_encoder_2", "tokenizer", "vae"} < first.weights.keys()


def test_what_makes_other_weights(tiny_flux, tmp_path):
    first = digests(tiny_flux)
    tuned = shutil.copytree(tiny_flux, tmp_path / "tuned")
    fine_tune(tuned / "transformer")
    fine_tune(tuned / "vae")
    lora = saved(tmp_path / "a.safetensors", factors(linears(tiny_flux))[0])
    cases = [
        (digests(tuned), ["transformer", "vae"]),
        (digests(tiny_flux, component=f"vae={tuned / 'vae'}"), ["vae"]),
        (digests(tiny_flux, quantization="fp8"), ["transformer"]),
        (digests(tiny_flux, lora=str(lora)), ["fixed LoRAs"]),
        (digests(tiny_flux, lora=f"ink={lora}"), []),
    ]
    for present, changed in cases:
        assert changed_weights(first, present) == changed

    with_lora = digests(tiny_flux, lora=str(lora))
    assert changed_weights(with_lora, digests(tiny_flux, lora=f"{lora}:0.5")) == ["fixed LoRAs"]
    moved = shutil.move(lora, tmp_path / "b.safetensors")
    assert digests(tiny_flux, lora=str(moved)) == with_lora


def test_a_models_lineage_outlasts_its_quantization_and_vae(tiny_flux, tmp_path):
    def lineage(folder, **settings):
        model = Model(ModelOptions(model=str(folder), **settings))
        model.pin()
        return set(lineage_of(model))

    first = lineage(tiny_flux)
    other = shutil.copytree(tiny_flux, tmp_path / tiny_flux.name)
    fine_tune(other / "vae")
    assert lineage(other) == lineage(tiny_flux, quantization="fp8") == first
    fine_tune(other / "transformer")
    assert not lineage(other) & first
    swapped = {"component": f"transformer={other / 'transformer'}"}
    assert lineage(tiny_flux, **swapped) & first

    weightless = shutil.copytree(
        tiny_flux, tmp_path / "weightless", ignore=shutil.ignore_patterns("diffusion*")
    )
    shutil.copytree(tiny_flux / "vae", weightless / "vae", dirs_exist_ok=True)
    original = {"component": f"transformer={tiny_flux / 'transformer'}"}
    assert lineage(weightless, **swapped) & lineage(weightless, **original)


def test_the_digests_that_waiting_jobs_hold_never_change():
    weights = digests("demo-dense")
    assert weights["transformer"] == "087c2f1e213ba907"
    assert weights["tokenizer"] == "2254b836cc6f754e"
    assert weights["fixed LoRAs"] == "4f53cda18c2baa0c"


def test_a_large_gguf_file_is_sampled_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "SAMPLED_BYTES", 1024)
    path = tmp_path / "a.gguf"
    path.write_bytes(bytes(4 << 20))
    first = stamps.Stamp.of(path).sample
    path.write_bytes(bytes((4 << 20) - 2048) + b"x" * 2048)
    assert stamps.Stamp.of(path).sample != first


@pytest.mark.slow
def test_on_the_hub_only_the_files_count_and_none_is_downloaded(hub, tiny_flux, tmp_path):
    first = digests("acme/flux")
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    edited = shutil.copytree(tiny_flux, tmp_path / "edited")
    (edited / "README.md").write_text("Now with a description.")
    hub.push("acme/flux", edited)
    assert digests("acme/flux") == first

    for source in Model(ModelOptions(model="acme/flux")).sources.values():
        source.fetch()
    hub.faults["revision"] = [503] * 3
    assert digests("acme/flux") == first  # from the cache, while the hub is out of reach

    tuned = shutil.copytree(edited, tmp_path / "tuned")
    fine_tune(tuned / "transformer")
    hub.push("acme/flux", tuned)
    assert changed_weights(first, digests("acme/flux")) == ["transformer"]
