"""Has the workers try each key's own uploads, and stops a key whose uploads break workers."""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from contextlib import ExitStack

from ...api.errors import Forbidden, GaveUp
from ...protos.internal.stage_pb2 import LoadResponse
from ..keys import Caller
from ..request_checks import priority_of
from ..scheduling.task import OutputTask
from ..service import Service

log = logging.getLogger(__name__)

# A worker may be lost by chance while it tries an upload, so one loss does not stop a key.
MAX_LOST_WORKERS = 3
HOUR = 3600  # seconds
LOSS_WINDOW_SECONDS = 24 * HOUR


class KeyTrials:
    """A key has one trial at a time, which takes its turn like one of the key's requests."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by key
        self._loss_times: defaultdict[str, deque[float]] = defaultdict(deque)  # by key
        self._running: set[asyncio.Task[list[LoadResponse]]] = set()

    def check_key(self, key: str) -> None:
        """Raise Forbidden if the key's uploads have lately lost too many workers."""
        loss_times = self._loss_times[key]
        window_start = time.monotonic() - LOSS_WINDOW_SECONDS
        while loss_times and loss_times[0] <= window_start:
            loss_times.popleft()
        if len(loss_times) >= MAX_LOST_WORKERS:
            hours = math.ceil((loss_times[0] - window_start) / HOUR)
            raise Forbidden(
                f"{len(loss_times)} workers were lost while they checked LoRAs of the key {key}, "
                f"so it may add none for {hours} h"
            )

    async def run(self, task: OutputTask, caller: Caller) -> list[LoadResponse]:
        """Have one replica of each stage load the task's adapter, and return their replies.

        A trial goes on if its caller leaves, so that a worker which it breaks is still counted.
        """
        service = self._service
        key = caller.name
        task.priority = priority_of(task.request, caller)
        task.key = key
        task.share = service.share_of(key)
        task.max_tries = 1
        task.largest_adapter = service.lora_limits.memory_allowance(key)

        with ExitStack() as stack:
            await self._locks[key].acquire()
            stack.callback(self._locks[key].release)
            self.check_key(key)
            stack.enter_context(service.models.holding(task.model))
            versions = {stored.lora.name: stored.lora.version for stored in task.loras}
            stack.enter_context(service.loras.holding(versions))
            trial = asyncio.create_task(self._try(task, stack.pop_all()))
        self._running.add(trial)
        trial.add_done_callback(self._forget)
        await asyncio.wait([trial])  # if this is cancelled, the trial is not
        return trial.result()

    async def _try(self, task: OutputTask, held: ExitStack) -> list[LoadResponse]:
        """Run a trial, and then release what is `held` for it."""
        with held:
            try:
                return await self._service.router.try_lora(task)
            except GaveUp:
                self._record_loss(task)
                raise

    def _forget(self, trial: asyncio.Task[list[LoadResponse]]) -> None:
        self._running.remove(trial)
        if not trial.cancelled():
            trial.exception()  # or asyncio would log a refusal whose caller has left

    def _record_loss(self, task: OutputTask) -> None:
        loss_times = self._loss_times[task.key]
        loss_times.append(time.monotonic())
        log.warning(
            "a worker was lost while it checked the adapter %s of the key %s "
            "(loss %d; at %d, the key's uploads are refused)",
            task.loras[0].name,
            task.key,
            len(loss_times),
            MAX_LOST_WORKERS,
        )
