import pytest

from quadtone.api.config import load_config
from quadtone.api.lora import LoraOption


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("ink.safetensors", (None, "ink.safetensors", 1, None)),
        ("ink=owner/repo/a=b.safetensors", ("ink", "owner/repo/a=b.safetensors", 1, None)),
        ("ink.safetensors:0.8", (None, "ink.safetensors", 0.8, None)),
        ("ink.safetensors:0", (None, "ink.safetensors", 0, None)),
        ("fast=owner/repo:-1.5:both", ("fast", "owner/repo", -1.5, "both")),
        ("fast.safetensors:low:3", (None, "fast.safetensors", 3, "low")),
        ("ink.safetensors:1:2", (None, "ink.safetensors:1", 2, None)),
        ("ink.safetensors:nan", (None, "ink.safetensors:nan", 1, None)),
    ],
)
def test_spellings(text, meaning):
    assert LoraOption.parse(text) == meaning == LoraOption.parse(str(LoraOption(*meaning)))


def test_a_file_that_exists_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd, timed = tmp_path / "epoch=3-step=900.safetensors", tmp_path / "run 12:30"
    odd.touch(), timed.mkdir()
    given = [odd.name, f"{odd.name}:0.5", f"ink={odd.name}", timed.name, f"late={timed.name}:2"]
    options = load_config(lora=given).model_options()
    monkeypatch.chdir("/")  # as a worker may
    assert [lora[:3] for lora in options.adapters] == [
        (None, str(odd), 1),
        (None, str(odd), 0.5),
        ("ink", str(odd), 1),
        (None, str(timed), 1),
        ("late", str(timed), 2),
    ]
