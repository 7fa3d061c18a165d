"""Several models, as OpenAI's client and a key that is limited to some of them see them."""

import base64
import hashlib
import json

import openai
import pytest
from grpc import StatusCode

from support.fake_stage import VIDEO_INFO
from support.http import serving_http
from support.serving import failure, fake_model, until

MODELS = [
    fake_model("secret", aliases=("classified",)),
    fake_model("flux", aliases=("owner/flux",)),
    fake_model("video", info=VIDEO_INFO),
]
KEYS = {"admin": "role: admin", "shop": "models: [flux, video]", "nobody": "models: []"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    lines = ["keys:"]
    for name, more in KEYS.items():
        lines.append(f"  {name}: {{sha256: {hashlib.sha256(name.encode()).hexdigest()}, {more}}}")
    keys.write_text("\n".join(lines))
    with serving_http(models=MODELS, keys_file=keys, token="admin") as server:
        yield server


def test_openais_client_lists_the_models_and_chooses_one(server):
    listed = server.openai.models.list().data
    assert [model.id for model in listed] == ["secret", "flux", "video"]
    assert ["frames" in model.options for model in listed] == [False, False, True]
    assert server.openai.models.retrieve("owner/flux").id == "flux"
    assert server.openai.models.retrieve("dall-e-3").id == "secret"

    made = server.openai.images.generate(model="owner/flux", prompt="a", extra_body={"seed": 1})
    expected = server.grpc.generate("a", model="flux", seed=1)
    assert (made.model, expected.model) == ("flux", "flux")
    assert base64.b64decode(made.data[0].b64_json) == expected.data
    assert server.openai.models.retrieve("flux").state == "loaded"
    assert server.openai.images.generate(model="gpt-image-1", prompt="a").model == "secret"


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_requests_fields_are_read_for_its_own_model(server):
    video = server.openai.videos.create(model="video", prompt="a", seconds="4")
    assert (video.model, video.seconds) == ("video", "4.12")  # 33 frames, at 8 a second
    assert server.grpc.job(video.id).result().model == "video"
    assert server.openai.videos.retrieve(video.id).seconds == "4.12"
    with pytest.raises(openai.BadRequestError, match="makes no video"):
        server.openai.videos.create(model="flux", prompt="a")

    for name in ("flux", "video"):
        info = server.http.get("/v1/info", params={"model": name}).json()
        assert (info["model"], "frames" in info["fields"]) == (name, name == "video")
        assert server.grpc.info(model=name).model == name
    job = server.http.post("/v1/jobs", files={"prompt": (None, "a"), "model": (None, "flux")})
    assert server.grpc.job(job.json()["id"]).result().model == "flux"


@pytest.mark.parametrize(
    "path", ["images/generations", "images/edits", "videos", "jobs", "models/", "info?model="]
)
def test_a_model_that_a_key_may_not_use_is_like_one_that_does_not_exist(server, path):
    def error_for(name):
        headers = {"authorization": "Bearer shop"}
        if path.endswith(("/", "=")):
            response = server.http.get(f"/v1/{path}{name}", headers=headers)
        else:
            body = {"prompt": "a", "model": name}
            response = server.http.post(f"/v1/{path}", json=body, headers=headers)
        assert response.status_code == 404
        return json.loads(response.text.replace(name, "NAME"))["error"]

    unknown = error_for("/etc/passwd")
    assert (unknown["code"], unknown["param"]) == ("model_not_found", "model")
    assert error_for("secret") == error_for("classified") == unknown


def test_a_key_is_told_nothing_of_other_models(server):
    server.grpc.generate("a", model="secret")
    until(lambda: 'quadtone_requests_total{code="OK",model="secret"}' in metrics_of(server))
    for path in ("/v1/models", "/v1/info", "/v1/jobs", "/metrics"):
        seen = server.http.get(path, headers={"authorization": "Bearer shop"})
        assert seen.status_code == 200
        assert "secret" not in seen.text
    assert 'model="flux"' in seen.text

    with server.client(token="shop") as shop:
        assert "secret" not in str(shop.info())
        assert shop.generate("a").model == "flux"
        for call in (shop.info, shop.loras):
            assert failure(call, model="secret")[0] == StatusCode.NOT_FOUND
    assert server.http.get("/v1/models", headers={"authorization": "Bearer nobody"}).json() == {
        "object": "list",
        "data": [],
    }


def test_another_name_is_not_found_in_a_config_that_names_none():
    with serving_http() as server:
        assert server.openai.images.generate(model="dall-e-3", prompt="a").model == "fake"
        with pytest.raises(openai.NotFoundError, match="choose from fake"):
            server.openai.images.generate(model="some/model", prompt="a")
        assert failure(server.grpc.generate, "a", model="some/model")[0] == StatusCode.NOT_FOUND


def metrics_of(server):
    return server.http.get("/metrics").text
