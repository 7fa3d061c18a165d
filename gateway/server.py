"""The gateway's ports: TLS, the token, health, reflection and metrics."""

import asyncio
import os
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..api.config import Config, ConfigError
from ..api.logs import configure_logs
from ..api.model_info import ModelInfo
from ..protos.transport import SERVER_OPTIONS, RequireToken, address, listen
from ..protos.v1 import api_pb2, api_pb2_grpc
from .credentials import Credentials
from .grpc_api import GrpcApi
from .http_server import HttpServer
from .service import Service
from .topology import Readiness, Topology

SERVICE = api_pb2.DESCRIPTOR.services_by_name["QuadtoneService"].full_name


def check_ports(config: Config) -> None:
    for port in filter(None, (config.port, config.metrics_port)):
        try:
            listen(config.host, port).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise ConfigError(f"cannot listen on {address(config.host, port)}: {reason}") from None


class GatewayServer:
    """The service with its transports. On a cluster this is the gateway's actor."""

    def __init__(self, config: Config, model: ModelInfo, credentials: Credentials, secret: str, log_level: int) -> None:
        configure_logs(log_level)
        self._config, self._credentials = config, credentials
        self.service = Service(config, model, secret)
        self._http_servers: list[HttpServer] = []

    async def start(self, port: int) -> int:
        config, credentials = self._config, self._credentials
        guards = [RequireToken(credentials.token)] if credentials.token else []
        self._server = server = grpc.aio.server(interceptors=guards, options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        api_pb2_grpc.add_QuadtoneServiceServicer_to_server(GrpcApi(self.service, config.send_timeout), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        if credentials.tls:
            port = server.add_secure_port(address(config.host, port), grpc.ssl_server_credentials([credentials.tls]))
        else:
            port = server.add_insecure_port(address(config.host, port))
        if config.metrics_port:
            app = self.service.metrics.app(lambda: self.service.ready)
            self._http_servers.append(HttpServer(app, config.host, config.metrics_port))
        await self._publish_health()
        await server.start()
        return port

    async def update(self, topology: Topology) -> Readiness:
        self.service.metrics.topology = topology
        await self.service.router.update(topology)
        await self._publish_health()
        return self.service.router.readiness

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, and give those that were accepted time to finish."""
        self.service.draining = True
        await self._publish_health()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.service.idle.wait(), timeout)
        await asyncio.gather(self._server.stop(1), *(server.stop() for server in self._http_servers))

    async def _publish_health(self) -> None:
        status = health_pb2.HealthCheckResponse.ServingStatus
        for service in ("", SERVICE):
            await self._health.set(service, status.SERVING if self.service.ready else status.NOT_SERVING)
