"""`generate` and `job get` with URLs, against moto and a gateway over stages with no model."""

import json
import tempfile

import pytest
from typer.testing import CliRunner

from quadtone.api import object_path
from quadtone.cli.main import app
from support.buckets import serve_bucket
from support.serving import LocalService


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
def run(service):
    def run(command, status=0):
        result = CliRunner().invoke(app, [*command.split(), "--server", service.address])
        assert result.exit_code == status, result.output
        return result

    return run


def test_generate_and_job_get_write_to_a_bucket(run, store, tmp_path):
    result = run(f"generate a --seed 1 --count 2 -o {store.url}/new/a.png --json")
    urls = [f"{store.url}/new/a-{index}.png" for index in range(2)]
    assert json.loads(result.stdout)["outputs"] == urls
    job = run("generate a --seed 1 --detach").stdout.strip()
    run(f"job get {job} -o {store.url}/job.png")
    assert store.keys() == {"new/a-0.png", "new/a-1.png", "job.png"}
    assert not list(tmp_path.iterdir())
    run("generate a --seed 1 -o local.png")
    expected = (tmp_path / "local.png").read_bytes()
    assert store.read("new/a-0.png") == store.read("job.png") == expected


def test_like_and_input_files_are_read_from_a_bucket(run, store, tmp_path):
    run(f"generate a -o {store.url}/a.png")
    assert "has the same bytes as s3://" in run(f"generate --like {store.url}/a.png").stderr
    run(f"generate b --seed 1 --first-frame {store.url}/a.png -o {store.url}/b.png")
    run("generate b --seed 1 --first-frame out.png -o b.png")
    assert store.read("b.png") == (tmp_path / "b.png").read_bytes()


def test_a_result_outlasts_a_short_outage(run, store):
    def fail_ten_writes(method, key):
        store.outage = key == "a.png" and store.failures < 10

    store.before_request = fail_ten_writes
    run(f"generate a -o {store.url}/a.png")
    assert store.failures == 10
    assert store.puts["a.png"] == 1


def test_a_result_that_the_bucket_refuses_is_kept(run, store, tmp_path, monkeypatch):
    def deny_the_result(method, key):
        store.denied = key == "a.png"

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store.before_request = deny_the_result
    result = run(f"generate a -o {store.url}/a.png", status=1)
    [kept] = tmp_path.glob("*/a.png")
    assert f"The result is in {kept.parent}" in result.stderr
    assert kept.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("generate a -o s3://absent/x.png", "cannot write to s3://absent: the bucket does not"),
        ("generate a -o {url}/x.txt", "the extension must be one of"),
        ("generate a --image {url}/x.png", "image: cannot read {url}/x.png: it does not exist"),
        ("generate --like {url}/x.png", "cannot read {url}/x.png: it does not exist"),
        ("batch {url}/p.txt --out s3://absent", "the bucket does not exist"),
    ],
)
def test_a_bad_url_is_refused_before_a_model_is_looked_for(store, command, cause):
    store.write("p.txt", b"a")
    arguments = [*command.format(url=store.url).split(), "--model", "./absent"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert cause.format(url=store.url) in result.stderr


def test_a_detached_request_refuses_a_url_that_it_would_not_write(run, store):
    result = run(f"generate a --detach -o {store.url}/a.png", status=2)
    assert "quadtone job get -o" in result.stderr
