"""Prometheus metrics, and the HTTP port that serves them."""

import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .topology import Topology

BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600, 1800)


class Metrics(Collector):
    def __init__(self) -> None:
        self.topology = Topology()
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ours: dict[str, Any] = {"namespace": "quadtone", "registry": self.registry}
        self.ready = Gauge("ready", "1 when every stage has a replica that is warmed up", **ours)
        self.queue_depth = Gauge("queue_depth", "Outputs waiting to enter the pipeline", **ours)
        self.running = Gauge("running", "Outputs in the pipeline", **ours)
        self.requests = Counter("requests", "Requests that have ended", ["code"], **ours)
        self.latency = Histogram(
            "stage_seconds", "Time in a stage, for each output", ["stage"], buckets=BUCKETS, **ours
        )
        self.busy = Counter("stage_busy_seconds", "Time that replicas have worked", ["stage"], **ours)
        self.steps = Counter("steps", "Denoising steps", **ours)
        self.step_rate = Gauge("steps_per_second", "Speed of the last denoising step", **ours)

    def collect(self) -> Iterable[Metric]:
        labels = ["stage", "replica", "rank"]
        memory = GaugeMetricFamily("quadtone_worker_memory_bytes", "GPU memory, or resident memory", labels=labels)
        for replica in self.topology.replicas:
            for worker in replica.workers:
                memory.add_metric([worker.stage, str(worker.replica), str(worker.rank)], worker.memory_bytes)
        restarts = CounterMetricFamily("quadtone_restarts", "Replacements", labels=["part"])
        for part, count in self.topology.restarts.items():
            restarts.add_metric([part], count)
        return memory, restarts

    def serve(self, host: str, port: int, is_ready: Callable[[], bool]) -> WSGIServer:
        """/metrics, and /ready for probes that cannot speak TLS."""
        metrics = make_wsgi_app(self.registry)

        def application(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
            if environ["PATH_INFO"] != "/ready":
                return metrics(environ, start_response)
            start_response("200 OK" if is_ready() else "503 Service Unavailable", [("Content-Length", "0")])
            return []

        server = make_server(host, port, application, _Server6 if ":" in host else _Server, _Quiet)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def server_bind(self) -> None:
        # The base class asks DNS for this host's name.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = str(self.server_address[0]), self.server_address[1]
        self.setup_environ()


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass
