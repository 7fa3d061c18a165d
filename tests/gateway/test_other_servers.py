"""Requests that were written for vLLM-Omni, SGLang and OpenAI are honoured, or refused by name."""

import base64
import io
import json
from dataclasses import replace

import pytest
from PIL import Image
from typer.testing import CliRunner

from quadtone.api.catalog import ServedModel
from quadtone.api.model_info import ClipInput, ImageInput
from quadtone.api.model_options import ModelOptions
from quadtone.api.pictures import blank_picture
from quadtone.cli.main import app
from quadtone.gateway.http.fields import Fields
from quadtone.gateway.http.references import reference_settings
from support.fake_stage import INFO, VIDEO_INFO
from support.http import serving_http

GENERATIONS = "/v1/images/generations"
SYNC = "/v1/videos/sync"
LARGEST_SEED = 2**64 - 1
# Like FLUX, it takes no negative prompt.
FLUX = replace(INFO, optional=frozenset(), image=ImageInput(), origin="maker/flux")
WAN = replace(VIDEO_INFO, optional=INFO.optional | {"last_frame", "boundary_ratio"})
FIRST = blank_picture(11)
LAST = blank_picture(12)


@pytest.fixture(scope="module")
def pictures():
    with serving_http(info=FLUX, model="/models/flux") as service:
        yield service


@pytest.fixture(scope="module")
def videos():
    with serving_http(info=WAN) as service:
        yield service


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def as_form(fields):
    parts = {}
    for name, value in fields.items():
        if isinstance(value, bytes):
            parts[name] = ("file", value)
        elif isinstance(value, str):
            parts[name] = (None, value)
        else:
            parts[name] = (None, json.dumps(value))
    return parts


def generate(service, **fields):
    response = service.http.post(GENERATIONS, json={"prompt": "a", "seed": 1} | fields)
    assert response.status_code == 200, response.text
    return base64.b64decode(response.json()["data"][0]["b64_json"])


@pytest.mark.parametrize("name", [None, "", "fake", "/models/flux", "maker/flux", "gpt-image-1"])
def test_a_model_with_no_name_answers_to_its_own_names(pictures, name):
    assert generate(pictures, model=name) == pictures.grpc.generate("a", seed=1, model=name).data


def test_another_models_name_is_not_found(pictures):
    body = {"prompt": "a", "model": "Qwen/Qwen-Image"}
    responses = [
        pictures.http.post(GENERATIONS, json=body),
        pictures.http.post("/v1/jobs", json=body),
        pictures.http.post(SYNC, json=body),
        pictures.http.get("/v1/models/Qwen/Qwen-Image"),
        pictures.http.get("/v1/info?model=Qwen/Qwen-Image"),
    ]
    for response in responses:
        assert response.status_code == 404
        assert response.json()["error"]["code"] == "model_not_found"
        assert "/models/flux" not in response.text


def test_a_model_that_was_given_a_name_does_not_answer_to_its_source():
    alone = ServedModel.alone(FLUX, ModelOptions(model="/models/flux"))
    assert alone.source_names == ["/models/flux", "maker/flux"]
    assert replace(alone, is_listed=True).source_names == []


SGLANG_DEFAULTS = {
    "n": 1,
    "size": "",
    "quality": "low",
    "style": "vivid",
    "background": "auto",
    "task_type": "T2I",
    "enhance_prompt": False,
    "output_quality": "default",
    "enable_teacache": False,
    "enable_upscaling": False,
    "upscaling_scale": 4,
    "diffusers_kwargs": None,
    "perf_dump_path": None,
}
VLLM_OMNI_DEFAULTS = {
    "negative_prompt": "",
    "true_cfg_scale": 1.0,
    "output_compression": 100,
    "vae_use_slicing": False,
    "vae_use_tiling": False,
    "layers": None,
    "use_system_prompt": "None",
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (SGLANG_DEFAULTS, {}),
        (VLLM_OMNI_DEFAULTS, {}),
        ({"complexity": "low"}, {}),
        ({"extra_headers": {"x-team": "a"}}, {}),
        ({"lora": {"name": "ink", "local_path": "/x", "scale": 0.5}}, {"use_lora": "ink:0.5"}),
        ({"lora": {"lora_name": "ink", "lora_scale": 2, "int_id": 1}}, {"use_lora": "ink:2.0"}),
        ({"aspect_ratio": "4:1"}, {"width": 64, "height": 16}),
        ({"seed": [7, 8]}, {"seed": 7}),
        ({"url": data_url(FIRST)}, {"image": FIRST}),
        ({"extra_body": {"diffusers_kwargs": {"num_inference_steps": 2}}}, {"steps": 2}),
        (
            {"output_format": "jpg", "output_quality": "low"},
            {"format": "jpeg", "output_compression": 35},
        ),
    ],
    ids=lambda fields: "-".join(fields)[:30],
)
def test_their_fields_give_the_picture_of_our_options(pictures, theirs, ours):
    assert generate(pictures, **theirs) == pictures.grpc.generate("a", **{"seed": 1} | ours).data


@pytest.mark.parametrize(
    "fields",
    [
        {"background": "transparent"},
        {"negative_prompt": "blur"},
        {"quality": "draft"},
        {"enable_upscaling": True},
        {"layers": 4},
        {"markup": data_url(FIRST)},
        {"previous_request_id": "a"},
        {"output_path": "out"},
        {"generate_sound": True},
        {"generator_device": "cuda"},
        {"seed": [1, 3]},
        {"seed": -1},
        {"seed": LARGEST_SEED + 1},
        {"seed": LARGEST_SEED, "n": 2},
        {"short_edge": 768},
        {"task": "i2v"},
        {"aspect_ratio": "16:9", "size": "32x32"},
        {"lora": {"name": "ink", "strength": 1}},
        {"steps": 2, "extra_params": {"steps": 3}},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_what_cannot_be_honoured_is_refused_by_name(pictures, fields):
    response = pictures.http.post(GENERATIONS, json={"prompt": "a", "seed": 1} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == next(iter(fields))


def test_any_generator_device_will_do_for_a_random_seed(pictures):
    assert generate(pictures, seed=None, generator_device="cuda").startswith(b"\x89PNG")


def test_output_compression_is_pillows_quality(pictures):
    expected = io.BytesIO()
    Image.new("RGB", (8, 8)).save(expected, "JPEG", quality=40)
    tables = Image.open(expected).quantization
    asked = generate(pictures, output_format="jpeg", output_compression=40)
    assert Image.open(io.BytesIO(asked)).quantization == tables
    assert Image.open(io.BytesIO(generate(pictures, output_format="jpeg"))).quantization != tables


def test_a_picture_can_be_the_whole_response(pictures):
    body = {"prompt": "a", "seed": 1, "response_format": "file"}
    response = pictures.http.post(GENERATIONS, json=body)
    assert response.headers["content-type"] == "image/png"
    assert response.content == generate(pictures)


def test_large_seeds_are_reported_as_they_were_given(pictures):
    seeds = [2**63 - 1, 2**63]
    body = {"prompt": "a", "seed": seeds[0], "n": 2}
    images = pictures.http.post(GENERATIONS, json=body).json()["data"]
    assert [image["seed"] for image in images] == seeds

    again = pictures.grpc.generate("a", seed=seeds[1])
    assert again.seed == seeds[1]
    assert again.data == base64.b64decode(images[1]["b64_json"])
    assert json.loads(Image.open(io.BytesIO(again.data)).info["quadtone"])["seed"] == seeds[1]

    id = pictures.http.post("/v1/jobs", json={"prompt": "a", "seed": LARGEST_SEED}).json()["id"]
    pictures.grpc.job(id).result()
    job = pictures.http.get(f"/v1/jobs/{id}").json()
    assert job["request"]["seed"] == job["outputs"][0]["seed"] == LARGEST_SEED


def test_the_commands_take_large_seeds_and_neutral_values(pictures, tmp_path):
    expected = pictures.grpc.generate("a", seed=LARGEST_SEED, embed_prompt=True).data
    flags = ["--server", pictures.address, "--negative-prompt", "", "--frames", "1"]
    file = tmp_path / "a.png"
    line = ["generate", "a", "--seed", str(LARGEST_SEED), "--no-upsample", "-o", str(file)]
    result = CliRunner().invoke(app, [*line, *flags])
    assert f"seed {LARGEST_SEED}" in result.output
    assert file.read_bytes() == expected

    prompts = tmp_path / "prompts.csv"
    prompts.write_text(f"prompt,seed,generate_sound,background\na,{LARGEST_SEED},no,opaque\n")
    result = CliRunner().invoke(app, ["batch", str(prompts), "--out", str(tmp_path / "b"), *flags])
    assert result.exit_code == 0, result.output
    assert (tmp_path / "b" / "000001.png").read_bytes() == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"generate_sound": False, "enable_frame_interpolation": False, "fps": 8}, {}),
        ({"boundary_ratio": 0.875, "guidance_scale_2": 3.5}, {"boundary_ratio": 0.875}),
        ({"video_params": {"num_frames": 5}}, {"frames": 5}),
        ({"extra_params": {"task": "t2va", "duration": 2}}, {"frames": 17}),
        ({"input_reference": FIRST}, {"first_frame": FIRST}),
        ({"image_reference": {"image_url": data_url(FIRST)}}, {"first_frame": FIRST}),
        (
            {"image_reference": [{"image_url": data_url(file)} for file in (FIRST, LAST)]},
            {"first_frame": FIRST, "last_frame": LAST},
        ),
    ],
    ids=lambda fields: "-".join(fields)[:30],
)
def test_a_video_can_be_waited_for(videos, theirs, ours):
    response = videos.http.post(SYNC, files=as_form({"prompt": "a", "seed": 1} | theirs))
    assert response.status_code == 200, response.text
    assert response.content == videos.grpc.generate("a", seed=1, **ours).data
    assert response.headers["content-type"] == "video/mp4"
    assert response.headers["x-seed"] == "1"


@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        ({"num_outputs_per_prompt": 2}, 400, "count is 2"),
        ({"output_compression": 50}, 400, "output_compression applies to jpeg"),
        ({"image_reference": {"file_id": "a"}}, 400, "image_reference must be a file"),
        ({"prompt": "nan denoise"}, 500, "denoise: the latents"),
    ],
)
def test_waiting_for_a_video_ends_with_its_error(videos, fields, status, start):
    response = videos.http.post(SYNC, json={"prompt": "a"} | fields)
    assert response.status_code == status
    assert response.json()["error"]["message"].startswith(start)


def test_a_model_that_takes_references_gets_each_file_by_its_kind():
    model = replace(WAN, image=ImageInput(most=9), clips=ClipInput(videos=3, sounds=3))
    video = b"\0\0\0\x20ftypisom"
    sound = b"RIFF\0\0\0\0WAVE"

    def options(**fields):
        settings = reference_settings(Fields.model_validate(fields), model)
        return {setting.option: setting.value for setting in settings}

    assert options(input_reference=FIRST) == {"first_frame": FIRST}
    assert options(input_reference=FIRST, task="ref2va") == {"image": [FIRST]}
    assert options(image_reference=[FIRST, LAST, FIRST]) == {"image": [FIRST, LAST, FIRST]}
    for name in ("video", "video_url", "video_reference"):
        assert options(input_reference=FIRST, **{name: video}) == {"image": [FIRST]}
    assert options(input_references=[sound, FIRST, video]) == {
        "image": [FIRST],
        "video": [video],
        "audio": [sound],
    }
