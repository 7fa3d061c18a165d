"""The settings that other servers' clients send, against diffusers' own pipelines."""

import io

import av
import torch
from safetensors.torch import load

from quadtone.api.request import resolve
from quadtone.client.exchange import build_request
from support.catalog import WIDE, judged
from support.families import REQUESTS, diffusers_result, pipeline
from support.stages import assert_differs, assert_matches, generate, load_stages


def file_of(stages, prompt, **options):
    request = resolve(build_request(prompt, options), stages["encode"].model.info)
    result = b""
    for stage in stages.values():
        result = stage.run(request, result)
    return result


def test_boundary_ratio_moves_the_change_of_experts_for_its_own_request(tiny):
    stages = load_stages(tiny("wan22"))
    request = REQUESTS["wan22"]
    stock = pipeline("wan22")
    own_boundary = stock.config.boundary_ratio
    moved = generate(stages, request | {"boundary_ratio": 0.95})
    plain = diffusers_result("wan22", request)
    assert_matches(generate(stages, request), plain)
    assert_matches(generate(stages, request | {"boundary_ratio": own_boundary}), plain)
    assert_differs(moved, plain)
    stock.register_to_config(boundary_ratio=0.95)
    try:
        assert_matches(moved, diffusers_result("wan22", request))
    finally:
        stock.register_to_config(boundary_ratio=own_boundary)


def test_a_seed_beyond_63_bits_gives_torchs_noise(tiny):
    request = REQUESTS["wan22"] | {"seed": 2**64 - 2}
    file = file_of(load_stages(tiny("wan22")), format="safetensors", **request)
    expected = diffusers_result("wan22", request)
    assert_matches(load(file), {"frames": expected["frames"]})
    assert_differs(load(file), diffusers_result("wan22", request | {"seed": 2**64 - 1}))


def test_generate_sound_false_leaves_out_the_sound_track(tiny):
    stages = load_stages(tiny("ltx2"))
    request = stages["encode"].model.info.warm_up | {"prompt": "a heron", "seed": 1}

    def streams(file):
        with av.open(io.BytesIO(file)) as video:
            return [stream.type for stream in video.streams]

    usual = file_of(stages, **request)
    assert streams(usual) == ["video", "audio"]
    assert streams(file_of(stages, generate_sound=False, **request)) == ["video"]
    assert file_of(stages, generate_sound=True, **request) == usual


def test_qwen_image_21_is_told_of_a_transparent_background_or_put_on_white(tiny):
    stages = load_stages(tiny("qwen-image-2.1"))
    plain = generate(stages, WIDE)
    authors_prompt = (
        f"This is an RGBA image with transparency. {WIDE['prompt']} "
        "The image has alpha channel and the background is transparent."
    )
    transparent = generate(stages, WIDE | {"background": "transparent"})
    assert transparent["frames"].shape[-1] == 4
    assert_matches(transparent, judged("qwen-image-2.1", WIDE | {"prompt": authors_prompt}))
    assert_differs(transparent, plain)

    colours = plain["frames"][..., :3].float()
    alpha = plain["frames"][..., 3:] / 255
    on_white = (colours * alpha + 255 * (1 - alpha)).round().to(torch.uint8)
    opaque = generate(stages, WIDE | {"background": "opaque"})
    assert_matches(opaque, {"frames": on_white})
    assert_differs(opaque, {"frames": colours})
