"""Values that ask for what a model does anyway, and options that become other settings."""

from dataclasses import replace

import pytest

from quadtone.api.errors import InvalidRequest
from quadtone.api.model_info import AreaLimit, Canvas, ImageInput, SecondPass
from quadtone.api.pictures import blank_picture
from quadtone.api.request import resolve
from quadtone.protos.v1.api_pb2 import GenerateRequest
from support.fake_stage import INFO, VIDEO_INFO

UNGUIDED = replace(INFO, defaults={"steps": 4, "width": 1024, "height": 1024}, optional=frozenset())
EDITOR = replace(UNGUIDED, image=ImageInput(mask=True, strength_with="image"))
WITH_ALPHA = replace(UNGUIDED, optional=frozenset({"background"}))
WAN = replace(
    VIDEO_INFO,
    defaults=VIDEO_INFO.defaults | {"width": 832, "height": 480},
    canvas=AreaLimit(832 * 480),
    classifier_free="always",
)
TWO_PASSES = replace(
    VIDEO_INFO,
    defaults=VIDEO_INFO.defaults | {"width": 768, "height": 512, "upsample": True},
    size_step=32,
    canvas=Canvas(512, 768 * 512),
    second_pass=SecondPass(steps=3, guided_calls=4),
)
REPAINT = {"image": [blank_picture()], "mask": blank_picture()}


def resolved(model, **fields):
    return resolve(GenerateRequest(prompt="a", seed=1, **fields), model)


@pytest.mark.parametrize(
    ("model", "name", "neutral", "other"),
    [
        (UNGUIDED, "negative_prompt", "", "blur"),
        (UNGUIDED, "negative_prompt", " ", "blur"),
        (UNGUIDED, "guidance", 0, 2),
        (UNGUIDED, "guidance", 1, 2),
        (UNGUIDED, "frames", 1, 5),
        (UNGUIDED, "stg_scale", 0, 1),
        (UNGUIDED, "strength", 1, 0.5),
        (EDITOR, "strength", 1, 0.5),
        (UNGUIDED, "cache", "none", "sea"),
        (UNGUIDED, "precise_steps", "0,0", "1,0"),
        (UNGUIDED, "long_prompt", "whole", "cut"),
        (UNGUIDED, "upsample", False, True),
        (UNGUIDED, "generate_sound", False, True),
        (UNGUIDED, "background", "opaque", "transparent"),
        (WITH_ALPHA, "background", "auto", "green"),
        (UNGUIDED, "aspect_ratio", "auto", "wide"),
        (UNGUIDED, "output_compression", 50, 101),
        (WAN, "guidance_2", 3.5, 2),
    ],
    ids=lambda value: str(value)[:18],
)
def test_a_neutral_value_gives_the_bare_request(model, name, neutral, other):
    assert resolved(model, **{name: neutral}) == resolved(model)
    with pytest.raises(InvalidRequest, match=f"^{name}"):
        resolved(model, **{name: other})


def test_guidance_of_zero_is_none():
    assert resolved(WAN, guidance=0) == resolved(WAN, guidance=1) != resolved(WAN)


def test_a_transparent_background_needs_a_format_that_holds_it():
    assert resolved(WITH_ALPHA, background="transparent", format="webp").background == "transparent"
    with pytest.raises(InvalidRequest, match="jpeg cannot hold"):
        resolved(WITH_ALPHA, background="transparent", format="jpeg")


def test_any_models_repaint_can_be_made_opaque():
    assert resolved(EDITOR, background="opaque", **REPAINT).background == "opaque"


@pytest.mark.parametrize(
    ("model", "fields", "size"),
    [
        (UNGUIDED, {"aspect_ratio": "16:9"}, (1360, 768)),
        (UNGUIDED, {"aspect_ratio": "2:1", "width": 512}, (512, 256)),
        (UNGUIDED, {"aspect_ratio": "1:2.5", "height": 640}, (256, 640)),
        (UNGUIDED, {"aspect_ratio": "16:9", "width": 1280, "height": 704}, (1280, 704)),
        (EDITOR, {"aspect_ratio": "4:1", "image": [blank_picture()]}, (2048, 512)),
        (WAN, {"aspect_ratio": "16:9"}, (832, 480)),
        (WAN, {"aspect_ratio": "1:1"}, (624, 624)),
        (TWO_PASSES, {"aspect_ratio": "2:3"}, (1024, 1536)),
        (TWO_PASSES, {"aspect_ratio": "16:9", "width": 1280}, (1280, 704)),
    ],
)
def test_an_aspect_ratio_becomes_a_size(model, fields, size):
    request = resolved(model, **fields)
    assert (request.width, request.height) == size
    assert not request.HasField("aspect_ratio")


@pytest.mark.parametrize(
    "fields",
    [
        {"aspect_ratio": "0:1"},
        {"aspect_ratio": "99999:1"},
        {"aspect_ratio": "4:3", "width": 1024, "height": 1024},
        {"aspect_ratio": "16:9", **REPAINT},
    ],
)
def test_an_aspect_ratio_that_cannot_be_had_is_refused(fields):
    with pytest.raises(InvalidRequest, match=r"^aspect_ratio is"):
        resolved(EDITOR, **fields)
