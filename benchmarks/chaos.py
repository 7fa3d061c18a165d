"""Kills and freezes each kind of actor in turn, under load, and checks that no request is lost or changed.

python benchmarks/chaos.py [--faults 20] [--model demo]
"""

import argparse
import itertools
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from quadtone.client import Client, RequestError

if TYPE_CHECKING:
    from quadtone.cluster.deployment import Deployment

VICTIMS = ("denoise 1", "gateway", "encode 0", "denoise 0", "controller", "decode 0")
SEEDS = range(6)
CLIENTS = 3
GIVE_UP = 300  # seconds for one recovery


@dataclass(frozen=True)
class Recovery:
    victim: str
    fault: str
    seconds: float  # from the signal until everything is replaced and a new request has been answered
    requests: int  # answered so far


def schedule() -> Iterator[tuple[str, str]]:
    """Every victim meets both faults in each twelve."""
    for round_ in itertools.count():
        for index, victim in enumerate(VICTIMS):
            yield victim, ("kill", "freeze")[(round_ + index // 3) % 2]


def disturb(deployment: "Deployment", faults: Iterable[tuple[str, str]]) -> Iterator[Recovery]:
    """Raises if a request fails or gives other bytes than it did undisturbed."""
    done, answered = threading.Event(), list[int]()
    with Client(deployment.address) as client, ThreadPoolExecutor(CLIENTS) as pool:

        def generate(seed: int) -> bytes:
            return client.generate("a red circle on black", seed=seed, timeout=GIVE_UP).data

        def load(first: int) -> None:
            for seed in itertools.islice(itertools.cycle(SEEDS), first, None):
                if done.is_set():
                    return
                if generate(seed) != expected[seed]:
                    raise AssertionError(f"seed {seed} gave other bytes")
                answered.append(seed)

        expected = {seed: generate(seed) for seed in SEEDS}
        loads = [pool.submit(load, first) for first in range(CLIENTS)]
        try:
            for victim, fault in faults:
                # Requests that met the last fault finish first: one that meets `max_tries` is meant to fail.
                settled = len(answered) + 2 * CLIENTS
                while len(answered) < settled and not any(one.done() for one in loads):
                    time.sleep(0.05)
                process, start = psutil.Process(_pid(deployment, client, victim)), time.monotonic()
                process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                _wait_until_replaced(deployment, client, victim, process)
                if generate(0) != expected[0]:
                    raise AssertionError(f"other bytes after {victim} was replaced")
                yield Recovery(victim, fault, time.monotonic() - start, len(answered))
        finally:
            done.set()
        for one in loads:
            one.result()


def _pid(deployment: "Deployment", client: Client, victim: str) -> int:
    import ray

    if victim in ("gateway", "controller"):
        return ray.get(getattr(deployment, victim).__ray_call__.remote(lambda actor: os.getpid()))
    return next(worker.pid for worker in client.info().workers if f"{worker.stage} {worker.rank}" == victim)


def _wait_until_replaced(deployment: "Deployment", client: Client, victim: str, process: psutil.Process) -> None:
    part = victim.split()[0]
    before, deadline = deployment.topology.restarts.get(part, 0), time.monotonic() + GIVE_UP
    while time.monotonic() < deadline:
        deployment.check()
        topology = deployment.topology
        if topology.restarts.get(part, 0) > before and topology.complete and not _exists(process):
            with suppress(RequestError):
                if client.info(timeout=5).ready:
                    return
        time.sleep(0.1)
    raise AssertionError(f"{victim} was not replaced: {deployment.topology.notices}")


def _exists(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    from quadtone.api.config import load_config
    from quadtone.cluster.launch import check_model, launch
    from quadtone.gateway.credentials import Credentials

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--model", default="demo")
    arguments = parser.parse_args()
    config = load_config(model=arguments.model, tp=2, port=0)
    with launch(config, check_model(config), Credentials()) as deployment:
        deployment.wait_ready()
        for one in disturb(deployment, itertools.islice(schedule(), arguments.faults)):
            print(f"{one.fault:6} {one.victim:10} {one.seconds:5.1f} s  {one.requests} requests so far", flush=True)
    print("No request was lost or changed.")


if __name__ == "__main__":
    main()
