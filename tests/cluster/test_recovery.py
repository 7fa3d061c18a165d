"""Real actors and real process groups, around stages that have no model."""

import itertools
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from quadtone.client import Client, RequestError
from support.serving import deploy, failure, until

pytestmark = pytest.mark.slow

PATIENCE = 300


@pytest.fixture(scope="module")
def deployment(cluster):
    """Its timeouts are long, so that only what a test does gets a replica replaced."""
    with deploy(fake_delay=0.01, tp=2, max_tries=2) as deployment:
        yield deployment


@pytest.fixture
def client(deployment):
    with Client(deployment.address) as client:
        until(lambda: deployment.topology.complete and client.info().ready, PATIENCE)
        yield client


def pids(client, stage):
    return {worker.pid for worker in client.info().workers if worker.stage == stage}


def test_cancelled_and_non_finite_requests_stop_every_rank_and_keep_the_group(client):
    def interrupt(event):
        if event.step == 2:
            raise KeyboardInterrupt

    before = pids(client, "denoise")
    expected = client.generate("a", seed=1).data
    with pytest.raises(KeyboardInterrupt):
        client.generate("a", steps=1000, on_progress=interrupt)
    with pytest.raises(RequestError, match="NaN or infinity after step 2"):
        client.generate("nan denoise 1")
    assert client.generate("a", seed=1).data == expected
    assert pids(client, "denoise") == before


def test_a_group_is_kept_through_a_deadline_a_shared_error_and_one_ranks_refusal_of_an_adapter(
    client, tmp_path
):
    before = pids(client, "denoise")
    code, _ = failure(client.generate, "a", steps=1000, timeout=1)
    assert code == StatusCode.DEADLINE_EXCEEDED
    assert "scripted" in failure(client.generate, "fail denoise")[1]
    file = tmp_path / "a.safetensors"
    file.write_text("bad denoise 1")
    assert "a.safetensors is scripted" in failure(client.add_lora, "new", file)[1]
    file.write_text("good")
    client.add_lora("new", file)
    assert client.generate("a", use_lora="new").data
    assert pids(client, "denoise") == before


def test_one_rank_out_of_memory_fails_the_request_with_its_cause_and_replaces_the_group(client):
    before = pids(client, "denoise")
    with pytest.raises(RequestError, match=r"denoise ran out of memory.*2 TiB") as caught:
        client.generate("oom denoise 1")
    assert caught.value.code() == StatusCode.RESOURCE_EXHAUSTED
    assert client.generate("a").data
    assert not pids(client, "denoise") & before
    until(lambda: not any(map(psutil.pid_exists, before)))


def test_a_request_that_keeps_killing_workers_fails_alone(client):
    with ThreadPoolExecutor() as pool:
        poison = pool.submit(client.generate, "die decode")
        others = [pool.submit(client.generate, "a", seed=1) for _ in range(6)]
        with pytest.raises(
            RequestError, match="gave up after losing a worker 2 times, the last in decode"
        ) as caught:
            poison.result()
        assert caught.value.code() == StatusCode.ABORTED
        assert len({other.result().data for other in others}) == 1


def test_a_step_that_never_ends_fails_the_request_and_health_until_it_is_replaced(
    cluster, collector, monkeypatch
):
    # Ray is running already, so its processes lack this variable, as on a joined cluster.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")  # only the exit sends spans
    status = health_pb2.HealthCheckResponse
    with (
        deploy(fake_delay=0, stall_timeout=8, max_tries=2) as deployment,
        Client(deployment.address) as client,
        grpc.insecure_channel(deployment.address) as channel,
    ):
        # Unlike polling, a watch sees every change, however short.
        health = health_pb2_grpc.HealthStub(channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        changes = (key for key, _ in itertools.groupby(reply.status for reply in watch))
        assert next(changes) == status.SERVING
        assert "no progress for 8 s" in failure(client.generate, "hang encode")[1]
        assert [next(changes), next(changes)] == [status.NOT_SERVING, status.SERVING]
        assert client.generate("a").data

    failed, served = collector.named("request")
    [output] = collector.children(failed)
    tries = [span for span in collector.children(output) if span.name == "encode"]
    assert {span.attributes["error.type"] for span in tries} == {"UNAVAILABLE"}
    assert len(tries) >= 2
    assert (failed.attributes["error.type"], served.error) == ("ABORTED", None)


def test_no_request_is_lost_or_changed_when_actors_are_killed_or_frozen(cluster, tmp_path):
    chaos = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chaos.py"))
    faults = [
        ("denoise 1", "freeze"),
        ("gateway", "kill"),
        ("denoise 0", "kill"),
        ("controller", "kill"),
    ]
    loras = [tmp_path / "first.safetensors", tmp_path / "second.safetensors"]
    for file in loras:
        file.write_text(file.stem)
    # On a busy machine so short a heartbeat also replaces healthy ranks, hence the many tries.
    with deploy(fake_delay=0.01, tp=2, heartbeat_timeout=6, max_tries=20) as deployment:
        recoveries = list(chaos["disturb"](deployment, faults, loras))
    assert [(one.victim, one.fault) for one in recoveries] == faults
    assert recoveries[0].requests < recoveries[-1].requests
