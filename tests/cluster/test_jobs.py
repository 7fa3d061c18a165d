"""The demo model under the real `ray job submit`, on a head with token authentication."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from quadtone.client import Client, RequestError
from quadtone.protos.transport import free_port
from support.chart import Release, container, plain_environment
from support.collector import OUTPUT_PARTS
from support.commands import alive
from support.jobs import PATIENCE, http_status, ray_cluster
from support.serving import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL, PROMPT = "demo", "a red circle on black"
MANY_STEPS = 100  # a request that is still running when a stop command gets through


def wait_until_serving(cluster, port, job=None):
    cluster.wait(lambda: http_status(port, "/ready") == 200, job)


def finishes_despite(client, stop, length=MANY_STEPS):
    """Calls `stop` once a long request is being denoised."""
    started, steps = threading.Event(), []

    def on_progress(event):
        steps.append(event.step)
        if event.step:
            started.set()

    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(
            client.generate, PROMPT, steps=length, on_progress=on_progress, timeout=PATIENCE
        )
        assert started.wait(PATIENCE)
        stop()
        return request.result().data.startswith(b"\x89PNG") and max(steps) == length


def ship_wheel(folder):
    """Ship a copy of the tree as docs/deploy.md says. It notes each process that imports it."""
    source, shipped, pip = (
        folder / "source",
        folder / "ship",
        [sys.executable, "-m", "pip", "--quiet"],
    )
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info", "__pycache__"),
    )
    offline = ["--no-deps", "--no-index", "--no-cache-dir"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", "--wheel-dir", folder, source], check=True
    )
    subprocess.run(
        [*pip, "install", *offline, "--no-compile", "--target", shipped, *folder.glob("*.whl")],
        check=True,
    )
    with (shipped / "quadtone/workers/__init__.py").open("a") as file:
        file.write("\nimport os\n")
        file.write(f"open({str(folder / 'pid-')!r} + str(os.getpid()), 'w').close()\n")
    return shipped


def done_rows(out):
    manifest = out / "manifest.jsonl"
    lines = manifest.read_text().split("\n")[:-1] if manifest.exists() else []
    return {
        record["number"]: record for record in map(json.loads, lines) if record["status"] == "done"
    }


def stop_and_resume_a_batch(cluster, folder):
    prompts, out = folder / "prompts.csv", folder / "out"
    prompts.write_text(
        "prompt,steps\n" + f"{PROMPT},2\n" * 6 + f"{PROMPT},{MANY_STEPS}\n" + f"{PROMPT},2\n" * 5
    )
    command = "quadtone", "batch", prompts, "--out", out, "--model", MODEL, "--device", "cpu"
    cluster.submit("batch", *command)
    cluster.wait(lambda: len(done_rows(out)) >= 3, "batch")
    assert cluster.held_by("batch")
    cluster.stop("batch")
    cluster.wait(lambda: not cluster.held_by("batch"))
    first = done_rows(out)
    written = {
        name: (out / name).stat().st_mtime_ns
        for record in first.values()
        for name in record["files"]
    }
    assert cluster.status("batch") == "STOPPED"
    assert 3 <= len(first) < 12

    cluster.submit("resumed", *command)
    cluster.wait(lambda: cluster.status("resumed") == "SUCCEEDED", "resumed")
    assert f"{len(first)} already done, {12 - len(first)} to do" in cluster.job_log("resumed")
    assert len(done_rows(out)) == len(list(out.glob("*.png"))) == 12
    assert {name: (out / name).stat().st_mtime_ns for name in written} == written
    return out / "000001.png", done_rows(out)[1]["seed"]


def test_an_installed_batch_and_a_shipped_server_share_a_cluster_and_leave_nothing(tmp_path):
    port, ready_port = free_port(), free_port()
    with ray_cluster() as cluster, Client(f"127.0.0.1:{port}") as client:
        cluster.start(
            "head", cluster.head_command({"num-cpus": 2, "object-store-memory": 128 << 20}).split()
        )
        options = "--working-dir", ship_wheel(tmp_path)
        options += (
            "--runtime-env-json",
            json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "630"}}),
        )
        cluster.wait(lambda: http_status(cluster.agent_port, "/api/healthz") == 200)
        cluster.wait(lambda: http_status(cluster.dashboard_port, "/api/jobs/") == 401)

        serve = "serve", f"first={MODEL}", "second=demo-dense", "--device", "cpu"
        serve += "--port", port, "--metrics-port", ready_port
        cluster.submit("served", "python", "bin/quadtone", *serve, options=options)
        wait_until_serving(cluster, ready_port, "served")
        workers = [psutil.Process(worker.pid) for worker in client.info().workers]
        assert [(tmp_path / f"pid-{worker.pid}").exists() for worker in workers] == [True] * 3

        picture, seed = stop_and_resume_a_batch(cluster, tmp_path)
        as_batch = {"seed": seed, "steps": 2, "embed_prompt": True}
        assert client.generate(PROMPT, model="second", **as_batch).data != picture.read_bytes()
        assert client.generate(PROMPT, **as_batch).data == picture.read_bytes()
        assert alive(workers) == workers

        assert finishes_despite(client, lambda: cluster.job("stop", "--no-wait", "served"))
        cluster.wait(lambda: cluster.status("served") == "STOPPED")
        assert "Draining" in cluster.job_log("served")
        cluster.wait(
            lambda: (
                not alive(workers) and not any(map(cluster.held_by, ("served", "batch", "resumed")))
            )
        )
        assert http_status(ready_port, "/ready") is None


def test_the_charts_cpu_demo_runs_on_nodes_shaped_like_its_pods(collector):
    patient = {"heartbeat_timeout": 60, "drain_timeout": 300}  # test machines are busy
    tracing = [
        {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": collector.url},
        {"name": "OTEL_EXPORTER_OTLP_HEADERS", "value": "api-key=made-up-secret"},
    ]
    release, port, ready_port = (
        Release("cpu-demo", config={"model": MODEL} | patient, env=tracing),
        free_port(),
        free_port(),
    )
    pod, [group] = container(release.head), release.workers

    def environment(group):
        return {
            name: value for name, value in plain_environment(group).items() if name != "HF_HOME"
        }

    with ray_cluster() as cluster, Client(f"127.0.0.1:{port}", token="heron") as client:
        # Only what a pod would have to itself is changed: its addresses and its folders.
        addresses = {
            "host": "127.0.0.1",
            "port": port,
            "metrics_port": ready_port,
            "http_port": free_port(),
            "state_dir": str(cluster.folder / "state"),
        }
        (cluster.folder / "config.yaml").write_text(
            yaml.dump(yaml.safe_load(release.files["config.yaml"]) | addresses)
        )
        script = pod["args"][0].replace("/etc/quadtone", str(cluster.folder))
        given = {
            "KUBERAY_GEN_RAY_START_CMD": cluster.head_command(release.head["rayStartParams"]),
            "QUADTONE_TOKEN": "heron",
        }
        head = cluster.start("head", [*pod["command"], script], environment(release.head) | given)

        cluster.wait(
            lambda: http_status(cluster.agent_port, pod["livenessProbe"]["httpGet"]["path"]) == 200
        )
        cluster.wait(
            lambda: http_status(ready_port, pod["readinessProbe"]["httpGet"]["path"]) == 503
        )
        worker = cluster.start_worker(group["rayStartParams"], environment(group))
        wait_until_serving(cluster, ready_port)

        ranks = client.info().workers
        assert [rank.stage for rank in ranks] == ["encode", "denoise", "denoise", "decode"]
        assert {rank.pid for rank in ranks} <= {
            child.pid for child in worker.children(recursive=True)
        }
        with (
            Client(f"127.0.0.1:{port}", token="wrong") as stranger,
            pytest.raises(RequestError, match="token"),
        ):
            stranger.info()
        for page in ("/api/v0/actors?detail=1", "/api/v0/runtime_envs?detail=1", "/api/jobs/"):
            assert "made-up-secret" not in json.dumps(cluster.get(page))

        # An upgrade or an uninstall signals every pod at once.
        assert finishes_despite(client, lambda: (worker.terminate(), head.terminate()), length=30)
        assert head.wait(PATIENCE) == 0, cluster.log("head")
        until(lambda: worker.poll() is not None, PATIENCE)

        [request] = collector.named("request")
        [output] = collector.children(request)
        assert [span.name for span in collector.children(output)] == OUTPUT_PARTS
        assert {span.trace_id for span in collector.spans} == {request.trace_id}
        assert collector.headers["api-key"] == "made-up-secret"
        for log in (cluster.folder / "head.log", *cluster.folder.glob("session_latest/logs/*.*")):
            assert b"made-up-secret" not in log.read_bytes(), log
