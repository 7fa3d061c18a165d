"""How many threads a worker takes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from quadtone.cluster import cores

# The middle process stands for the raylet, and gives its child OMP_NUM_THREADS=1 as Ray does.
WORKER = (
    "import os; os.environ['OMP_NUM_THREADS'] = '1'; from quadtone.cluster import cores; "
    "cores.usable_cores = cores.psutil.cpu_count = lambda **_: 16; print(cores.rank_threads(8, 2))"
)
RAYLET = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WORKER!r}], check=True)"


@pytest.mark.parametrize(("asked", "threads"), [(None, 4), ("1", 1), ("6,2", 6), ("many", 4)])
def test_omp_num_threads_is_honoured_only_when_the_user_set_it(asked, threads):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if asked:
        environment["OMP_NUM_THREADS"] = asked
    assert int(subprocess.check_output([sys.executable, "-c", RAYLET], env=environment)) == threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_quota_counts(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(("policy", "spins"), [(None, str(cores.SPINS)), ("ACTIVE", "30000000000")])
def test_torchs_threads_spin_briefly_unless_the_user_says_otherwise(policy, spins):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))
    }
    environment["OMP_DISPLAY_ENV"] = "verbose"
    if policy:
        environment["OMP_WAIT_POLICY"] = policy
    code = "from quadtone.cluster import cores, worker; cores.limit_spinning(); import torch"
    shown = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr


@pytest.mark.parametrize(
    ("before", "after"), [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)]
)
def test_new_threads_get_batch_scheduling_unless_the_user_chose_a_policy(before, after):
    def policy_of_a_new_thread():
        os.sched_setscheduler(0, before, os.sched_param(0))
        cores.use_batch_scheduling()
        with ThreadPoolExecutor(1) as new_thread:
            return new_thread.submit(os.sched_getscheduler, 0).result()

    with ThreadPoolExecutor(1) as model_thread:
        assert model_thread.submit(policy_of_a_new_thread).result() == after
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
