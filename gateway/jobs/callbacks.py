"""Tells a job's caller that it has ended, with a signed POST that is tried until it arrives.

The store is the queue: a job's callback becomes due in the transaction that ends the job. So a
killed server loses none, and may send one twice.
"""

import asyncio
import json
import logging
import random
import time
from contextlib import suppress
from contextvars import Context
from datetime import UTC, datetime

from yarl import URL

from ...api.errors import DiskFull, InvalidRequest
from ...api.messages import plain
from ...api.object_store import StoreError
from ...api.request_ids import using_caller_id
from ...protos.v1.api_pb2 import CallbackStatus, Job
from ..metrics import Metrics
from .callback_settings import CallbackSettings
from .results import Results
from .store import JobStore, Receiver

log = logging.getLogger(__name__)

ANSWER_SECONDS = 15.0
FIRST_RETRY_SECONDS = 2.0
LONGEST_RETRY_SECONDS = 3600.0
GIVE_UP_SECONDS = 3 * 86400.0
POSTS_AT_ONCE = 8  # for each receiver
STORE_RETRY_SECONDS = 10.0
GONE = 410  # the status by which a receiver asks for no more tries


class Callbacks:
    """Has an asyncio task for each receiver with callbacks to come, so none holds up another."""

    def __init__(
        self, settings: CallbackSettings, store: JobStore, results: Results, metrics: Metrics
    ) -> None:
        self._settings = settings
        self._store = store
        self._results = results
        self._metrics = metrics
        self._tasks: dict[Receiver, asyncio.Task[None]] = {}
        self._has_news: dict[Receiver, asyncio.Event] = {}
        self._busy: set[Receiver] = set()  # those that are not merely waiting to try again
        for receiver in store.receivers_with_callbacks():
            self.wake(receiver)

    @property
    def is_busy(self) -> bool:
        """Whether a callback is being sent or is about to be, to a receiver that may take it."""
        return bool(self._busy)

    @property
    def has_pending(self) -> bool:
        return bool(self._tasks)

    def wake(self, receiver: Receiver) -> None:
        """Look for the receiver's callbacks in the store."""
        self._busy.add(receiver)
        if receiver in self._tasks:
            self._has_news[receiver].set()
            return
        self._has_news[receiver] = asyncio.Event()
        # An empty context, because the task outlives the job that woke it.
        self._tasks[receiver] = asyncio.create_task(self._serve(receiver), context=Context())

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, receiver: Receiver) -> None:
        """Send a receiver's callbacks as they become due, until it has none left."""
        has_news = self._has_news[receiver]
        while True:
            has_news.clear()
            self._busy.add(receiver)
            try:
                next_due_at = await self._send_due(receiver)
            except DiskFull as error:
                log.error("a callback's state cannot be stored: %s", error)
                next_due_at = time.time() + STORE_RETRY_SECONDS
            except Exception:  # or the receiver would never be called again
                log.exception("the callbacks to %s failed", receiver.origin)
                next_due_at = time.time() + STORE_RETRY_SECONDS
            if has_news.is_set():
                continue
            self._busy.discard(receiver)
            if next_due_at is None:
                del self._tasks[receiver]
                del self._has_news[receiver]
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(next_due_at - time.time()):
                    await has_news.wait()

    async def _send_due(self, receiver: Receiver) -> float | None:
        """Try each callback that is due, and return the time at which the next one is."""
        store = self._store
        while True:
            jobs = await store.call(store.next_callbacks, receiver, POSTS_AT_ONCE)
            if not jobs:
                return None
            due = [job for job in jobs if job.callback.next_try_at <= time.time()]
            if not due:
                return jobs[0].callback.next_try_at
            statuses = await asyncio.gather(*(self._try_for_caller(job) for job in due))
            for job, status in zip(due, statuses, strict=True):
                self._metrics.callbacks.labels(status.state).inc()
                await store.call(store.save_callback, job.id, status)
            if all(status.state == "pending" for status in statuses):
                # A backlog for a receiver that hangs would hold up a drain for all of its time.
                self._busy.discard(receiver)

    async def _try_for_caller(self, job: Job) -> CallbackStatus:
        """Try a job's callback, with its caller's request id in the log."""
        with using_caller_id(job.caller_request_id):
            return await self._try(job)

    async def _try(self, job: Job) -> CallbackStatus:
        """Send a job's callback once, and return its new status."""
        tries = job.callback.tries + 1
        answer = None
        try:
            # The list may have changed since the job was accepted.
            url = self._settings.allowed_url(job.callback_url)
            body = _message(await self._results.with_links(job, raises_outage=True))
            answer = await _post(url, self._settings.headers(f"msg_{job.id}", body), body)
        except (InvalidRequest, _NoAnswer) as cause:
            error = str(cause)
        except StoreError:
            error = "the links to its results could not be signed"
        else:
            if 200 <= answer < 300:
                log.info("%s: its callback was delivered", job.id)
                return CallbackStatus(state="delivered", tries=tries)
            error = _describe_answer(answer)

        if answer == GONE or time.time() > job.ended_at + GIVE_UP_SECONDS:
            log.error("%s: its callback is given up after try %d: %s", job.id, tries, error)
            return CallbackStatus(state="failed", tries=tries, error=error)
        delay = retry_delay(tries)
        log.warning("%s: its callback is tried again in %.0f s: %s", job.id, delay, error)
        next_try_at = time.time() + delay
        return CallbackStatus(state="pending", tries=tries, error=error, next_try_at=next_try_at)


class _NoAnswer(Exception):
    """A receiver gave no HTTP status. The message does not quote the URL, which may be secret."""


def retry_delay(tries: int) -> float:
    """The seconds to wait after so many tries. They vary, so that a backlog spreads out."""
    delay = FIRST_RETRY_SECONDS * 2 ** min(tries - 1, 32)
    return min(delay, LONGEST_RETRY_SECONDS) * random.uniform(0.75, 1.0)


def _message(job: Job) -> bytes:
    data = plain(job)
    del data["callback"]
    ended_at = datetime.fromtimestamp(job.ended_at, UTC)
    message = {"type": f"job.{job.state}", "timestamp": ended_at.isoformat(), "data": data}
    return json.dumps(message).encode()


def _describe_answer(status: int) -> str:
    if 300 <= status < 400:
        return f"the receiver answered {status}, and no redirect is followed"
    return f"the receiver answered {status}"


async def _post(url: URL, headers: dict[str, str], body: bytes) -> int:
    """Return the status of the answer, whose body is never read."""
    import aiohttp  # a server that sends no callback need not wait for this

    timeout = aiohttp.ClientTimeout(total=ANSWER_SECONDS)
    request = aiohttp.request(
        "POST", url, headers=headers, data=body, allow_redirects=False, timeout=timeout
    )
    try:
        async with request as response:
            return response.status
    except TimeoutError:
        raise _NoAnswer(f"the receiver did not answer in {ANSWER_SECONDS:g} s") from None
    except aiohttp.ClientConnectorError as error:  # its message names only the host and the port
        raise _NoAnswer(str(error)) from None
    except aiohttp.ClientError as error:
        raise _NoAnswer(f"the connection failed with {type(error).__name__}") from None
