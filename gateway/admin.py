"""What an admin can change while the service runs: the numbers of replicas."""

import logging
from collections.abc import Mapping

from ..api.errors import Forbidden, InvalidRequest
from ..api.stage_config import MOST_REPLICAS
from .controller_link import ControllerLink
from .keys import Caller
from .service import Service

log = logging.getLogger(__name__)


class Admin:
    """The calls that only an admin may make. A server that runs in one process has no `link`."""

    def __init__(self, service: Service, link: ControllerLink | None = None) -> None:
        self._service = service
        self._link = link

    async def scale(self, replicas: Mapping[str, int], caller: Caller) -> Mapping[str, int]:
        """Scale some pools, and return the desired number of replicas of every pool."""
        self._authorize(caller, "scale")
        pools = self._service.models.stage_of_pool
        for pool, count in replicas.items():
            if pool not in pools:
                raise InvalidRequest(
                    f"replicas names the stage '{pool:.60}'; choose from {', '.join(pools)}"
                )
            least = 1
            if all(model.served.is_on_demand for model in self._service.models.in_pool(pool)):
                least = 0
            if not least <= count <= MOST_REPLICAS:
                raise InvalidRequest(
                    f"replicas of {pool} is {count}; it must be from {least} to {MOST_REPLICAS}"
                )
        if self._link is None:
            raise InvalidRequest("replicas cannot be set: this server runs in one process")
        desired = await self._link.scale(dict(replicas))
        counts = ", ".join(f"{stage}={count}" for stage, count in desired.items())
        log.info("key %s scaled to %s", caller.name, counts)
        return desired

    def _authorize(self, caller: Caller, action: str) -> None:
        if not caller.admin:
            raise Forbidden(
                f"only an admin may {action}: use the server's token, or a key whose role is admin"
            )
        self._service.check_open()
