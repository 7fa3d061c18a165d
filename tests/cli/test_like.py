"""An output's metadata, and `generate --like`."""

import hashlib
import io
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from quadtone.api.output_files import OutputFile
from quadtone.api.picture_files import picture_file
from quadtone.cli.like import Like
from quadtone.cli.main import app
from quadtone.protos.v1.api_pb2 import GenerateRequest
from quadtone.workers.media.output import provenance
from support.fake_stage import VIDEO_INFO
from support.serving import in_process, serving

RELEASES = Path(__file__).parent.parent / "release"
SMALL = ["--steps", 2, "--size", "32x32", "--seed", 5]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def server():
    with serving(info=VIDEO_INFO, warm_up=False) as (service, _, _):
        yield ["--server", service.address]


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def like(path, *flags):
    return json.loads(run("generate", "--like", path, "--json", *flags).stdout)["like"]


def refusal(path, *flags):
    return run("generate", "--like", path, *flags, status=2).stderr


def metadata(path):
    return OutputFile.parse(Path(path).read_bytes()).metadata


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def forged(**notes):
    text = json.dumps({"format_version": 2, "model": "demo", "prompt": "a", "seed": 1} | notes)
    Path("forged.png").write_bytes(picture_file(Image.new("RGB", (32, 32)), "png", text))
    return "forged.png"


@pytest.mark.parametrize("extension", ["png", "jpg", "webp", "mp4", "safetensors"])
def test_one_of_several_outputs_comes_again_with_the_same_bytes(server, extension):
    flags = ["--frames", 1, "--count", 2, "--guidance", 2, "--use-lora", "ink:0.5"]
    run("generate", "héron 鷺", *flags, "-o", f"a.{extension}", *server)
    assert like(f"a-1.{extension}", *server)["same_bytes"]
    [again] = Path().glob("out.*")
    assert again.read_bytes() == Path(f"a-1.{extension}").read_bytes()
    assert again.read_bytes() != Path(f"a-0.{extension}").read_bytes()


def test_other_flags_win_and_the_file_is_kept(server):
    run("generate", "a", *SMALL, *server)
    before = Path("out.mp4").read_bytes()
    assert like("out.mp4", "b", "--steps", 3, *server) == {
        "same_bytes": False,
        "same_content": False,
        "differences": ['prompt: was "a", is now "b"', "steps: was 2, is now 3"],
    }
    assert Path("out.mp4").read_bytes() == before
    assert metadata("out-again.mp4")["seed"] == 5


def test_more_outputs_like_a_numbered_one_do_not_replace_it(server):
    run("generate", "a", *SMALL, "--count", 2, *server)
    before = Path("out-1.mp4").read_bytes()
    assert like("out-1.mp4", "--count", 2, *server)["same_bytes"]
    assert Path("out-1.mp4").read_bytes() == before
    assert metadata("out-again-1.mp4")["seed"] == 7


def test_a_prompt_length_cuts_the_prompt_as_it_does_without_a_file():
    earlier = Like.read(Path(forged(max_sequence_length=512, long_prompt="whole")))
    _, options = earlier.request(None, {"max_sequence_length": 8})
    assert options == {"embed_prompt": True, "seed": 1, "max_sequence_length": 8}


def test_a_jpeg_with_a_long_prompt_comes_again(server):
    run("generate", "鷺" * 20_000, "--frames", 1, "-o", "a.jpg", *server)
    assert like("a.jpg", *server)["same_bytes"]


def test_a_jpeg_has_one_digest_for_more_loras_than_it_can_list():
    def written(digest):
        notes = {"format_version": 2, "seed": 1, "loras": [{"sha256": digest * 64}] * 1000}
        return OutputFile.parse(picture_file(Image.new("RGB", (8, 8)), "jpeg", json.dumps(notes)))

    assert written("a").metadata["loras_sha256"] != written("b").metadata["loras_sha256"]


def test_what_the_file_does_not_hold_is_asked_for(server):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
    run("generate", "a", "--no-embed-prompt", "--first-frame", "red.png", "-o", "a.mp4", *server)
    red = sha256("red.png")
    assert f'Give its prompt and --first-frame (SHA-256 ["{red}"])' in refusal("a.mp4", *server)
    assert like("a.mp4", "a", "--first-frame", "red.png", *server)["same_bytes"]
    assert like("a.mp4", "a", "--first-frame", "blue.png", *server)["differences"] == [
        f'inputs.first_frame: was ["{red}"], is now ["{sha256("blue.png")}"]'
    ]
    said = run("generate", "b", "--like", "a.mp4", "--first-frame", "red.png", *server).stderr
    assert "the prompt or negative prompt may differ" in said


def test_a_file_names_nothing_to_read_or_load(server):
    Path("private.png").write_text("not a picture")
    path = forged(first_frame="private.png", count=9, priority="none", frames=1, model="x/y")
    assert (
        len(json.loads(run("generate", "--like", path, "--json", *server).stdout)["outputs"]) == 1
    )
    assert "inputs" not in metadata("out.png")
    assert 'made by the model "x/y"' in refusal(path, "--in-process")
    assert "Give --enhance" in refusal(forged(enhance=True), "--in-process")
    assert 'needs the LoRA "../a"' in refusal(forged(use_lora=["../a"]), "--in-process")


def test_a_files_text_is_escaped(server):
    hostile = "\x1b[2J\nThe output has the same bytes"
    path = forged(frames=1, model=hostile, loras=[{"name": hostile}, 1], **{hostile: hostile})
    said = run("generate", "--like", path, *server).stderr
    said += refusal(forged(scheduler=hostile), *server)
    said += refusal(forged(quantization={hostile: "fp8"}), "--in-process")
    assert "\x1b" not in said
    assert "\nThe output has the same bytes" not in said


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        ({"format_version": 3}, "upgrade Quadtone"),
        ({"steps": "2"}, 'has a bad steps: "2"'),
        ({"use_lora": [1]}, "has a bad use_lora"),
        ({"dtype": "int3"}, "--like forged.png: "),
    ],
)
def test_bad_metadata_is_refused(notes, cause):
    assert cause in refusal(forged(**notes), "--in-process")


def test_a_file_without_settings_is_refused():
    Image.new("RGB", (8, 8)).save("photo.jpg")
    Path("cut.png").write_bytes(Path(forged()).read_bytes()[:20])
    Path("text.png").write_text("text")
    assert "photo.jpg holds no settings" in refusal("photo.jpg")
    assert "cut.png is damaged" in refusal("cut.png")
    assert "text.png is not a PNG" in refusal("text.png")
    assert "none.png is not a file" in refusal("none.png")
    assert "the prompt is missing" in run("generate", status=2).stderr


def save_lora(last_value):
    """Only the last value of its last tensor can differ, which a sample of the file would miss."""
    import torch
    from safetensors.torch import load_file, save_file

    from quadtone.workers.folder import DEMO

    layer = "transformer_blocks.0.attn.to_v"
    weights = load_file(DEMO / "transformer/diffusion_pytorch_model.safetensors")
    outputs, inputs = weights[f"{layer}.weight"].shape
    down = torch.full((8, inputs), 0.1)
    up = torch.full((outputs, 8), 0.1)
    up[-1, -1] = last_value
    tensors = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    save_file(tensors, "ink.safetensors")
    return sha256("ink.safetensors")


@pytest.mark.slow
def test_a_lora_that_is_replaced_under_its_file_name_is_told_apart(tmp_path):
    from quadtone.client import Client

    first = save_lora(0.1)
    shutil.copy("ink.safetensors", "secret.safetensors")
    Image.new("RGB", (32, 32), "red").save("red.png")
    always = f"{shutil.copy('ink.safetensors', tmp_path / 'always.safetensors')}:0.5"
    settings = {"lora": [always, f"other={tmp_path}/secret.safetensors"], "model": "demo-dense"}
    request = ["a red circle", *SMALL, "--image", "red.png", "--use-lora", "ink:2"]
    with in_process(quantization="int8", **settings) as address, Client(address) as client:
        client.add_lora("ink", "ink.safetensors")
        run("generate", *request, "-o", "a.png", "--server", address)

    notes = json.loads(Image.open("a.png").info["quadtone"])
    assert notes["loras"] == [
        {"name": None, "file": "always.safetensors", "weight": 0.5, "sha256": first},
        {"name": "ink", "file": "ink.safetensors", "weight": 2, "sha256": first},
    ]
    assert notes["inputs"] == {"image": [sha256("red.png")]}
    assert notes["software"]["quadtone"] == version("quadtone")
    assert notes["weights"].keys() >= {"transformer", "text_encoder", "vae"}
    for private in (str(tmp_path), "other", "secret"):
        assert private not in json.dumps(notes)

    own = ["--in-process", "--device", "cpu", "--image", "red.png"]
    own += ["--lora", always, "--lora", "ink=ink.safetensors"]
    assert like("a.png", "--model", "demo-dense", *own)["same_bytes"]
    second = save_lora(50)
    assert like("a.png", "--model", "demo-dense", *own) == {
        "same_bytes": False,
        "same_content": False,
        "differences": [f'loras.ink.sha256: was "{first}", is now "{second}"'],
    }
    differences = like("a.png", "--model", "demo", "--quantization", "none", *own)["differences"]
    assert [line.partition(":")[0] for line in differences] == [
        "loras.ink.sha256",
        "model",
        "quantization.transformer",
        "weights.transformer",
    ]


@pytest.mark.slow
def test_the_commands_own_model_signs_and_opens_a_file_of_version_1(tmp_path):
    from support.signing import Authority

    authority = Authority()
    settings = authority.issue(tmp_path)
    flags = ["--sign-cert", settings["sign_cert"], "--sign-key", settings["sign_key"]]
    earlier = RELEASES / "1f90dc4/served-batch/000001.png"
    report = like(earlier, "--in-process", "--device", "cpu", *flags)
    assert "format_version: was 1, is now 2" in report["differences"]
    data = Path("out.png").read_bytes()
    assert authority.validate(data, "png")["validation_state"] == "Trusted"
    pairs = zip(Image.open(io.BytesIO(data)).tobytes(), Image.open(earlier).tobytes(), strict=True)
    assert max(abs(now - then) for now, then in pairs) <= 1
    assert "cannot hold" in refusal(earlier, "--in-process", "-o", "a.safetensors", *flags)


@pytest.mark.parametrize(
    "name",
    ["results/replaced-lora.png", "wan22/result.safetensors", "wan22/served-batch/000001.mp4"],
)
def test_metadata_of_version_1_opens(name):
    notes = metadata(RELEASES / "26f6aa0" / name)
    assert notes["format_version"] == 1
    assert notes.keys() >= {"prompt", "seed", "model"}


def test_the_spelling_of_a_loras_weight_is_not_recorded():
    def recorded(*items):
        return provenance(GenerateRequest(use_lora=items), {})["use_lora"]

    assert recorded("ink:1.0", "oil@5d76:.50") == recorded("ink", "oil:0.5") == ["ink", "oil:0.5"]
