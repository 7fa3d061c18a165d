"""A bare request gets its authors' settings, copied here from the sources in recipes.py."""

import json
import shutil

import pytest
from diffusers import LTX2VideoTransformer3DModel
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from safetensors import safe_open
from typer.testing import CliRunner

from quadtone.api.model_options import ModelOptions
from quadtone.api.options import OPTIONS
from quadtone.api.request import default_settings, resolve
from quadtone.cli.main import app
from quadtone.loader.files.origin import ORIGIN_FILE, OriginRecord
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.compat.diffusers_ltx2 import SkippableAttention, allow_skipping
from quadtone.workers.families.recipes import WAN_NEGATIVE_PROMPT
from quadtone.workers.local import LocalPipeline
from quadtone.workers.model import Model
from support import tiny_parts
from support.catalog import CLIP, assemble, judged, parts
from support.compiling import compiled_with
from support.families import BASE, FIRST, diffusers_result, picture, pipeline
from support.flux import enliven
from support.published import PUBLISHED, published_configs
from support.stages import assert_differs, assert_matches, generate, load_stages

SCHEDULER = "scheduler/scheduler_config.json"
TRANSFORMER = "transformer/config.json"
INDEX = "model_index.json"


def size(width, height):
    return {"width": width, "height": height}


def tokens(count):
    return {"max_sequence_length": count, "long_prompt": "whole"}


SQUARE = size(1024, 1024)
FLUX = SQUARE | tokens(512)
QWEN = {"guidance": 4, "negative_prompt": " "}
LTX = size(768, 512) | tokens(1024) | {"frames": 121}
GUIDED_LTX = LTX | {"guidance": 3, "stg_scale": 1, "negative_prompt": DEFAULT_NEGATIVE_PROMPT}
WAN = tokens(512) | {"frames": 81, "negative_prompt": WAN_NEGATIVE_PROMPT}
WAN_480P = WAN | size(832, 480)
WAN_720P = WAN | size(1280, 720)
AUTHORS = {
    "FLUX.1-dev": FLUX | {"steps": 50, "guidance": 3.5},
    "FLUX.1-schnell": SQUARE | tokens(256) | {"steps": 4, "guidance": 3.5},
    "FLUX.1-Kontext-dev": FLUX | {"steps": 30, "guidance": 2.5},
    "FLUX.2-dev": FLUX | {"steps": 50, "guidance": 4},
    "FLUX.2-klein-9B": FLUX | {"steps": 4},
    "FLUX-3-klein": SQUARE | tokens(8192) | {"steps": 16},
    "Krea-2-Raw": FLUX | {"steps": 52, "guidance": 3.5 + 1, "negative_prompt": ""},
    "Qwen-Image": QWEN | size(1328, 1328) | tokens(512) | {"steps": 50},
    "Qwen-Image-Edit-2511": QWEN | SQUARE | {"steps": 40},
    "Qwen-Image-2.1": size(2048, 2048) | {"steps": 40, "guidance": 1},
    "Z-Image-Turbo": FLUX | {"steps": 8, "guidance": 0 + 1},
    "Wan2.1-I2V-14B": WAN_720P | {"steps": 40, "guidance": 5, "flow_shift": 5},
    "Wan2.2-T2V-A14B": WAN_480P | {"steps": 40, "guidance": 4, "guidance_2": 3, "flow_shift": 12},
    "Wan2.2-I2V-A14B": WAN_480P
    | {"steps": 40, "guidance": 3.5, "guidance_2": 3.5, "flow_shift": 5},
    "Wan2.2-TI2V-5B": WAN
    | size(1280, 704)
    | {"frames": 121, "steps": 50, "guidance": 5, "flow_shift": 5},
    "LTX-2": GUIDED_LTX | {"steps": 40},
    "LTX-2.3": GUIDED_LTX | {"steps": 30},
    "LTX-2.5": LTX | {"steps": 8, "guidance": 1, "scheduler": "euler_ancestral"},
    "MiniMax-H3": size(1344, 768) | {"frames": 124, "steps": 50},
}
# For each variant: its folder's name, the published folder that it is made from, its changed
# configs, and its settings.
VARIANTS = {
    "FLUX.1-Krea-dev": ("FLUX.1-dev", {}, FLUX | {"steps": 28, "guidance": 4.5}),
    "FLUX.2-klein-base": (
        "FLUX.2-klein-9B",
        {INDEX: {"is_distilled": False}},
        FLUX | {"steps": 50, "guidance": 4},
    ),
    "FLUX-3-klein-base": (
        "FLUX-3-klein",
        {TRANSFORMER: {"flow_map": False}},
        SQUARE | tokens(8192) | {"steps": 50, "guidance": 4, "negative_prompt": ""},
    ),
    "Krea-2-Turbo": ("Krea-2-Raw", {INDEX: {"is_distilled": True}}, FLUX | {"steps": 8}),
    "Qwen-Image-Edit": (
        "Qwen-Image-Edit-2511",
        {INDEX: {"_class_name": "QwenImageEditPipeline"}},
        QWEN | SQUARE | {"steps": 50},
    ),
    "Z-Image": (
        "Z-Image-Turbo",
        {SCHEDULER: {"shift": 6.0}},
        FLUX | {"steps": 50, "guidance": 4 + 1, "negative_prompt": ""},
    ),
    "Wan-14B": (
        "Wan2.2-T2V-A14B",
        {INDEX: {"boundary_ratio": None}},
        WAN_480P | {"steps": 50, "guidance": 5, "flow_shift": 5},
    ),
    "Wan-small": (
        "Wan2.2-T2V-A14B",
        {
            INDEX: {"boundary_ratio": None},
            TRANSFORMER: {"num_attention_heads": 12, "num_layers": 30},
        },
        WAN_480P | {"steps": 50, "guidance": 6, "flow_shift": 8},
    ),
    "Wan-I2V": (
        "Wan2.1-I2V-14B",
        {SCHEDULER: {"flow_shift": 3.0}},
        WAN_480P | {"steps": 40, "guidance": 5, "flow_shift": 3},
    ),
    "Wan-I2V-720P": ("Wan2.1-I2V-14B", {SCHEDULER: {"flow_shift": 3.0}}, AUTHORS["Wan2.1-I2V-14B"]),
    "Wan-I2V-480P": (
        "Wan2.1-I2V-14B",
        {},
        WAN_480P | {"steps": 40, "guidance": 5, "flow_shift": 5},
    ),
    "Wan-FLF2V": (
        "Wan2.1-I2V-14B",
        {SCHEDULER: {"flow_shift": 3.0}, TRANSFORMER: {"pos_embed_seq_len": 514}},
        WAN_720P | {"steps": 50, "guidance": 5, "flow_shift": 16},
    ),
}


def edit(folder, changes):
    for file, values in changes.items():
        path = folder / file
        config = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(config | values))
    return folder


def info_of(folder, **options):
    return Model(ModelOptions(model=str(folder), **options)).info


def settings_of(folder, **options):
    settings = default_settings(info_of(folder, **options))
    del settings["count"]
    del settings["format"]
    return settings


def resolved(folder, **fields):
    return resolve(GenerateRequest(prompt="a heron", **fields), info_of(folder))


@pytest.fixture
def wan22(tiny, tmp_path):
    """With the scheduler that is published."""
    return edit(
        shutil.copytree(tiny("wan22"), tmp_path / "wan22"), {SCHEDULER: {"flow_shift": 3.0}}
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_its_authors_settings(published_data, tmp_path, name):
    assert settings_of(published_configs(published_data, name, tmp_path / "model")) == AUTHORS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_has_settings_of_its_own(published_data, tmp_path, name):
    base, changes, expected = VARIANTS[name]
    assert (
        settings_of(edit(published_configs(published_data, base, tmp_path / name), changes))
        == expected
    )


def test_krea_dev_is_known_by_where_its_pipeline_or_its_transformer_came_from(tiny, tmp_path):
    folder = shutil.copytree(tiny("flux"), tmp_path / "krea-dev" / "models" / "copy")
    assert settings_of(folder)["guidance"] == 3.5
    weights = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    file = shutil.copy(weights, tmp_path / "flux1-krea-dev.safetensors")
    assert settings_of(folder, component={"transformer": str(file)})["guidance"] == 4.5
    (folder / ORIGIN_FILE).write_text(OriginRecord("black-forest-labs/FLUX.1-Krea-dev").to_json())
    assert settings_of(folder)["guidance"] == 4.5


def test_wan22_runs_as_diffusers_does_at_the_authors_settings(wan22, monkeypatch):
    request = BASE | {"frames": 5, "steps": 8}
    ours = generate(load_stages(wan22), request)
    authors = request | {"guidance": 4, "guidance_2": 3, "negative_prompt": WAN_NEGATIVE_PROMPT}
    assert_differs(ours, diffusers_result("wan22", authors))
    stock = pipeline("wan22")
    monkeypatch.setattr(
        stock, "scheduler", type(stock.scheduler).from_config(stock.scheduler.config, flow_shift=12)
    )
    assert_matches(ours, diffusers_result("wan22", authors))


def test_the_request_and_then_the_folder_come_before_the_recipe(wan22):
    edit(
        wan22,
        {"quadtone.json": {"defaults": {"guidance": 6, "flow_shift": 7, "negative_prompt": "fog"}}},
    )
    bare = resolved(wan22)
    assert (bare.guidance, bare.guidance_2, bare.flow_shift, bare.negative_prompt, bare.steps) == (
        6,
        6,
        7,
        "fog",
        40,
    )
    asked = resolved(wan22, guidance_2=2, flow_shift=9, negative_prompt="")
    assert (asked.guidance, asked.guidance_2, asked.flow_shift, asked.negative_prompt) == (
        6,
        2,
        9,
        "",
    )


def test_a_scheduler_that_someone_chose_keeps_its_shift(wan22):
    assert settings_of(wan22)["flow_shift"] == 12
    assert settings_of(wan22, component={"scheduler": str(wan22 / "scheduler")})["flow_shift"] == 3
    assert settings_of(edit(wan22, {SCHEDULER: {"flow_shift": 7.0}}))["flow_shift"] == 7
    assert "flow_shift" not in settings_of(edit(wan22, {SCHEDULER: {"use_dynamic_shifting": True}}))


def test_guidance_alone_sets_both_experts(wan22):
    assert resolved(wan22, guidance=5).guidance_2 == 5


@pytest.mark.parametrize("name", ["wan22", "qwen-image", "ltx2"])
def test_without_guidance_a_step_is_one_pass_and_has_no_negative_prompt(tiny, name):
    request = resolved(tiny(name), guidance=1)
    assert not request.HasField("negative_prompt")
    assert not request.HasField("stg_scale")
    stages = load_stages(tiny(name))
    calls = []
    for denoiser in stages["denoise"].reports:
        stages["denoise"].components[denoiser].register_forward_hook(lambda *_: calls.append(1))
    generate(
        stages,
        stages["denoise"].model.info.warm_up | {"prompt": "a heron", "steps": 3, "guidance": 1},
    )
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("wan22-i2v", (90, 160), (464, 832)),
        ("wan22-i2v", (100, 100), (624, 624)),
        ("wan22-i2v", (208, 120), (832, 480)),
        ("wan-ti2v", (160, 90), (1248, 704)),
        ("wan-ti2v", (150, 100), (1152, 768)),
    ],
)
def test_wan_takes_its_pictures_shape_within_the_recipes_area(tiny, name, shape, expected):
    request = resolved(tiny(name), first_frame=picture(1, shape))
    assert (request.width, request.height) == expected


@pytest.mark.parametrize("name", ["wan22-i2v", "wan-ti2v"])
def test_wan_keeps_a_portrait_at_the_area_of_its_folders_size(tiny, tmp_path, name):
    folder = edit(
        shutil.copytree(tiny(name), tmp_path / "wan"),
        {"quadtone.json": {"defaults": size(256, 128)}},
    )
    request = resolved(folder, first_frame=picture(1, (32, 64)))
    assert (request.width, request.height) == (128, 256)


def test_ltxs_full_transformer_is_known_by_the_names_that_it_is_given(tiny, tmp_path):
    steps_by_name = {
        "ltx-2.5-22b-dev_transformer_only_fp8_scaled": 40,
        "ltx2.5_22b_dev": 40,
        "ltx-2.5-distilled/transformer_full": 40,
        "ltx-2.5-dev-and-more/ltx-2.5-22b-distilled": 8,
        "ltx-2.5-on-device": 8,
    }
    folder = tiny("ltx2-distilled")
    for name, steps in steps_by_name.items():
        transformer = shutil.copytree(folder / "transformer", tmp_path / name)
        assert settings_of(folder, component={"transformer": str(transformer)})["steps"] == steps, (
            name
        )


def test_ltx_20s_attention_keeps_its_back_end_when_it_learns_to_skip():
    transformer = LTX2VideoTransformer3DModel.from_config(parts("ltx2")["transformer"].config)
    block = transformer.transformer_blocks[0]
    block.attn1.processor._attention_backend = "native"
    allow_skipping(transformer)
    assert isinstance(block.attn1.processor, SkippableAttention)
    assert block.attn1.processor._attention_backend == "native"
    assert block.audio_attn1.processor._attention_backend is None


def test_qwen_image_21_edits_at_the_area_of_its_authors_examples(tiny):
    request = resolved(tiny("qwen-image-2.1"), image=[picture(1, (64, 64))])
    assert (request.width, request.height) == (1024, 1024)


@pytest.mark.parametrize(
    ("name", "fields"), [("wan22-i2v", FIRST), ("wan21-i2v", FIRST), ("ltx2", {}), ("flux", {})]
)
def test_a_resolved_request_resolves_to_itself(tiny, name, fields):
    request = resolved(tiny(name), **fields)
    assert resolve(request, info_of(tiny(name))) == request


@pytest.mark.slow
def test_an_outputs_metadata_has_the_recipe_and_reproduces_it_under_other_defaults(wan22, tmp_path):
    request = GenerateRequest(format="safetensors", frames=5, embed_prompt=True, **BASE)
    made = LocalPipeline(ModelOptions(model=str(wan22))).generate(request).data
    (tmp_path / "made").write_bytes(made)
    with safe_open(tmp_path / "made", "np") as file:
        notes = json.loads(file.metadata()["quadtone"])
    assert (notes["flow_shift"], notes["guidance_2"], notes["negative_prompt"]) == (
        12,
        3,
        WAN_NEGATIVE_PROMPT,
    )
    others = {"guidance": 6, "flow_shift": 7, "negative_prompt": "fog", "max_sequence_length": 8}
    edit(wan22, {"quadtone.json": {"defaults": others}})
    again = GenerateRequest(
        format="safetensors",
        embed_prompt=True,
        **{name: notes[name] for name in OPTIONS if name in notes},
    )
    assert LocalPipeline(ModelOptions(model=str(wan22))).generate(again).data == made


def test_inspect_shows_what_a_bare_request_ends_up_with(wan22):
    edit(wan22, {"quadtone.json": {"defaults": {"frames": 9}}})
    result = CliRunner().invoke(app, ["inspect", str(wan22), "--device", "cpu", "--json"])
    expected = AUTHORS["Wan2.2-T2V-A14B"] | {"frames": 9, "count": 1, "format": "mp4"}
    assert json.loads(result.stdout)["defaults"] == expected


@pytest.mark.slow
def test_ltx_25s_full_transformer_runs_guided_on_its_own_schedule(tiny, tmp_path):
    distilled = {SCHEDULER: {"use_dynamic_shifting": False, "shift_terminal": None}}
    folder = edit(shutil.copytree(tiny("ltx2.5"), tmp_path / "model"), distilled)
    full = {
        "transformer": str(shutil.copytree(folder / "transformer", folder / "transformer_full"))
    }
    assert settings_of(folder)["steps"] == 8
    assert settings_of(folder, component=full) == GUIDED_LTX | {"steps": 30}
    assert settings_of(folder, component=full | {"scheduler": str(folder)})["steps"] == 8
    ours = generate(load_stages(folder, component=full), CLIP)
    scheduler = tiny_parts.euler(use_dynamic_shifting=True, shift_terminal=0.1)
    assert_matches(ours, judged("ltx2.5", CLIP | {"guidance": 3}, scheduler=scheduler))


@pytest.mark.slow
def test_ltx_20_skips_block_29_as_diffusers_does_for_a_later_model(tmp_path):
    config = dict(parts("ltx2")["transformer"].config) | {
        "num_layers": 30,
        "_use_default_values": [],
    }
    plain = enliven(LTX2VideoTransformer3DModel.from_config(config), 1.5)
    for weight in plain.transformer_blocks[:29].parameters():
        weight.data.zero_()  # these blocks then change nothing, so they cannot drown out the last
    for attention in (plain.transformer_blocks[29].attn1, plain.transformer_blocks[29].audio_attn1):
        attention.to_out[0].weight.data *= 10
    skipping = LTX2VideoTransformer3DModel.from_config(config | {"perturbed_attn": True}).eval()
    skipping.load_state_dict(plain.state_dict())
    assemble("ltx2", "LTX2Pipeline", transformer=plain).save_pretrained(tmp_path)
    stages = load_stages(tmp_path)
    request = CLIP | {"guidance": 3, "steps": 2}
    guided = judged(
        "ltx2", request | {"spatio_temporal_guidance_blocks": [29]}, transformer=skipping
    )
    unguided = judged("ltx2", request, transformer=plain)
    assert_matches(generate(stages, request), guided)
    assert_matches(generate(stages, request | {"stg_scale": 0}), unguided)
    assert_differs(guided, unguided)


@pytest.mark.slow
def test_the_block_that_ltx_skips_compiles_with_fused_layers(tiny, monkeypatch):
    def run(**options):
        stages = load_stages(tiny("ltx2"), quantization="fp8", activations="full", **options)
        return generate(
            stages,
            BASE | {"width": 8, "height": 8, "frames": 9, "steps": 2, "max_sequence_length": 16},
        )

    monkeypatch.setattr("quadtone.workers.families.ltx2.FIRST_RELEASE_STG_BLOCK", 1)
    with compiled_with() as graphs:
        compiled = run(compile=True)
    assert (
        len(graphs) == 3
    )  # a whole block, one that skips, and one that keeps picture and sound apart
    assert_matches(compiled, run())
