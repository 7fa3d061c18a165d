"""Where `quadtone serve` keeps its state, and what a drain does when it keeps none."""

import json
import socket
import stat
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from quadtone.api.catalog import ServedModel
from quadtone.api.config import ConfigError, load_config
from quadtone.api.model_options import ModelOptions
from quadtone.cli.main import app
from quadtone.gateway.state_folder import check_state_dir, prepare_loras, with_default_state_dir
from quadtone.protos.transport import free_port
from support.fake_stage import INFO
from support.http import serving_http
from support.serving import Gated, failure, on_loop, serving, until


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def folder_of(**settings):
    return with_default_state_dir(load_config(**settings)).state_dir


def serving_as_the_command(info, lineage=(), **settings):
    config = with_default_state_dir(load_config(**settings))
    check_state_dir(config)
    model = replace(ServedModel.alone(info, ModelOptions()), lineage=lineage)
    prepare_loras(config, [model])
    return serving(models=[model], port=config.port, state_dir=config.state_dir)


def test_each_host_and_port_has_a_private_folder(state_home, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "heron")
    config = with_default_state_dir(load_config())
    check_state_dir(config)
    assert config.state_dir == state_home / "quadtone/heron/50051"
    assert stat.S_IMODE(config.state_dir.stat().st_mode) == 0o700
    assert folder_of(port=7) == state_home / "quadtone/heron/7"
    monkeypatch.setattr(socket, "gethostname", lambda: "egret")
    assert folder_of() == state_home / "quadtone/egret/50051"


def test_the_default_can_be_replaced_or_turned_off(tmp_path):
    assert folder_of(state_dir=tmp_path) == tmp_path
    assert folder_of(state_dir=tmp_path, port=0) == tmp_path
    assert folder_of(port=0) is None
    assert folder_of(keep_state=False) is None
    with pytest.raises(ConfigError, match="--no-keep-state cannot be used with --state-dir"):
        load_config(keep_state=False, state_dir=tmp_path)
    with pytest.raises(ConfigError, match="--keep-state needs --state-dir"):
        load_config(keep_state=True, port=0)


def test_a_home_that_cannot_be_written_gives_one_error_with_the_ways_out(state_home):
    state_home.write_text("a file, which stops even root")
    result = CliRunner().invoke(app, ["serve", "--port", str(free_port())])
    [line] = result.output.splitlines()
    assert result.exit_code == 2
    assert line.startswith(f"Error: cannot keep jobs in {state_home}/quadtone/")
    assert "--state-dir" in line
    assert "--no-keep-state" in line


def test_another_model_on_the_port_gets_none_of_the_last_ones_adapters(tmp_path):
    port = free_port()
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    with serving_as_the_command(INFO, port=port) as (_, client, _):
        client.add_lora("style", file)
        client.add_lora("taken", file)
        expected = client.generate("p", seed=1, use_lora="style").data

    other = replace(INFO, name="other", loras=("taken",))
    with serving_as_the_command(other, port=port) as (_, client, _):
        assert "use_lora" in failure(client.generate, "p", use_lora="style")[1]
        file.write_text("dots")
        client.add_lora("own", file)
        assert list(client.info().models[0].loras) == ["taken", "own"]

    with serving_as_the_command(INFO, port=port) as (_, client, _):
        assert list(client.info().models[0].loras) == ["ink", "style", "taken"]
        assert client.generate("p", seed=1, use_lora="style").data == expected


def test_adapters_follow_the_weights_and_not_the_folders_name(tmp_path, caplog):
    port = free_port()
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    with serving_as_the_command(INFO, ("base",), port=port) as (_, client, _):
        client.add_lora("style", file)

    with serving_as_the_command(INFO, ("another",), port=port) as (_, client, _):
        assert list(client.info().loras) == ["ink"]
        [notice] = client.info().notices
        assert "for other models or other weights" in notice
        assert notice in caplog.text
        client.add_lora("wash", file)

    renamed = replace(INFO, name="renamed")
    for info, lineage, expected in [
        (INFO, ("quantized", "base"), "style"),
        (renamed, ("base",), "style"),
        (INFO, ("another",), "wash"),
    ]:
        with serving_as_the_command(info, lineage, port=port) as (_, client, _):
            assert list(client.info().loras) == ["ink", expected]
            assert client.generate("p", use_lora=expected).data


@pytest.mark.parametrize("format_version", [1, 2])
def test_an_older_index_is_tied_to_the_weights_that_first_get_it(tmp_path, format_version):
    port = free_port()
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    with serving_as_the_command(INFO, port=port) as (_, client, _):
        versions = {"style": client.add_lora("style", file).lora.version}
    older = {
        1: {"format_version": 1, "loras": versions},
        2: {"format_version": 2, "models": {"": versions}, "unlisted_name": INFO.name},
    }
    (folder_of(port=port) / "loras/index.json").write_text(json.dumps(older[format_version]))
    for weights, names in [("base", ["style"]), ("another", []), ("base", ["style"])]:
        with serving_as_the_command(INFO, (weights,), port=port) as (_, client, _):
            assert list(client.info().loras) == ["ink", *names]
            assert client.generate("p", use_lora=names).data


def test_in_a_chosen_folder_adapters_pass_to_the_next_model(tmp_path):
    file = tmp_path / "style.safetensors"
    file.write_text("strokes")
    settings = {"port": 0, "state_dir": tmp_path / "chosen"}
    with serving_as_the_command(INFO, ("base",), **settings) as (_, client, _):
        client.add_lora("style", file)
    other = replace(INFO, name="other")
    with serving_as_the_command(other, ("another",), **settings) as (_, client, _):
        assert list(client.info().models[0].loras) == ["ink", "style"]


def test_with_no_state_a_drain_finishes_the_whole_queue():
    with serving(engine=Gated) as (service, client, pool):
        jobs = [client.submit(prompt) for prompt in ["wait denoise", *"abcdefghijk"]]
        drained = pool.submit(on_loop, service.server.drain(120))
        service.wait_for_drain()
        until(lambda: client.info().draining)
        assert jobs[-1].status().state == "queued"
        service.engines("denoise")[0].gate.set()
        assert jobs[-1].result(60).data
        assert drained.result() == []
        assert len(service.engines("decode")[0].prompts) == len(["warm-up", *jobs])


def test_a_drain_that_runs_out_of_time_names_the_jobs_that_are_left():
    with serving(start=False) as (service, client, _):
        ids = [client.submit(prompt).id for prompt in "ab"]
        assert on_loop(service.server.drain(0.1)) == ids


def test_a_gateway_that_is_cut_off_is_unhealthy_until_that_passes():
    with serving_http() as server:
        for is_cut_off, status in [(True, 503), (False, 200)]:
            on_loop(server.server.set_cut_off(is_cut_off))
            assert server.http.get("/health").status_code == status
            assert server.server.service.takes_traffic != is_cut_off
