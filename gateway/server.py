"""The gateway's ports: TLS, the token, health, reflection and metrics. This class is the gateway's Ray actor."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..api.config import Config, ConfigError
from ..api.logs import configure_logs
from ..api.request import ModelInfo
from ..protos.transport import SERVER_OPTIONS, RequireToken, address, is_loopback, read_token
from ..protos.v1 import api_pb2, api_pb2_grpc
from .service import Gateway
from .topology import Readiness, Topology

SERVICE = api_pb2.DESCRIPTOR.services_by_name["QuadtoneService"].full_name


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)  # the key and the certificate chain

    @classmethod
    def read(cls, config: Config) -> Self:
        token = read_token(config.token_file)
        if not (token or is_loopback(config.host) or config.allow_unauthenticated):
            raise ConfigError(
                f"--host {config.host} lets anyone who can reach this machine use it. Give a token with --token-file "
                "or QUADTONE_TOKEN, or pass --allow-unauthenticated"
            )
        if config.tls_cert is None or config.tls_key is None:
            return cls(token)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key, password="")
        except OSError as error:
            raise ConfigError(
                f"{config.tls_cert} and {config.tls_key} are not a PEM certificate and its key: {error}"
            ) from None
        return cls(token, (config.tls_key.read_bytes(), config.tls_cert.read_bytes()))


def check_ports(config: Config) -> None:
    for port in filter(None, (config.port, config.metrics_port)):
        try:
            family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
            socket.create_server((config.host, port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise ConfigError(f"cannot listen on {address(config.host, port)}: {reason}") from None


class GatewayServer:
    def __init__(self, config: Config, model: ModelInfo, credentials: Credentials, secret: str, log_level: int) -> None:
        configure_logs(log_level)
        self._config, self._credentials = config, credentials
        self.gateway = Gateway(config, model, secret)
        self.gateway.metrics.ready.set_function(lambda: self.gateway.ready)

    async def start(self, port: int) -> int:
        config, credentials = self._config, self._credentials
        guards = [RequireToken(credentials.token)] if credentials.token else []
        self._server = server = grpc.aio.server(interceptors=guards, options=SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        api_pb2_grpc.add_QuadtoneServiceServicer_to_server(self.gateway, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        if credentials.tls:
            port = server.add_secure_port(address(config.host, port), grpc.ssl_server_credentials([credentials.tls]))
        else:
            port = server.add_insecure_port(address(config.host, port))
        if config.metrics_port:
            self.gateway.metrics.serve(config.host, config.metrics_port, lambda: self.gateway.ready)
        await self._publish_health()
        await server.start()
        return port

    async def update(self, topology: Topology) -> Readiness:
        self.gateway.metrics.topology = topology
        await self.gateway.router.update(topology)
        await self._publish_health()
        return self.gateway.router.readiness

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, and give those that were accepted time to finish."""
        self.gateway.draining = True
        await self._publish_health()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.gateway.idle.wait(), timeout)
        await self._server.stop(1)

    async def _publish_health(self) -> None:
        status = health_pb2.HealthCheckResponse.ServingStatus
        for service in ("", SERVICE):
            await self._health.set(service, status.SERVING if self.gateway.ready else status.NOT_SERVING)
