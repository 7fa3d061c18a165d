"""Prometheus metrics."""

from collections.abc import Callable, Iterable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_asgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from .status import Status

NAMESPACE = "quadtone"
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600, 1800)


class Metrics(Collector):
    """One gateway's counters, and the gauges that it reads from its status."""

    def __init__(self, status: Status) -> None:
        self.registry = CollectorRegistry()
        self._status = status

        self.ready = self._gauge("ready", "1 while gRPC's health is SERVING")
        self.queue_depth = self._gauge("queue_depth", "Outputs that have yet to get a denoiser")
        self.running = self._gauge("running", "Outputs that have had a denoiser")
        self.paused = self._gauge("paused", "Running outputs that are paused")
        self.jobs = self._gauge("jobs", "Jobs that have not ended")
        self.disk_full = self._gauge("disk_full", "1 while new jobs cannot be stored")
        self.results_down = self._gauge("results_down", "1 while --results cannot be written")
        self.keys_broken = self._gauge("keys_file_broken", "1 while the keys cannot be read")
        self.config_rejected = self._gauge(
            "config_rejected", "1 while an edit of the config is not applied"
        )
        self.step_rate = self._gauge("steps_per_second", "Speed of the last denoising step")

        self._requests = self._counter(
            "requests", "Requests that have ended, by gRPC status", ["model", "code"]
        )
        self._key_requests = self._counter(
            "key_requests", "Requests that have ended, by API key", ["key", "code"]
        )
        self.busy = self._counter("stage_busy_seconds", "Time that replicas have worked", ["stage"])
        self.steps = self._counter("steps", "Denoising steps", ["model"])
        self.callbacks = self._counter(
            "callback_tries", "Tries of callbacks, by the state that each led to", ["state"]
        )
        self.pauses = self._counter("pauses", "Times that a denoise was paused or moved")

        self.latency = self._histogram(
            "stage_seconds", "Time in a stage, for each output", ["stage", "model"]
        )
        self._queue_seconds = self._histogram(
            "queue_seconds", "Time that each output waited", ["model", "priority"]
        )
        self._request_seconds = self._histogram(
            "request_seconds", "Time from a request's arrival to each output", ["model", "priority"]
        )
        self._switches = self._counter(
            "model_switches",
            "Times that a replica took a model from host memory or from files",
            ["model", "stage", "source"],
        )
        self._switch_seconds = self._histogram(
            "model_switch_seconds", "Time that each switch took", ["stage", "source"]
        )
        self.registry.register(self)

    def count_request(self, model: str, key: str, code: str) -> None:
        self._requests.labels(model, code).inc()
        self._key_requests.labels(key, code).inc()

    def observe_switch(self, model: str, stage: str, source: str, seconds: float) -> None:
        self._switches.labels(model, stage, source).inc()
        self._switch_seconds.labels(stage, source).observe(seconds)

    def observe(self, model: str, priority: str, waited: float, total: float) -> None:
        """Record the times of a finished output."""
        self._queue_seconds.labels(model, priority).observe(waited)
        self._request_seconds.labels(model, priority).observe(total)

    def collect(self) -> Iterable[Metric]:
        return [self._worker_memory(), self._restarts(), self._replica_counts(), *self._models()]

    def app(self, is_ready: Callable[[], bool]) -> Router:
        """Serves the metrics, and /ready for probes that cannot speak TLS."""

        def ready(request: Request) -> Response:
            return Response(status_code=200 if is_ready() else 503)

        return Router([Route("/ready", ready)], default=make_asgi_app(self.registry))

    def _worker_memory(self) -> Metric:
        memory = GaugeMetricFamily(
            f"{NAMESPACE}_worker_memory_bytes",
            "Reserved GPU memory, or resident memory on a CPU",
            labels=["stage", "replica", "rank"],
        )
        for replica in self._status.topology.replicas:
            for worker in replica.workers:
                labels = [worker.stage, str(worker.replica), str(worker.rank)]
                memory.add_metric(labels, worker.memory_bytes)
        return memory

    def _restarts(self) -> Metric:
        restarts = CounterMetricFamily(
            f"{NAMESPACE}_restarts",
            "Replacements of a replica, the gateway or the controller",
            labels=["part"],
        )
        for part, count in self._status.topology.restarts.items():
            restarts.add_metric([part], count)
        return restarts

    def _replica_counts(self) -> Metric:
        counts = GaugeMetricFamily(
            f"{NAMESPACE}_replicas",
            "Replicas of each pool that are desired, serving or busy",
            labels=["stage", "state"],
        )
        staying = [replica for replica in self._status.replicas() if not replica.leaving]
        for pool in self._status.pools:
            states = [replica.state for replica in staying if replica.pool == pool]
            busy = sum(state in ("busy", "switching", "stopping") for state in states)
            counts.add_metric([pool, "desired"], self._status.topology.desired.get(pool, 0))
            counts.add_metric([pool, "serving"], busy + states.count("idle"))
            counts.add_metric([pool, "busy"], busy)
        return counts

    def _models(self) -> list[Metric]:
        def family(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"{NAMESPACE}_model_{name}", meaning, labels=["model"])

        queue_depth = family("queue_depth", "Outputs that have yet to get a denoiser")
        replicas = family("replicas", "Denoisers that run the model")
        failed = family("failed", "1 from a failed load until the model loads")
        for row in self._status.model_states():
            queue_depth.add_metric([row.name], row.queued)
            replicas.add_metric([row.name], row.replicas)
            failed.add_metric([row.name], row.state == "failed")
        return [queue_depth, replicas, failed]

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace=NAMESPACE, registry=self.registry)

    def _counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, meaning, labels, namespace=NAMESPACE, registry=self.registry)

    def _histogram(self, name: str, meaning: str, labels: Sequence[str]) -> Histogram:
        return Histogram(
            name, meaning, labels, namespace=NAMESPACE, registry=self.registry, buckets=BUCKETS
        )
