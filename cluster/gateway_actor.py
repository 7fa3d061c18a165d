"""The gateway as a Ray actor, which reaches the controller through Ray's calls."""

import asyncio
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from ray.actor import ActorHandle
from ray.exceptions import OutOfMemoryError, RayActorError

from ..api.catalog import Catalog, ServedModel
from ..api.config import Config
from ..gateway.controller_link import ControllerLost
from ..gateway.credentials import Credentials
from ..gateway.server import GatewayServer
from ..gateway.topology import Readiness, Topology
from ..gateway.variables import replace_gateway_variables
from .liveness import POLL_SECONDS, RayProbe

T = TypeVar("T")

# The ways in which a call finds an actor dead or frozen. OutOfMemoryError means that Ray's memory
# monitor has killed it.
ACTOR_LOST = (RayActorError, OutOfMemoryError, TimeoutError)
# Beyond `heartbeat_timeout`, the controller may be absent for this long before health checks fail.
CONTROLLER_GRACE_SECONDS = 60


class RayControllerClient:
    """The gateway's `ControllerClient` on Ray. `actor` changes when the controller is replaced."""

    def __init__(self, actor: ActorHandle, timeout: float) -> None:
        self.actor = actor
        self._timeout = timeout
        self._answered_at = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether no controller has answered for longer than its replacement should take."""
        return time.monotonic() - self._answered_at > self._timeout + CONTROLLER_GRACE_SECONDS

    async def sync(self, readiness: Readiness) -> Topology:
        return await self._wait_for(self.actor.sync.remote(readiness))

    async def scale(self, replicas: Mapping[str, int]) -> str | None:
        return await self._wait_for(self.actor.scale.remote(replicas))

    async def _wait_for(self, reply: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._timeout):
                answer = await reply
        except ACTOR_LOST as error:
            raise ControllerLost from error
        self._answered_at = time.monotonic()
        return answer


class GatewayActor(GatewayServer):
    """A gateway that follows a controller's actor."""

    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        credentials: Credentials,
        secret: str,
        log_level: int,
        controller: ActorHandle,
        gateway_variables: Mapping[str, str],
    ) -> None:
        replace_gateway_variables(gateway_variables)
        self._controller_client = RayControllerClient(controller, config.heartbeat_timeout)
        self._probe = RayProbe.of_this_node()
        super().__init__(config, catalog, credentials, secret, log_level, self._controller_client)

    async def start(self, port: int) -> int:
        port = await super().start(port)
        self._cluster_task = asyncio.create_task(self._watch_cluster())
        return port

    async def _watch_cluster(self) -> None:
        """Keep the health checks true. The command could not tell us, as its calls need Ray."""
        while True:
            has_lost_ray = await asyncio.to_thread(self._has_lost_ray)
            await self.set_cut_off(has_lost_ray or self._controller_client.is_overdue)
            await asyncio.sleep(POLL_SECONDS)

    def _has_lost_ray(self) -> bool:
        return self._probe.raylet_is_dead() or self._probe.gcs_is_unreachable()

    async def close_tracer(self) -> None:
        """Send the last spans of a gateway that is about to be killed."""
        await self.service.tracer.close()

    async def set_controller(self, controller: ActorHandle) -> None:
        """Follow the controller that has replaced a lost one."""
        self._controller_client.actor = controller

    async def configure(self, models: Sequence[ServedModel]) -> None:
        # The controller has just dropped the failures that only the old models had.
        assert self._link is not None
        with suppress(ControllerLost):
            await self._link.sync()
        await super().configure(models)

    async def config_failure(self) -> str | None:
        """Return why the latest `configure` has failed, if it has."""
        return self.service.changes.failure
