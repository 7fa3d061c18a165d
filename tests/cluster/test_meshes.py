"""Sequence, CFG and tile parallelism through Ray and gRPC."""

import psutil
import pytest
from safetensors.torch import load

from quadtone.client import Client
from support.families import REQUESTS, diffusers_result
from support.serving import deploy, until
from support.stages import assert_matches

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def test_a_tp_sp_group_that_loses_a_rank_resumes_with_the_same_bytes(tiny_flux, tmp_path):
    request = {"prompt": "a heron", "seed": 1, "steps": 20, "width": 20, "height": 12}
    request["cache"] = "sea"
    settings = {"tp": 2, "sp": 2, "state_dir": tmp_path, "snapshot_interval": 1e-9}
    steps = []

    def kill_once_a_snapshot_is_saved(event):
        is_first_time = event.step not in steps
        if event.stage == "denoise" and steps[-1:] != [event.step]:
            steps.append(event.step)
        if event.step == 2 and is_first_time:
            victim.suspend()  # so that the request cannot end meanwhile
            until((tmp_path / "snapshots" / f"{event.request_id}.0.snapshot").exists)
            victim.kill()

    with (
        deploy(model=str(tiny_flux), **settings) as deployment,
        Client(deployment.address) as client,
    ):
        expected = client.generate(**request)
        workers = client.info().workers
        [pid] = [worker.pid for worker in workers if (worker.stage, worker.rank) == ("denoise", 3)]
        victim = psutil.Process(pid)
        result = client.generate(**request, on_progress=kill_once_a_snapshot_is_saved)
        assert steps.count(0) == 1  # a denoise that starts again reports step 0 again
        assert pid not in [worker.pid for worker in client.info().workers]
        assert result.data == expected.data
        assert 0 < result.cached_steps == expected.cached_steps < 20
        assert client.generate(**request | {"cache": None, "steps": 6}).cached_steps == 0


def test_cfg_parallel_and_two_decoder_ranks_give_diffusers_result(tiny, monkeypatch):
    from support.families import pipeline

    request = REQUESTS["wan21"] | {"width": 272, "height": 16}
    monkeypatch.setattr(pipeline("wan21").vae, "use_tiling", True)
    settings = {"model": str(tiny("wan21")), "cfg_parallel": True, "decoder_tp": 2}
    with deploy(**settings) as deployment, Client(deployment.address) as client:
        ours = load(client.generate(format="safetensors", **request).data)
        assert [one.stage for one in client.info().workers].count("decode") == 2
    assert_matches(ours, {"frames": diffusers_result("wan21", request)["frames"]})
