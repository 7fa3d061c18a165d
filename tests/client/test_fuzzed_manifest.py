"""A damaged manifest is refused, or else serves for all that a batch does with it."""

import json

import pytest

from quadtone.client.batch.gallery import write_gallery
from quadtone.client.batch.manifest import LONGEST_RECORD, NAME, ManifestError, open_manifest
from quadtone.client.batch.models import RowModel
from quadtone.client.batch.prompts import LONGEST_ROW, read_prompts
from quadtone.client.batch.rows import PromptFileError, Row
from quadtone.client.batch.tasks import pending_tasks
from support.fuzz import fuzz, mutated, overwritten

MODEL, ROWS = {"name": "demo"}, [Row(1, "a heron"), Row(2, "an egret")]


@pytest.fixture
def record(tmp_path):
    (tmp_path / "000001.png").write_bytes(b"png")
    with open_manifest(tmp_path) as manifest:
        key = pending_tasks(ROWS, {}, {"": RowModel(MODEL)}, manifest)[0].key
    where = {
        "format_version": 1,
        "number": 1,
        "line": 1,
        "status": "done",
        "files": {"000001.png": 3},
    }
    return where | {
        "prompt": "a heron",
        "seed": 5,
        "random_seed": True,
        "key": key,
        "model": MODEL,
        "extra": {"a": 1},
    }


def resume(folder):
    with open_manifest(folder) as manifest:
        tasks = pending_tasks(ROWS, {}, {"": RowModel(MODEL)}, manifest)
        write_gallery(manifest)
    return tasks


def test_manifests(tmp_path, record):
    def attempt(draw):
        given = record | {"status": draw.choice(["done", "writing"])}
        changed = json.dumps(
            mutated(draw, given, ["name", "error", "failed", "é" * 200 + ".png", "\ud800.png"])
        )
        line = draw.choice(
            [changed.encode(), changed.encode(), overwritten(draw, json.dumps(record).encode())]
        )
        (tmp_path / NAME).write_bytes(line + b"\n")
        assert all(0 <= task.seed < 2**64 and task.number > 0 for task in resume(tmp_path))

    fuzz(attempt, ManifestError, 300)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("[" * 40 + "]" * 40, "not a batch's record"),
        ("[" * 10**5, "not a batch's record"),
        (" " * LONGEST_RECORD, "16 MiB"),
    ],
    ids=["deep", "very deep", "long"],
)
def test_a_record_past_a_limit_is_refused(tmp_path, record, extra, message):
    (tmp_path / NAME).write_text(json.dumps(record).replace('"a": 1', f'"a": {extra}') + "\n")
    with pytest.raises(ManifestError, match=f"line 1 .*{message}"):
        resume(tmp_path)


@pytest.mark.parametrize("change", [{"seed": -1}, {"seed": 2**64}, {"number": 0}])
def test_a_seed_or_a_number_that_no_run_can_have_given_is_refused(tmp_path, record, change):
    (tmp_path / NAME).write_text(json.dumps(record | change) + "\n")
    with pytest.raises(ManifestError, match="not a batch's record"):
        resume(tmp_path)


def test_no_row_can_give_such_a_record(tmp_path):
    (path := tmp_path / "p.jsonl").write_text(
        json.dumps({"prompt": "a", "#notes": "x" * LONGEST_ROW})
    )
    with pytest.raises(PromptFileError, match="line 1: it is longer than the limit"):
        read_prompts(path)
