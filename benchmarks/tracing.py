"""What tracing adds to a request, when it is on and when it is off.

python benchmarks/tracing.py [--rounds N]

Three gateways, each in its own process, take requests in turn. Their stages do no work. One sends
every span to a receiver in this process. Two have tracing off, so their difference is the noise.
"""

import argparse
import asyncio
import logging
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection

from sleeping_stage import MODEL, Costs, SleepingStage
from timing import interleave, markdown

from quadtone.api.catalog import Catalog, ServedModel
from quadtone.api.config import load_config
from quadtone.api.options import STAGES
from quadtone.client import Client
from quadtone.gateway.credentials import Credentials
from quadtone.gateway.server import GatewayServer
from quadtone.gateway.topology import Replica, Topology
from quadtone.gateway.tracing.spans import child_span
from quadtone.gateway.variables import replace_gateway_variables
from quadtone.workers.rpc.residency import Residency
from quadtone.workers.rpc.runner import Runner
from quadtone.workers.rpc.server import StageServer

SECRET = "between-stages"
WARM_UP_REQUESTS = 20


@dataclass(frozen=True)
class Report:
    """What a gateway's process says once it has stopped."""

    cpu_seconds: float  # of all its threads, from the end of the warm-up until its spans were sent
    opentelemetry_modules: int


async def start_stage(stage: str, model: ServedModel) -> tuple[StageServer, Replica]:
    residency = Residency(lambda spec, on_load: SleepingStage(stage, Costs()))
    residency.start_with(model.spec(stage))
    server = StageServer(Runner(stage, residency, None), SECRET, ThreadPoolExecutor(1))
    address = await server.start("127.0.0.1")
    return server, Replica(stage, address)


async def serve(pipe: Connection) -> None:
    """Send the port, and then count CPU time between the parent's two messages."""
    config = load_config(port=0, device="cpu")
    model = ServedModel.alone(MODEL, config.model_options())
    stages = [await start_stage(stage, model) for stage in STAGES]
    gateway = GatewayServer(config, Catalog((model,)), Credentials(), SECRET, logging.WARNING)
    port = await gateway.start(config.port)
    await gateway.update(Topology(tuple(replica for _, replica in stages)))
    pipe.send(port)

    await asyncio.to_thread(pipe.recv)
    cpu_before = time.process_time()
    await asyncio.to_thread(pipe.recv)
    await gateway.drain(0)
    modules = [name for name in sys.modules if name.startswith("opentelemetry")]
    pipe.send(Report(time.process_time() - cpu_before, len(modules)))


def run_gateway(variables: Mapping[str, str], pipe: Connection) -> None:
    replace_gateway_variables(variables)
    asyncio.run(serve(pipe))


@contextmanager
def gateway_process(variables: Mapping[str, str]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_gateway, args=(variables, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


@contextmanager
def receiver(exports: list[bytes]) -> Iterator[str]:
    """Yield the URL of an OTLP receiver, which adds each export to the list."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def count_spans(exports: list[bytes]) -> int:
    # Imported here, because the gateways' processes import this file too.
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    count = 0
    for export in exports:
        for group in ExportTraceServiceRequest.FromString(export).resource_spans:
            count += sum(len(scope.spans) for scope in group.scope_spans)
    return count


def seconds_of_unrecorded_span() -> float:
    """What stands in a span's place while tracing is off."""

    def enter_and_leave() -> None:
        with child_span("stage", {"quadtone.run": 1}):
            pass

    times = interleave({"span": enter_and_leave}, rounds=20, calls=1000)
    return statistics.median(times["span"])


def measure(rounds: int, url: str) -> tuple[dict[str, list[float]], dict[str, Report]]:
    """Return the seconds of each gateway's requests, and its report."""
    variables = {"off": {}, "off again": {}, "on": {"OTEL_EXPORTER_OTLP_ENDPOINT": url}}
    with ExitStack() as stack:
        pipes = {}
        requests = {}
        for name in variables:
            pipes[name] = stack.enter_context(gateway_process(variables[name]))
            client = stack.enter_context(Client(f"127.0.0.1:{pipes[name].recv()}"))
            requests[name] = partial(client.generate, "a red circle on black")
        interleave(requests, WARM_UP_REQUESTS - 1)  # it adds a round of its own

        for pipe in pipes.values():
            pipe.send("start")
        seconds = interleave(requests, rounds)
        reports = {}
        for name, pipe in pipes.items():
            pipe.send("stop")
            reports[name] = pipe.recv()
    return seconds, reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    rounds = parser.parse_args().rounds

    exports: list[bytes] = []
    with receiver(exports) as url:
        seconds, reports = measure(rounds, url)

    rows = []
    for name, report in reports.items():
        added = [ours - off for ours, off in zip(seconds[name], seconds["off"], strict=True)]
        cpu_seconds = report.cpu_seconds / (rounds + 1)
        rows.append(
            {
                "Tracing": name,
                "Median request, ms": f"{statistics.median(seconds[name]) * 1e3:.2f}",
                "Median added, ms": f"{statistics.median(added) * 1e3:.2f}",
                "CPU time with export, ms": f"{cpu_seconds * 1e3:.2f}",
                "OpenTelemetry modules": report.opentelemetry_modules,
            }
        )
    print(markdown(rows))

    spans = count_spans(exports) / (WARM_UP_REQUESTS + rounds + 1)
    unrecorded = spans * seconds_of_unrecorded_span()
    print(f"On, the receiver got {spans:g} spans for each request.")
    print(f"Off, as many unrecorded spans take {unrecorded * 1e3:.3f} ms.")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
