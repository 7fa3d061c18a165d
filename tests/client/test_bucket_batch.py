"""`quadtone batch` on a bucket of moto's, against the real gateway over stages with no model."""

import io
import json
import subprocess
import tempfile
import threading
from contextlib import suppress

import pytest
from PIL import Image
from typer.testing import CliRunner

from quadtone.api import object_path
from quadtone.api.object_path import ObjectPath, connection_to
from quadtone.api.object_store import StoreError
from quadtone.cli.batch import _check_tasks
from quadtone.cli.main import app
from quadtone.client import Output
from quadtone.client.batch import journal
from quadtone.client.batch.bucket_manifest import open_bucket_manifest
from quadtone.client.batch.manifest import ManifestError
from quadtone.client.batch.prompts import read_prompts
from quadtone.client.batch.rows import PromptFileError
from quadtone.client.batch.tasks import Task
from quadtone.client.exchange import build_request
from support.buckets import serve_bucket
from support.commands import QUADTONE
from support.serving import LocalService, until


class Batch:
    def __init__(self, store, service):
        self.store = store
        self.service = service
        self.prompts = f"{store.url}/in/prompts.csv"
        self.out = f"{store.url}/out"

    def write(self, *rows, header="prompt,seed"):
        self.store.write("in/prompts.csv", "\n".join([header, *rows]).encode())

    def arguments(self):
        return ["batch", self.prompts, "--out", self.out, "--server", self.service.address]

    def run(self, *flags, status=0):
        """Return the prompts that reached the server."""
        connection_to.cache_clear()  # as in a new process
        seen = self.service.engines("encode")[0].prompts
        seen.clear()
        result = CliRunner().invoke(app, [*self.arguments(), *flags])
        assert result.exit_code == status, result.output
        self.said = result.stderr
        return sorted(seen)

    def records(self):
        return [json.loads(line) for line in self.store.read("out/manifest.jsonl").splitlines()]

    def picture_writes(self):
        return {key: count for key, count in self.store.puts.items() if key.endswith(".png")}

    def notes(self, name):
        return json.loads(Image.open(io.BytesIO(self.store.read(f"out/{name}"))).info["quadtone"])


@pytest.fixture(scope="module")
def service():
    with LocalService() as service:
        yield service


@pytest.fixture
def store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(object_path, "FIRST_RETRY_SECONDS", 0.001)
    with serve_bucket(monkeypatch) as store:
        yield store


@pytest.fixture
def batch(store, service):
    return Batch(store, service)


def once_each(count):
    return {f"out/{number:06}.png": 1 for number in range(1, count + 1)}


def store_row(manifest, number):
    name = f"{number:06}.png"
    record = {"number": number, "line": number, "status": "done", "files": {name: 3}}
    record |= {"seed": 1, "key": "key", "model": {"name": "demo"}}
    manifest.store(record, {name: Output(b"png", "png", 1, {}, "")}, {})


def test_a_bucket_gets_what_a_local_folder_would(batch, store, tmp_path):
    batch.write("a,1", "b,2")
    assert batch.run() == ["a", "b"]
    assert not list(tmp_path.iterdir())
    records = batch.records()
    assert batch.run() == []
    assert batch.picture_writes() == once_each(2)
    assert store.content_type("out/gallery.html") == "text/html"
    assert store.content_type("out/000001.png") == "image/png"

    batch.out = "local"
    batch.run()
    for name in ("000001.png", "000002.png", "gallery.html"):
        assert store.read(f"out/{name}") == (tmp_path / "local" / name).read_bytes()
    local_lines = (tmp_path / "local/manifest.jsonl").read_text().splitlines()
    for record, line in zip(records, local_lines, strict=True):
        assert record | {"seconds": 0} == json.loads(line) | {"seconds": 0}


def test_changed_and_missing_rows_are_done_again_and_other_files_stay(batch, store):
    store.write("out/000004.png", b"mine")
    store.write("out/gallery.html", b"mine")
    batch.write("a,1,", "b,2,2", "c,3,", "d,4,", header="prompt,seed,count")
    batch.run()
    store.delete("out/000003.png")
    batch.write("new,1,", "b,2,", "c,3,", "d,4,", header="prompt,seed,count")
    assert batch.run() == ["b", "c", "new"]
    assert batch.notes("000001.png")["prompt"] == "new"
    pictures = {key for key in store if key.endswith(".png")}
    assert pictures == once_each(5).keys()
    assert store.read("out/000004.png") == store.read("out/gallery.html") == b"mine"


@pytest.mark.parametrize("moment", ["before_request", "after_request"])
def test_a_killed_batch_resumes_and_writes_each_output_once(batch, store, moment):
    batch.write(*"abcdef")
    is_killed = threading.Event()
    picture_requests = []

    def kill_at_the_third_picture(method, key):
        if method != "PUT" or not key.endswith(".png") or is_killed.is_set():
            return
        picture_requests.append(key)
        if len(picture_requests) == 3:
            process.kill()
            store.outage = True  # so that a request that is not yet served is lost
            is_killed.set()

    setattr(store, moment, kill_at_the_third_picture)
    with subprocess.Popen([QUADTONE, *batch.arguments()]) as process:
        assert process.wait(120) == -9
    until(is_killed.is_set)
    if moment == "before_request":
        until(lambda: store.failures)
    until(lambda: not batch.service.server.service.quotas.active)
    store.outage = False
    written = {batch.notes(key.removeprefix("out/"))["prompt"] for key in batch.picture_writes()}
    assert len(written) == (2 if moment == "before_request" else 3)

    assert set(batch.run()) == set("abcdef") - written
    assert batch.picture_writes() == once_each(6)
    for record in batch.records():
        [name] = record["files"]
        assert record["status"] == "done"
        assert batch.notes(name)["seed"] == record["seed"]
    assert len([key for key in store if ".journal" in key]) == 2  # the two runs' claims


def test_an_outage_delays_a_batch_and_loses_nothing(batch, store):
    batch.write(*"abcd")

    def fail_ten_requests_after_two_pictures(method, key):
        store.outage = len(batch.picture_writes()) == 2 and store.failures < 10

    store.before_request = fail_ten_requests_after_two_pictures
    assert batch.run() == list("abcd")
    assert store.failures == 10
    assert batch.picture_writes() == once_each(4)


def test_a_long_outage_ends_the_run_and_the_next_resumes(batch, store, monkeypatch):
    monkeypatch.setattr(object_path, "LONGEST_OUTAGE_SECONDS", 0)
    batch.write(*"abcd")

    def fail_after_two_pictures(method, key):
        store.outage = len(batch.picture_writes()) == 2

    store.before_request = fail_after_two_pictures
    batch.run(status=1)
    assert "the store is unavailable" in batch.said
    store.before_request = lambda method, key: None
    store.outage = False
    until(lambda: not batch.service.server.service.quotas.active)
    assert len(batch.run()) == 2
    assert batch.picture_writes() == once_each(4)


def test_a_later_batch_stops_an_earlier_one_even_after_it_has_ended(store):
    folder = ObjectPath.parse(f"{store.url}/out")
    stopped = pytest.raises(ManifestError, match="another batch has started")
    with stopped, open_bucket_manifest(folder) as earlier:
        store_row(earlier, 1)
        with open_bucket_manifest(folder) as later:
            store_row(later, 2)
        store_row(earlier, 3)
    assert "out/000003.png" not in store
    records = map(json.loads, store.read("out/manifest.jsonl").splitlines())
    assert [(record["number"], record["status"]) for record in records] == [
        (1, "done"),
        (2, "done"),
    ]


def test_the_journal_stays_short_and_costs_the_same_for_each_row(store, monkeypatch):
    monkeypatch.setattr(journal, "PARTS_PER_MERGE", 4)
    folder = ObjectPath.parse(f"{store.url}/out")
    costs = []
    with suppress(KeyboardInterrupt), open_bucket_manifest(folder) as manifest:
        for first in (11, 21, 31):
            before = store.bytes_received
            for number in range(first, first + 10):
                store_row(manifest, number)
            costs.append(store.bytes_received - before)
        raise KeyboardInterrupt
    assert costs[1] == costs[2]
    assert len([key for key in store if ".journal" in key]) == 7  # the claim, and 30 / 5
    with open_bucket_manifest(folder) as manifest:
        done = [number for number, entry in manifest.entries.items() if entry.model]
    assert sorted(done) == list(range(11, 41))


def test_a_large_file_is_streamed_both_ways_through_an_outage(store):
    def fail_the_first_five_parts(method, key):
        store.outage = method == "PUT" and store.failures < 5

    path = ObjectPath.parse(f"{store.url}/manifest.jsonl")
    assert not path.exists()
    data = bytes(range(256)) * 44_000  # three parts
    store.before_request = fail_the_first_five_parts
    with tempfile.TemporaryFile() as file:
        file.write(data)
        path.upload(file)
        file.write(b"more")
        path.download(file)
        file.seek(0)
        assert file.read() == data
    assert store.puts == {"manifest.jsonl": 1}


def test_a_row_names_pictures_from_the_prompt_file_or_by_url(batch, store):
    for key in ("in/a.png", "in/sub/b c.png", "top.png"):
        store.write(key, key.encode())
    urls = f"{store.url}/top.png;{store.url}/in/a.png"
    batch.write("x,./a.png; sub\\b c.png", "y,../top.png", f"z,{urls}", header="prompt,image")
    rows = read_prompts(ObjectPath.parse(batch.prompts))
    assert [build_request("", row.options).image for row in rows] == [
        [b"in/a.png", b"in/sub/b c.png"],
        [b"top.png"],
        [b"top.png", b"in/a.png"],
    ]


@pytest.mark.parametrize("cell", ["absent.png", "../../top.png", __file__])
def test_a_prompt_file_in_a_bucket_names_only_objects_that_exist(batch, cell):
    batch.write(f"x,{cell}", header="prompt,image")
    with pytest.raises(PromptFileError, match=r"line 2: image .* is not a file.* s3://\w+/in$"):
        read_prompts(ObjectPath.parse(batch.prompts))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("x" * 70_000, "is not a file"),
        ("\ud800.png", "is not a file"),
        ("s3://key:hidden@bucket/a.png", "no account, password"),
        ("az://bucket/a.png?sig=hidden", "no account, password"),
        ("{url}/absent.png", "absent.png' does not exist"),
    ],
    ids=["long", "surrogate", "password", "signature", "absent"],
)
def test_a_cell_that_names_no_object_is_its_line_s_fault(store, cell, cause):
    row = {"prompt": "a", "image": cell.format(url=store.url)}
    store.write("prompts.jsonl", json.dumps(row).encode())
    with pytest.raises(PromptFileError, match=f"line 1: image.*{cause}") as caught:
        read_prompts(ObjectPath.parse(f"{store.url}/prompts.jsonl"))
    assert "hidden" not in str(caught.value)


def test_a_long_outage_is_not_a_fault_of_each_row_that_is_checked(batch, store, monkeypatch):
    monkeypatch.setattr(object_path, "LONGEST_OUTAGE_SECONDS", 0)
    store.write("in/a.png", b"picture")
    batch.write("a,a.png", header="prompt,image")
    prompts_file = ObjectPath.parse(batch.prompts)
    [row] = read_prompts(prompts_file)
    task = Task(row, number=1, key="", seed=1, random_seed=True)
    store.outage = True
    with pytest.raises(StoreError, match="the store is unavailable"):
        _check_tasks([task], {}, None, prompts_file)


def test_a_row_is_done_again_when_its_picture_changes(batch, store):
    def write_picture(colour):
        file = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(file, "png")
        store.write("in/a.png", file.getvalue())

    write_picture("red")
    batch.write("a,a.png", "b,", header="prompt,first_frame")
    assert batch.run() == ["a", "b"]
    assert batch.run() == []
    write_picture("blue")
    assert batch.run() == ["a"]


def test_a_bad_bucket_is_refused_before_any_row(batch):
    assert batch.run(status=2) == []
    assert f"cannot read {batch.prompts}: it does not exist" in batch.said
    batch.write("a")
    batch.out = "s3://absent/out"
    assert batch.run(status=2) == []
    assert "the bucket does not exist" in batch.said
