"""Changes the set of models while the server runs."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..api.catalog import ServedModel
from ..api.config import ConfigError
from ..api.errors import ServiceError
from ..api.shared_cards import plan_together
from .loras.library import Loras
from .models import Models, ModelState
from .warm_up import WarmUp

log = logging.getLogger(__name__)


class ModelChanges:
    """Applies a new list of models whole, or not at all.

    Each model with new files or settings is loaded and warmed up while the old ones serve. Only
    then do the names change.
    """

    def __init__(
        self,
        models: Models,
        loras: Loras,
        warm_up: WarmUp,
        on_change: Callable[[], None],
    ) -> None:
        self.rejection: str | None = None  # why the latest config is not the one in force
        self.failure: str | None = None  # why the latest change that was started has failed
        self.notice: str | None = None  # what a change in progress is waiting for
        self._models = models
        self._loras = loras
        self._warm_up = warm_up
        self._on_change = on_change
        self._task: asyncio.Task[None] | None = None

    def start(self, wanted: Sequence[ServedModel]) -> None:
        """Begin to change to these models, in place of any change that has not finished."""
        earlier = self._task
        if earlier is not None:
            earlier.cancel()
        self.rejection = None
        self.failure = None
        self._task = asyncio.create_task(self._change(wanted, earlier))

    def reject(self, reason: str) -> None:
        self.rejection = f"the config was not applied: {reason}"

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _change(
        self, wanted: Sequence[ServedModel], earlier: asyncio.Task[None] | None
    ) -> None:
        if earlier is not None:
            await asyncio.wait([earlier])
        try:
            await self._apply(wanted)
        except ConfigError as error:
            self._fail(str(error))
        except Exception:  # or the change would seem to go on for ever
            log.exception("changing the models failed")
            self._fail("an internal error; see the server's log")
        finally:
            self.notice = None
            self._on_change()

    async def _apply(self, wanted: Sequence[ServedModel]) -> None:
        self._loras.check_models(wanted)
        wanted = self._plan_memory(wanted)
        known_ids = {model.served.id for model in self._models.named}
        candidates = [served for served in wanted if served.id not in known_ids]
        with self._models.trying(candidates) as models:
            await self._make_room()
            for model in models:
                await self._try(model)
            self._loras.check_models(wanted)  # an adapter may have been added meanwhile
            self._loras.follow_models(wanted)
            self._models.rename(wanted)
        log.info("serving %d models, %d of them new", len(wanted), len(candidates))

    def _fail(self, reason: str) -> None:
        self.failure = reason
        self.reject(reason)
        log.error("%s", self.rejection)

    def _plan_memory(self, wanted: Sequence[ServedModel]) -> Sequence[ServedModel]:
        """Give the present models and the wanted ones a plan of memory that has room for them all.

        They keep that plan until the next change, whether or not this one succeeds.
        """
        wanted_ids = {served.id for served in wanted}
        outgoing = [model.served for model in self._models if model.served.id not in wanted_ids]
        planned = plan_together([*wanted, *outgoing])
        for served in planned:
            for model in self._models.with_id(served.id):
                if model.info.memory != served.info.memory:
                    info = replace(model.info, memory=served.info.memory)
                    model.served = replace(model.served, info=info)
        return planned[: len(wanted)]

    async def _make_room(self) -> None:
        try:
            await self._warm_up.apply_memory_plans()
        except ServiceError as error:
            raise ConfigError(f"making room for the new models failed: {error}") from None

    async def _try(self, model: ModelState) -> None:
        self.notice = f"model {model.name} is warming up before it takes its name"
        try:
            await self._warm_up.model(model)
        except ServiceError as error:
            raise ConfigError(f"model {model.name} failed its warm-up: {error}") from None
