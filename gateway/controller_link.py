"""The gateway's calls to the controller. `cluster/gateway_actor.py` carries them over Ray.

To remove a replica, the controller marks it as leaving. The gateway moves its work and reports it
as released, and the controller then kills it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Protocol

from ..api.errors import InvalidRequest, Unavailable
from .topology import Readiness, Topology

SYNC_INTERVAL_SECONDS = 0.1
# Long enough for a lost controller to be replaced.
SCALE_TIMEOUT_SECONDS = 150


class ControllerLost(Exception):
    """The controller has died or does not answer. A later call may reach its replacement."""


class ControllerClient(Protocol):
    """What the gateway can ask of the controller. Both calls may be repeated safely."""

    async def sync(self, readiness: Readiness) -> Topology:
        """Report the gateway's view, and return the controller's."""

    async def scale(self, replicas: Mapping[str, int]) -> str | None:
        """Set the number of replicas of some stages, or return the reason for refusing."""


class ControllerLink:
    """Keeps the gateway in step with the controller."""

    def __init__(
        self,
        controller: ControllerClient,
        get_readiness: Callable[[], Readiness],
        on_topology: Callable[[Topology], Awaitable[object]],
    ) -> None:
        self._controller = controller
        self._get_readiness = get_readiness
        self._on_topology = on_topology
        self._topology = Topology()
        # One sync at a time, so that an old topology never overwrites a newer one.
        self._sync_lock = asyncio.Lock()

    async def run(self) -> None:
        """Sync until cancelled."""
        while True:
            with suppress(ControllerLost):
                await self.sync()
            await asyncio.sleep(SYNC_INTERVAL_SECONDS)

    async def sync(self) -> None:
        """Report the gateway's readiness, and apply the topology that comes back."""
        async with self._sync_lock:
            try:
                self._topology = await self._controller.sync(self._get_readiness())
            except ControllerLost:
                await self._on_topology(self._topology.without_controller())
                raise
            await self._on_topology(self._topology)

    async def scale(self, replicas: Mapping[str, int]) -> Mapping[str, int]:
        """Scale some stages, and return the desired number of replicas of every stage.

        When this returns, the gateway already knows which replicas are leaving.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + SCALE_TIMEOUT_SECONDS
        while loop.time() < deadline:
            try:
                refusal = await self._controller.scale(replicas)
                if refusal:
                    raise InvalidRequest(f"replicas cannot be set so: {refusal}")
                # A caller who hangs up must not interrupt the fleet half way through an update.
                await asyncio.shield(self.sync())
                return self._topology.desired
            except ControllerLost:
                await asyncio.sleep(SYNC_INTERVAL_SECONDS)
        raise Unavailable("the controller does not answer")
