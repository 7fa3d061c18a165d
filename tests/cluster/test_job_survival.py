"""Jobs under `kill -9`: of their client, of the gateway, and of the whole server with its Ray."""

import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from quadtone.client import Client
from support.commands import alive, started, user_environment
from support.serving import deploy, free_port, serving, until

pytestmark = pytest.mark.slow

SERVER = """
import sys
from quadtone.cluster.runtime import private_ray
from support.serving import deploy

with private_ray(cpus=4), deploy(fake_delay=0.02, port=int(sys.argv[1]), state_dir=sys.argv[2]):
    open(sys.argv[3], "w").close()
    sys.stdin.read()
"""
OPTIONS = {"steps": 20, "count": 2}


def submit(client):
    """More jobs than the pipeline holds. It returns when some are done, some running and some queued."""
    jobs = [client.submit(f"job {number}", idempotency_key=str(number), **OPTIONS) for number in range(8)]
    seeds = {job.id: job.status().request.seed for job in jobs}
    jobs[0].result()
    assert {job.state for job in client.jobs()} == {"completed", "running", "queued"}
    return seeds


def assert_each_is_delivered_once(client, seeds):
    with serving() as (_, undisturbed, _):
        for number, (id, seed) in enumerate(seeds.items()):
            expected, result = undisturbed.generate(f"job {number}", seed=seed, **OPTIONS), client.job(id).result(300)
            assert [one.data for one in result.outputs] == [one.data for one in expected.outputs]
            assert client.submit(f"job {number}", idempotency_key=str(number), **OPTIONS).id == id
    assert [job.id for job in client.jobs()] == list(seeds)[::-1]


def test_jobs_outlive_their_client_and_the_gateway(cluster, tmp_path):
    import ray

    with deploy(fake_delay=0.02) as deployment, Client(deployment.address) as client:
        gateway = psutil.Process(ray.get(deployment.gateway.__ray_call__.remote(lambda _: psutil.Process().pid)))
        seeds, log = submit(client), tmp_path / "log"
        gateway.kill()
        with started("job", "get", list(seeds)[-1], "--server", deployment.address, log=log, cwd=tmp_path) as waiter:
            until(lambda: " of 2: " in log.read_text() or waiter.poll() is not None, 300)
        assert_each_is_delivered_once(client, seeds)
        assert client.info().restarts["gateway"] == 1


def test_with_a_state_dir_jobs_outlive_the_whole_server(tmp_path):
    port, state, ready = free_port(), tmp_path / "state", tmp_path / "ready"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Client(f"127.0.0.1:{port}") as client:
        environment = user_environment() | {"TMPDIR": scratch, "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-c", SERVER, str(port), state, ready]
        with psutil.Popen(command, stdin=subprocess.PIPE, env=environment) as server:
            until(lambda: ready.exists() or server.poll() is not None, 600)
            processes = [server, *server.children(recursive=True)]
            seeds = submit(client)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        until(lambda: not alive(processes))
        with serving(port=port, state_dir=state) as (service, _, _):
            assert_each_is_delivered_once(client, seeds)
            assert {"job 0", "job 7"} & set(service.engines("decode")[0].prompts) == {"job 7"}
