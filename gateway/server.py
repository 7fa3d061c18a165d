"""Starts and stops the gateway: the service, its stored jobs, and its gRPC and HTTP ports."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..api.catalog import Catalog, ServedModel
from ..api.config import Config, ConfigError
from ..api.logs import configure_logs
from ..protos.transport import SERVER_OPTIONS, RequireToken, address, listen
from .admin import Admin
from .connections import FIRST_REQUEST_SECONDS, KEEP_ALIVE_SECONDS
from .controller_link import ControllerClient, ControllerLink
from .credentials import Credentials
from .grpc_api import SERVICE, GrpcApi
from .http_server import HttpServer
from .jobs.queue import Jobs
from .jobs.store import JobStore
from .loras.manager import LoraManager
from .service import Service
from .topology import Readiness, Topology
from .tracing.startup import open_tracer

log = logging.getLogger(__name__)

OPTIONS = [
    *SERVER_OPTIONS,
    # Turning the probe off fixes the flow-control window. A call whose request we have not begun to
    # read can then send 64 KiB of it, and not megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.server_handshake_timeout_ms", int(FIRST_REQUEST_SECONDS * 1000)),
    ("grpc.max_connection_idle_ms", KEEP_ALIVE_SECONDS * 1000),
]
# A client of a draining gateway is soon told to reconnect, which may take it to another gateway.
SHORT_CONNECTIONS = [("grpc.max_connection_age_ms", 1000)]
REBIND_TRIES = 100
# After a drain's last job has ended, its watchers have this long to fetch the result.
LAST_FETCH_SECONDS = 2.0
DRAIN_POLL_SECONDS = 0.05


def check_ports(config: Config) -> None:
    """Raise ConfigError if the gateway could not listen on one of its ports."""
    for port in (config.port, config.metrics_port, config.http_port):
        if not port:
            continue
        try:
            listen(config.host, port).close()
        except OSError as error:
            reason = str(error)
            if error.errno and error.errno > 0:
                reason = os.strerror(error.errno)
            raise ConfigError(f"cannot listen on {address(config.host, port)}: {reason}") from None


class GatewayServer:
    """The service with its transports.

    With a `controller`, it fetches the topology by itself. Without one, its owner calls `update`.
    """

    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        credentials: Credentials,
        secret: str,
        log_level: int,
        controller: ControllerClient | None = None,
    ) -> None:
        configure_logs(log_level)
        self._config = config
        self._credentials = credentials
        self.service = Service(config, catalog, secret, credentials)
        self._link: ControllerLink | None = None
        if controller is not None:
            self._link = ControllerLink(controller, self._readiness, self.update)
        self._link_task: asyncio.Task[None] | None = None
        self._upkeep_task: asyncio.Task[None] | None = None
        self._reported_catalog = self.service.models.catalog
        self._admin = Admin(self.service, self._link)
        self._loras = LoraManager(self.service)
        self._health = health.aio.HealthServicer()

    async def start(self, port: int) -> int:
        """Open the ports, and return the gRPC port's number.

        A start that fails leaves nothing open, and may be tried again.
        """
        async with AsyncExitStack() as stack:
            self.service.tracer = open_tracer(self._config.log_prompts)
            stack.push_async_callback(self.service.tracer.close)
            await self._open_state(stack)
            await self._publish_health()
            self._grpc, self._port = await self._serve_grpc(port)
            stack.push_async_callback(self._grpc.stop, 1)
            self._serve_http(stack)
            self._upkeep_task = asyncio.create_task(self.service.upkeep.run())
            stack.callback(self._upkeep_task.cancel)
            stack.push_async_callback(self.service.changes.close)
            if self._link is not None:
                self._link_task = asyncio.create_task(self._link.run())
                stack.callback(self._link_task.cancel)
            self._resources = stack.pop_all()
        return self._port

    async def check(self) -> Catalog | None:
        """Return the catalog, if it has changed since the last call.

        Raises the error, if any, that has stopped the gateway's work in the background.
        """
        for task in (self._link_task, self._upkeep_task):
            if task is not None and task.done() and not task.cancelled():
                task.result()
        catalog = self.service.models.catalog
        if catalog is self._reported_catalog:
            return None
        self._reported_catalog = catalog
        return catalog

    async def configure(self, models: Sequence[ServedModel]) -> None:
        """Begin to change to these models. The old ones serve until all new ones are warm."""
        self.service.changes.start(models)

    async def reject_config(self, reason: str) -> None:
        """Show why an edit was not applied, until the next `configure`."""
        self.service.changes.reject(reason)

    async def update(self, topology: Topology) -> Readiness:
        """Apply a topology, and return the gateway's readiness with it."""
        await self.service.update(topology)
        await self._publish_health()
        return self._readiness()

    async def drain(self, timeout: float) -> list[str]:
        """Refuse new requests, give the accepted ones time to finish, and close the ports.

        Waiting jobs are run too, unless the next server will find them. Returns the ids of the
        jobs that have not ended.
        """
        self.service.draining = True
        await self._publish_health()
        if not timeout or self._is_drained():
            await self._resources.aclose()
            return self.jobs.unended_ids
        # gRPC sends GOAWAY only when it stops, which also closes its port. A second server takes
        # the port over, so that health checks, `status` and jobs' results are still answered.
        # A call that arrives just as the first stops may never reach us. It waits out the drain.
        first_server_stopped = asyncio.create_task(self._grpc.stop(timeout))
        had_jobs = self.service.quotas.open_jobs > 0
        await self._serve_while_draining()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._is_drained():  # noqa: ASYNC110 (two counts, with no common event)
                    await asyncio.sleep(DRAIN_POLL_SECONDS)
        if had_jobs:
            await asyncio.sleep(LAST_FETCH_SECONDS)
        await self._resources.aclose()
        await first_server_stopped
        return self.jobs.unended_ids

    async def set_cut_off(self, is_cut_off: bool) -> None:
        """Say whether the gateway has lost its cluster. While it has, every health check fails."""
        self.service.is_cut_off = is_cut_off
        await self._publish_health()

    def _is_drained(self) -> bool:
        quotas = self.service.quotas
        if quotas.active or self.jobs.is_delivering:
            return False
        if self._config.state_outlives_server:
            return True
        return quotas.open_jobs == 0 and not self.jobs.has_pending_callbacks

    def _readiness(self) -> Readiness:
        fleet = self.service.fleet
        return Readiness(
            serving=fleet.ready,
            warm=fleet.warm,
            warm_up_failure=fleet.warm_up_failure,
            released=fleet.released,
            demand=self.service.scheduler.demand,
        )

    async def _open_state(self, stack: AsyncExitStack) -> None:
        """Open the stored adapters and jobs."""
        folder = self._config.state_dir
        if folder is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quadtone-")))
        self.service.loras.open(folder)
        self.service.loras.check_models(self.service.models.catalog.models)
        store = await asyncio.to_thread(JobStore, folder)  # it locks the folder
        self.service.loras.follow_models(self.service.models.catalog.models)
        self.jobs = Jobs(self.service, store, self._config, self._credentials.callbacks)
        stack.push_async_callback(self.jobs.close)
        # Only now have the stored jobs claimed the versions of adapters and models that they need.
        self.service.loras.sweep()
        self.service.models.forget_unused()

    def _serve_http(self, stack: AsyncExitStack) -> None:
        """Serve the metrics and the HTTP API, on those ports that the config gives."""
        config = self._config
        service = self.service
        max_connections = service.calls.max_connections
        if config.metrics_port:
            metrics = service.metrics.app(lambda: service.takes_traffic)
            server = HttpServer(metrics, config.host, config.metrics_port, max_connections)
            stack.push_async_callback(server.stop)
        if config.http_port:
            from .http.app import make_app  # FastAPI takes half a second to import
            from .http.origin import KeepOrigin

            app = make_app(service, self.jobs, self._loras, self._credentials, config, self._port)
            api = KeepOrigin(app, service.tracer, self._credentials)
            tls = self._credentials.tls
            server = HttpServer(api, config.host, config.http_port, max_connections, tls)
            stack.push_async_callback(server.stop)

    async def _serve_while_draining(self) -> None:
        """Start a second gRPC server on the port, as soon as the first has let go of it."""
        for _ in range(REBIND_TRIES):
            await asyncio.sleep(0.01)
            with suppress(OSError, RuntimeError):
                # Try the port first, because gRPC would log its own failure to bind.
                listen(self._config.host, self._port).close()
                server, _ = await self._serve_grpc(self._port, SHORT_CONNECTIONS)
                self._resources.push_async_callback(server.stop, 1)
                return
        log.warning("the gRPC port could not be kept open for the drain")

    async def _serve_grpc(
        self, port: int, options: Sequence[tuple[str, int]] = ()
    ) -> tuple[grpc.aio.Server, int]:
        config = self._config
        credentials = self._credentials
        api = GrpcApi(
            self.service, self.jobs, self._admin, self._loras, credentials, config.send_timeout
        )
        cap = ("grpc.max_allowed_incoming_connections", self.service.calls.max_connections)
        server = grpc.aio.server(
            handlers=[api.handler()],
            interceptors=[RequireToken(credentials.identify)],
            options=[*OPTIONS, cap, *options],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        service_names = (SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(service_names, server)
        if credentials.tls:
            tls = grpc.ssl_server_credentials([credentials.tls])
            port = server.add_secure_port(address(config.host, port), tls)
        else:
            port = server.add_insecure_port(address(config.host, port))
        await server.start()
        return server, port

    async def _publish_health(self) -> None:
        status = health_pb2.HealthCheckResponse.NOT_SERVING
        if self.service.ready:
            status = health_pb2.HealthCheckResponse.SERVING
        for service_name in ("", SERVICE.full_name):
            await self._health.set(service_name, status)
