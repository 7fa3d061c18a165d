"""The demo model, starting from a picture."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from quadtone.api.model_options import ModelOptions
from quadtone.demo.shapes import Scene, classify, draw_at
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.local import LocalPipeline

RED_CIRCLE = draw_at(Scene("red", "circle", "black"), 24, 24, 14)


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def edit():
    pipeline = LocalPipeline(ModelOptions(model="demo"))
    return lambda **request: Image.open(io.BytesIO(pipeline.generate(GenerateRequest(**request)).data))


def covered(picture):
    return np.asarray(picture).max(2) > 100


@pytest.mark.parametrize("seed", range(3))
def test_a_red_circle_becomes_a_blue_one_in_the_same_place(edit, seed):
    result = edit(prompt="a blue circle on black", image=[png(RED_CIRCLE)], strength=0.5, seed=seed)
    assert classify(result) == ("blue", "circle", "black")
    before, after = covered(RED_CIRCLE), covered(result)
    assert (before & after).sum() > 0.8 * (before | after).sum()


@pytest.mark.parametrize("seed", range(3))
def test_a_masked_shape_is_repainted_and_the_rest_is_left(edit, seed):
    picture, mask = draw_at(Scene("red", "circle", "black"), 30, 30, 14), Image.new("L", RED_CIRCLE.size)
    ImageDraw.Draw(picture).rectangle((56, 56, 63, 63), fill=(40, 190, 60))
    ImageDraw.Draw(mask).rectangle((0, 0, 55, 55), fill="white")
    result = edit(prompt="a blue square on black", image=[png(picture)], mask=png(mask), strength=1, seed=seed)
    assert classify(result.crop((0, 0, 56, 56))) == ("blue", "square", "black")
    difference = np.abs(np.asarray(result).astype(int) - np.asarray(picture))
    assert difference[np.asarray(mask) == 0].mean() < 6 < difference[np.asarray(mask) > 0].mean()
