"""Switches a leased replica to its task's model, and records what came of it."""

import asyncio
import logging
import time
from collections.abc import Collection

from ...api.errors import Unavailable
from ...api.options import DENOISE
from ...protos.internal.stage_pb2 import Switched, SwitchRequest
from ...protos.transport import LOAD_FAILED
from ...protos.v1.api_pb2 import Progress, Worker
from ..metrics import Metrics
from ..tracing.spans import child_span
from .fleet import Fleet
from .lease import Lease
from .replica import Source

log = logging.getLogger(__name__)

# After a switch, a replica prefers its model's tasks for this multiple of the switch's time.
STAY_RATIO = 4
MAX_STAY_SECONDS = 60.0


class LoadFailed(Exception):
    """The replica could not load the model, and can still run others."""


class Switcher:
    """The gateway's side of the `Switch` call.

    A switch goes on if its task is cancelled, so that the gateway always learns its outcome.
    """

    def __init__(self, fleet: Fleet, metrics: Metrics, max_tries: int) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._max_tries = max_tries

    async def switch(self, lease: Lease) -> None:
        """Make the task's model the one that the replica runs, unless it is already.

        Raises LoadFailed, or Unavailable if the worker is lost.
        """
        if lease.handle.model is not lease.task.model.served:
            lease.switch = asyncio.create_task(self._switch(lease))
            with child_span("switch model"):
                await asyncio.shield(lease.switch)

    async def unload(self, parts: Collection[str], lease: Lease) -> None:
        """Have the replica drop these parts. With none, it only says what it holds."""
        switched = await self._call(lease, SwitchRequest(unload=parts))
        if not switched.part:
            lease.handle.model = None

    async def _switch(self, lease: Lease) -> None:
        task = lease.task
        handle = lease.handle
        served = task.model.served
        part = task.part(lease.stage)
        failures = task.model.load_failures
        source = handle.present_source_of(part)
        if source is not Source.DEVICE:
            task.report(Progress(stage="loading"))
        handle.model = None
        started_at = time.monotonic()
        workers_lost_before = task.workers_lost
        cause = f"model {task.model.name} {LOAD_FAILED}"
        try:
            switched = await self._call(
                lease, SwitchRequest(spec=served.spec(lease.stage).to_json())
            )
        except LoadFailed as error:
            failures.record(lease.stage, source, f"{cause}: {error}")
            await self.unload((), lease)  # it may have dropped other parts to make room
            raise
        except Unavailable as error:
            # The model keeps the count, because a warm-up or a load ahead ends with its replica.
            if task.workers_lost > workers_lost_before:
                losses = failures.count_lost_worker(lease.stage, started_at)
                if losses >= self._max_tries:
                    message = f"{cause}: it lost its worker {losses} times: {error}"
                    failures.record(lease.stage, source, message)
            raise
        failures.clear(lease.stage)
        handle.model = served
        lease.switch_seconds = time.monotonic() - started_at
        self._record(lease, Source[switched.source.upper()])

    def _record(self, lease: Lease, source: Source) -> None:
        if source is Source.DEVICE:
            return
        model = lease.task.model
        seconds = lease.switch_seconds
        source_name = source.name.lower()
        lease.handle.stays_until = time.monotonic() + min(STAY_RATIO * seconds, MAX_STAY_SECONDS)
        self._fleet.record_switch(lease.task.part(lease.stage), source, seconds)
        self._metrics.observe_switch(model.name, lease.stage, source_name, seconds)
        if lease.stage == DENOISE:
            model.denoiser_switches[source_name] += 1
        log.info(
            "%s replica %d took model %s from %s in %.2f s",
            lease.stage,
            lease.handle.replica.number,
            model.name,
            source_name,
            seconds,
        )

    async def _call(self, lease: Lease, request: SwitchRequest) -> Switched:
        handle = lease.handle
        has_begun = False

        def on_progress(share_loaded: float) -> None:
            nonlocal has_begun
            has_begun = True

        try:
            response = await handle.link.switch(request, on_progress)
            if response.failure.kind == Unavailable.__name__:
                raise ConnectionError(response.failure.message)
        except ConnectionError as error:
            # Only a worker that had begun to load the model can have been killed by it.
            if has_begun:
                lease.task.workers_lost += 1
            raise Unavailable(str(error)) from None
        if response.HasField("failure"):
            raise LoadFailed(response.failure.message)

        switched = response.switched
        handle.loaded_part = switched.part
        handle.held_parts = frozenset(switched.held_parts)
        handle.description = Worker.FromString(switched.worker)
        return switched
