"""The HTTP API, called by OpenAI's client and by other programs, must give gRPC's results."""

import base64
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import openai
import pytest
from PIL import Image

from quadtone.api.model_info import ImageInput
from quadtone.api.options import OPTIONS
from quadtone.api.pictures import blank_picture
from support.fake_stage import INFO, VIDEO_INFO
from support.http import serving_http
from support.serving import Gated, until

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
GENERATIONS = "/v1/images/generations"
EDITOR = replace(
    INFO, image=ImageInput(most=2, mask=True, strength_with="image"), classifier_free="always"
)


@pytest.fixture(scope="module")
def server():
    with serving_http(info=replace(EDITOR, optional=EDITOR.optional | {"cache"})) as service:
        yield service


@pytest.fixture(scope="module")
def video():
    with serving_http(
        info=replace(VIDEO_INFO, optional=INFO.optional | {"guidance_2"}), engine=Gated
    ) as service:
        yield service


def decoded(image):
    return base64.b64decode(image["b64_json"] if isinstance(image, dict) else image.b64_json)


def first(response):
    assert response.status_code == 200, response.text
    return decoded(response.json()["data"][0])


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def events(response):
    return [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: ")]


def test_openais_client_gets_grpcs_pictures(server):
    result = server.openai.images.generate(
        prompt="鷺", n=2, size="48x32", quality="hd", user="u", extra_body={"seed": 7}
    )
    expected = server.grpc.generate("鷺", seed=7, count=2, width=48, height=32)
    assert list(map(decoded, result.data)) == [output.data for output in expected.outputs]
    assert ([image.seed for image in result.data], result.size, result.output_format) == (
        [7, 8],
        "48x32",
        "png",
    )
    assert decoded(result.data[0]) != decoded(result.data[1])
    [link] = server.openai.images.generate(
        prompt="a", output_format="webp", response_format="url"
    ).data
    assert link.url.partition(",")[::2] == (
        "data:image/webp;base64",
        base64.b64encode(server.grpc.generate("a", seed=link.seed, format="webp").data).decode(),
    )
    assert (
        [model.id for model in server.openai.models.list()]
        == [server.openai.models.retrieve("gpt-image-1").id]
        == ["fake"]
    )


def test_openais_client_edits_with_files_and_with_data_urls(server):
    one, two, mask = blank_picture(11), blank_picture(12), blank_picture(13)
    extras = {"seed": 1, "strength": 0.5, "lora": {"name": "ink", "scale": 0.5}}
    options = {"seed": 1, "strength": 0.5, "use_lora": "ink:0.5"}
    for given, same in [
        ({"image": one, "mask": mask}, {"image": one, "mask": mask}),
        ({"image": [one, two]}, {"image": [one, two]}),
        ({"images": [{"image_url": data_url(two)}]}, {"image": two}),
    ]:
        result = server.openai.images.edit(prompt="a", extra_body=extras, **given)
        assert decoded(result.data[0]) == server.grpc.generate("a", **options, **same).data


@pytest.mark.parametrize(
    ("kind", "given"), [("image_generation", {}), ("image_edit", {"image": blank_picture(11)})]
)
def test_openais_client_streams_previews_and_errors(server, kind, given):
    call = server.openai.images.edit if given else server.openai.images.generate
    *previews, last = call(
        prompt="a", stream=True, partial_images=2, extra_body={"seed": 1}, **given
    )
    assert [(one.type, one.partial_image_index) for one in previews] == [
        (f"{kind}.partial_image", n) for n in (0, 1)
    ]
    assert Image.open(io.BytesIO(decoded(previews[0]))).format == previews[0].output_format.upper()
    assert (last.type, decoded(last)) == (
        f"{kind}.completed",
        server.grpc.generate("a", seed=1, **given).data,
    )
    with pytest.raises(openai.BadRequestError, match="width is 33"):
        call(prompt="a", stream=True, size="33x32", **given)
    with pytest.raises(openai.APIError, match="the latents hold NaN"):
        list(call(prompt="nan denoise", stream=True, **given))


def test_openais_client_makes_lists_fetches_and_deletes_videos(video):
    videos, extras = video.openai.videos, {"seed": 2, "fps": 8, "guidance_scale_2": 2}
    made = videos.create_and_poll(
        prompt="a", seconds="4", size="48x32", input_reference=blank_picture(11), extra_body=extras
    )
    assert (made.status, made.progress, made.seconds, made.size) == (
        "completed",
        100,
        "4.12",
        "48x32",
    )
    expected = video.grpc.generate(
        "a", seed=2, frames=33, width=48, height=32, first_frame=blank_picture(11), guidance_2=2
    ).data
    assert videos.download_content(made.id).read() == expected
    assert (
        video.http.get(f"/v1/videos/{made.id}/content", headers={"range": "bytes=4-7"}).content
        == b"ftyp"
    )
    failed, still = (
        videos.create_and_poll(prompt="nan denoise"),
        video.grpc.submit("a", frames=1, format="png"),
    )
    assert (failed.status, failed.error.code) == ("failed", "INTERNAL")
    waiting = videos.create(prompt="wait denoise")
    until(lambda: videos.retrieve(waiting.id).status == "in_progress")
    with pytest.raises(openai.ConflictError, match="it is running"):
        videos.download_content(waiting.id)
    assert [one.id for one in videos.list(limit=1, order="asc")] == [made.id, failed.id, waiting.id]
    assert videos.delete(waiting.id).deleted
    video.engines("denoise")[0].gate.set()
    for id in (waiting.id, still.id):
        with pytest.raises(openai.NotFoundError):
            videos.retrieve(id)
    assert [one.id for one in videos.list()] == [failed.id, made.id]


def test_each_kind_of_model_answers_the_others_route(server, video):
    assert first(video.http.post(GENERATIONS, json={"prompt": "a", "seed": 1})) == (
        video.grpc.generate("a", seed=1, frames=1, format="png").data
    )
    assert "makes no video" in server.http.post("/v1/videos", json={"prompt": "a"}).text
    assert (
        "seconds is 60; it must be from 0.1 to 10.1"
        in video.http.post("/v1/videos", json={"seconds": 60}).text
    )


def test_requests_shaped_like_open_webuis_and_litellms(server):
    webui = {
        "model": "dall-e-2",
        "prompt": "a",
        "n": 1,
        "size": "512x512",
        "response_format": "b64_json",
    }
    assert Image.open(io.BytesIO(first(server.http.post(GENERATIONS, json=webui)))).size == (
        512,
        512,
    )
    for name in ("image", "image[]"):
        files, form = (
            [(name, ("image.png", blank_picture(11), "image/png"))],
            {"model": "gpt-image-1", "prompt": "a", "seed": "3"},
        )
        response = server.http.post("/v1/images/edits", data=form, files=files)
        assert first(response) == server.grpc.generate("a", seed=3, image=blank_picture(11)).data


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"num_inference_steps": 2, "guidance_scale": 2, "size": "auto", "n": None},
            {"steps": 2, "guidance": 2},
        ),
        (
            {"guidance_scale": 1, "true_cfg_scale": 4, "negative_prompt": "b"},
            {"guidance": 4, "negative_prompt": "b"},
        ),
        ({"extra_params": {"flow_shift": 3}, "generator_device": "cpu"}, {"flow_shift": 3}),
        ({"lora": {"name": "ink", "path": "/etc/hostname"}}, {"use_lora": "ink:1.0"}),
        (
            {"use_lora": "ink", "steps": 3, "num_inference_steps": 3},
            {"use_lora": "ink", "steps": 3},
        ),
        (
            {"image": data_url(blank_picture(11)), "mask_image": data_url(blank_picture(12))},
            {"image": blank_picture(11), "mask": blank_picture(12)},
        ),
        ({"enable_teacache": True}, {"cache": "first-block"}),
    ],
    ids=lambda fields: "-".join(fields),
)
def test_other_servers_names_mean_our_options(server, theirs, ours):
    expected, fields = (
        server.grpc.generate("a", seed=1, **ours).data,
        {"prompt": "a", "seed": 1} | theirs,
    )
    assert (
        first(server.http.post(GENERATIONS, json=fields))
        == expected
        != server.grpc.generate("a", seed=1).data
    )
    text = {
        name: json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in fields.items()
        if value
    }
    assert (
        first(
            server.http.post(
                GENERATIONS, files={name: (None, value) for name, value in text.items()}
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ("fields", "status", "start"),
    [
        ({"stpes": 3}, 400, "stpes is not a field"),
        ({"steps": "many"}, 400, "steps should be a valid integer"),
        ({"steps": 0}, 400, "steps is 0"),
        ({"steps": 2**40}, 400, "steps cannot be taken"),
        ({"n": 2, "count": 3}, 400, "n and count disagree"),
        ({"size": "big"}, 400, "size 'big'"),
        ({"output_format": "svg"}, 400, "format 'svg'"),
        ({"fps": 24}, 400, "fps is 24"),
        ({"lora": {"path": "/etc/hostname"}}, 400, "lora 0 name is missing"),
        ({"images": [{"image_url": "http://127.0.0.1/a.png"}]}, 400, "images must be a file"),
        ({"prompt": None}, 400, "prompt is missing"),
        ({"prompt": "oom denoise"}, 422, "denoise ran out of memory"),
        ({"prompt": "nan denoise"}, 500, "denoise: the latents"),
    ],
    ids=str,
)
def test_errors_have_openais_shape_and_are_not_retried(server, fields, status, start):
    response = server.http.post(GENERATIONS, json={"prompt": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["message"][: len(start)]) == (status, start)
    assert (error.keys(), response.headers["x-should-retry"]) == (
        {"message", "type", "param", "code"},
        "false",
    )
    assert error["param"] == (start.split()[0] if status == 400 and "stpes" not in fields else None)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\\ud800"}', b"[" * 5000, b"[" + b"[]," * 10**6],
    ids=len,
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert server.http.post(GENERATIONS, content=body).json()["error"]["code"] == "INVALID_ARGUMENT"


def test_jobs_are_submitted_watched_fetched_and_listed():
    with serving_http(engine=Gated) as server:
        http, request = server.http, {"prompt": "wait denoise", "n": 2, "previews": 1}
        job, again = (
            http.post("/v1/jobs", json=request, headers={"idempotency-key": "k"}).json()
            for _ in range(2)
        )
        path, doomed = f"/v1/jobs/{job['id']}", http.post("/v1/jobs", json=request).json()["id"]
        assert again["id"] == job["id"]
        assert (
            http.post(
                "/v1/jobs", json={"prompt": "b"}, headers={"idempotency-key": "k"}
            ).status_code
            == 409
        )
        assert http.post(f"/v1/jobs/{doomed}/cancel").json()["state"] == "cancelled"
        with http.stream("GET", f"{path}/events") as response:
            server.engines("denoise")[0].gate.set()
            seen = events(response)
        assert [event["type"] for event in seen if event["type"] not in ("progress", "output")] == [
            "job",
            "preview",
            "preview",
            "job",
        ]
        assert seen[-1] == {"type": "job"} | http.get(path).json()
        expected = server.grpc.generate("wait denoise", seed=job["request"]["seed"] + 1).data
        assert http.get(f"{path}/content", params={"index": 1}).content == expected
        assert [one["id"] for one in http.get("/v1/jobs").json()["jobs"]] == [doomed, job["id"]]
        assert http.delete(path).json()["deleted"]
        assert {
            http.get(one).status_code
            for one in (path, f"{path}/events", f"{path}/content", "/none")
        } == {404}


def test_the_server_describes_itself(server):
    assert server.http.get("/health").json() == {"ready": True}
    assert "quadtone_jobs 0.0" in server.http.get("/metrics").text
    assert server.http.get("/v1/info").json()["fields"].keys() == set(server.grpc.info().options)
    assert (
        server.http.get("/openapi.json")
        .json()["components"]["schemas"]["Fields"]["properties"]
        .keys()
        > OPTIONS.keys()
    )


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    small = replace(VIDEO_INFO, image=EDITOR.image, max_side=64, frames=range(1, 10, 4))
    with serving_http(info=small) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += [
            "--checks",
            "not_a_server_error,response_schema_conformance",
            "--max-examples",
            "10",
            "--seed",
            "0",
        ]
        command += ["--suppress-health-check", "all", "--phases", "fuzzing"]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env={"NO_PROXY": "*"}
        )
    assert done.returncode == 0, done.stdout + done.stderr
