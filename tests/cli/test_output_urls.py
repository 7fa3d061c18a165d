"""A URL is refused as a place to write to, before a model is read or a server is asked."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from quadtone.api.files import refuse_url
from quadtone.cli.main import app
from quadtone.client import Output, Result

# Each names a file, a model or a server that cannot be used.
# A command that began its work would report that instead.
COMMANDS = [
    "quantize ./absent -o s3://bucket/model",
    "compare ./absent ./absent --out s3://bucket",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_refuses_a_url(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 2
    assert result.stderr.startswith("Error: cannot write to a URL (s3://...). Give a local path")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["https://host/x.png", "s3:/bucket/x.png"])
@pytest.mark.parametrize(
    "command",
    ["generate a --model ./absent -o", "job get job_1 --server nowhere -o", "batch a.csv --out"],
)
def test_a_command_that_writes_to_buckets_refuses_other_urls(command, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, [*command.split(), url])
    assert result.exit_code == 2
    assert "a URL that starts with s3://, gs:// or az://" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_client_refuses_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = Output(b"png", "png", 0, {}, "")
    for result in (output, Result((output,)), Result((output, output))):
        with pytest.raises(ValueError, match="cannot write to a URL"):
            result.save("gs://bucket/x.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url", ["s3://", "S3://b/x", "file:///x", "git+ssh://h/x", "simplecache::s3://b/x"]
)
@pytest.mark.parametrize("kind", [str, Path])
def test_any_scheme_is_a_url(url, kind):
    with pytest.raises(ValueError, match="cannot write to a URL"):
        refuse_url(kind(url))


@pytest.mark.parametrize("name", ["s3/x.png", "12:30/x.png", "take:2.png", "runs/s3:/x.png"])
def test_a_local_name_may_hold_a_colon(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Output(b"png", "png", 0, {}, "").save(name)
    assert (tmp_path / name).read_bytes() == b"png"
