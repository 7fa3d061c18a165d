"""Published models on a simulated card, against the simulator's count of live memory."""

import pytest

from quadtone.api.config import load_config
from quadtone.api.memory import Measures, Offloading
from quadtone.api.mesh import Mesh
from quadtone.api.model_options import ModelOptions
from quadtone.api.options import STAGES
from quadtone.api.request import resolve
from quadtone.cluster.checks import check_models
from quadtone.planner.cards import find_card
from quadtone.planner.layouts import Planner
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers import memory
from quadtone.workers.fit import MemoryPlanner, measures_to_fit, request_to_plan_for
from quadtone.workers.local import LocalPipeline
from quadtone.workers.memory import WillNotFit
from quadtone.workers.model import Model
from quadtone.workers.preflight import preflight
from quadtone.workers.stages import load_stage
from support.adapters import factors, linears, saved
from support.simulated_gpu import CUDA, measure_pipeline, simulated_gpu

CARD = 24 * 10**9
FIRST_RUNS = {
    "FLUX.1-schnell": "fp8",
    "Z-Image-Turbo": [],
    "Qwen-Image-2.1": "int8",
    "Wan2.2-TI2V-5B": "fp8",
}
# One pipeline of each family. Most stay dense, because quantized ones simulate far more slowly.
FAMILIES = {
    "FLUX.1-schnell": "fp8",
    "FLUX.1-Kontext-dev": [],
    "FLUX.2-klein-9B": "int8",
    "FLUX-3-klein": [],
    "Krea-2-Raw": [],
    "Qwen-Image": [],
    "Qwen-Image-Edit-2511": [],
    "Qwen-Image-2.1": [],
    "Z-Image-Turbo": [],
    "Wan2.1-I2V-14B": [],
    "Wan2.2-TI2V-5B": [],
    "LTX-2.3": [],
    "MiniMax-H3": [],
}


@pytest.fixture(autouse=True)
def roomy_host(monkeypatch):
    """Offloaded weights take none of this machine's memory here."""
    free_memory = memory.free_memory
    monkeypatch.setattr(
        memory,
        "free_memory",
        lambda device: 10**12 if device.type == "cpu" else free_memory(device),
    )


def config_of(published, name, quantization):
    return load_config(model=str(published(name, narrow=False)), quantization=quantization)


def default_request(info):
    """Later steps take what the first two do, so they are left out."""
    request = request_to_plan_for(info)
    if not info.fixed_steps:
        request.steps = max(2, info.min_steps)
    return request


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_RUNS)
def test_a_default_request_finishes_on_24_gb_with_no_flag(published, name):
    """Run it as three workers would, each with a context and with its card's measures."""
    config = config_of(published, name, FIRST_RUNS[name])
    with simulated_gpu("sm89", CARD, shapes_only=True, processes=3) as gpu:
        info = check_models(config)[0].info
        measures = measures_to_fit(info.memory, [STAGES], CARD)
        model = Model(config.model_options(), "cuda")
        request = default_request(info)
        stages = [
            load_stage(model, stage, CUDA, shares_device=True, measures=measures)
            for stage in STAGES
        ]
        idle = gpu.memory.allocated
        data = b""
        growth = []
        for stage in stages:
            gpu.memory.reset_peak()
            data = stage.run(request, data, lambda *_, **__: None)
            growth.append(gpu.memory.peak - idle)
    assert data
    assert measures.of("denoise") is not Offloading.LAYERS
    if not measures.turns:
        assert idle + sum(growth) + 3 * 0.7e9 < CARD
    if name.startswith("Wan"):
        assert growth[-1] < 10e9


@pytest.mark.slow
def test_flux_would_not_fit_without_the_measures_and_says_which_it_takes(published):
    config = config_of(published, "FLUX.1-schnell", "fp8")
    with simulated_gpu("sm89", 23 * 10**9, shapes_only=True):
        pipeline = LocalPipeline(config.model_options(), CUDA)
        assert pipeline.generate(GenerateRequest(prompt="a cat", steps=1)).data
        assert (
            pipeline.stages["encode"]
            .describe()
            .slowdowns[0]
            .startswith("the text encoder streams from host memory")
        )
    with simulated_gpu("sm89", 23 * 10**9, shapes_only=True):
        model = Model(config.model_options(), "cuda")
        request = resolve(GenerateRequest(prompt="a cat", steps=1), model.info)
        encode, denoise, decode = (load_stage(model, stage, CUDA) for stage in STAGES)
        with pytest.raises(MemoryError):
            decode.run(request, denoise.run(request, encode.run(request, b"")))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_planners_peak_is_within_15_percent_of_the_count(published, monkeypatch, name):
    config = config_of(published, name, FAMILIES[name])
    model = Model(config.model_options(), "cuda")
    request = default_request(model.info)
    card = find_card("h200", memory=1000)
    planner = Planner(model, preflight(model, {}, card.target), config, request, card)
    planned = planner.needs(Mesh()).stages
    # The pipeline would make the same estimate again, and find that this card needs no measures.
    monkeypatch.setattr("quadtone.workers.local.fit_in_process", lambda *_: Measures())
    with simulated_gpu("sm90", 10**12, shapes_only=True) as gpu:
        counted = measure_pipeline(gpu, config.model_options(), request)
    for stage in STAGES:
        assert planned[stage].busy(Offloading.NONE) == pytest.approx(
            counted[stage].peak, rel=0.15
        ), stage
    # Weights are known exactly, and would hide an error in the rest.
    for stage in ("denoise", "decode"):
        assert planned[stage].activations == pytest.approx(
            counted[stage].peak - counted[stage].held, rel=0.15
        ), stage


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["sea", "first-block", "spectrum"])
def test_a_step_cache_and_weighted_adapters_are_counted(tiny_flux, tmp_path, cache):
    for name in ("a", "b"):
        saved(tmp_path / f"{name}.safetensors", factors(linears(tiny_flux), "transformer.")[0])
    lora = [f"{tmp_path / name}.safetensors:0.5" for name in ("a", "b")]
    options = ModelOptions(model=str(tiny_flux), lora=lora, compile=False)
    model = Model(options, "cuda")
    request = resolve(
        GenerateRequest(prompt="a", width=128, height=128, steps=4, cache=cache), model.info
    )
    plans = preflight(model, {}, find_card("h100").target)
    planned = MemoryPlanner(model, plans, request).needs(plans, {}).stages["denoise"]
    with simulated_gpu("sm90", CARD) as gpu:
        counted = measure_pipeline(gpu, options, request)["denoise"]
    assert planned.busy(Offloading.NONE) == pytest.approx(counted.peak, rel=0.15)


def test_a_request_that_cannot_fit_is_refused_before_a_weight_is_read(tiny, monkeypatch):
    monkeypatch.setattr(
        "quadtone.workers.stages.base.fill", lambda *_: pytest.fail("weights were read")
    )
    options = ModelOptions(model=str(tiny("wan21")))

    def large(info):
        return [resolve(GenerateRequest(prompt="a", width=512, height=512, frames=81), info)]

    with (
        simulated_gpu("sm89", 710 * 10**6),
        pytest.raises(WillNotFit, match=r"512×512 and 81 frames needs .* GPU"),
    ):
        LocalPipeline(options, CUDA, large)


def test_a_stage_that_waits_in_host_memory_gives_the_same_bytes(tiny):
    def run(offloading):
        with simulated_gpu("sm89", CARD) as gpu:
            model = Model(ModelOptions(model=str(tiny("wan21")), compile=False), "cuda")
            request = resolve(
                GenerateRequest(prompt="a", seed=0, format="safetensors", **model.info.warm_up),
                model.info,
            )
            measures = Measures(True, dict.fromkeys(STAGES, offloading))
            stages = [load_stage(model, stage, CUDA, measures=measures) for stage in STAGES]
            data = b""
            for stage in stages:
                data = stage.run(request, data)
            return data, gpu.memory.allocated

    resident, resident_bytes = run(Offloading.NONE)
    waiting, waiting_bytes = run(Offloading.WHEN_IDLE)
    assert waiting == resident
    assert waiting_bytes < resident_bytes / 100
