"""Bounds the memory and the time that callers' uploads can take.

A gRPC request's size is known only once it has been read. So each key may have two being read at a
time, in three copies each, and one that takes over a second counts as the largest request.
"""

import asyncio
import gc
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from ..api.errors import QueueFull
from ..protos.transport import MAX_REQUEST_BYTES
from .shares import Budget, Limit, ShareOf

T = TypeVar("T")

# Any request without a picture is smaller than this, and is never refused for others' uploads.
SMALL_REQUEST_BYTES = 512 << 10
CONCURRENT_READS = 2  # for each key
CONCURRENT_DECODES = 2  # each for another key
# Stands for a key when a job's turn has come. Such a job holds a place in the pipeline, so its
# pictures must not wait behind all that its own key is sending. No key can have this name.
JOBS_IN_PIPELINE = "jobs in the pipeline"
SLOW_READ_SECONDS = 1.0
SLOWEST_BYTES_PER_SECOND = 16 << 10
COLLECT_AFTER_BYTES = 64 << 20


class UploadDeadline:
    """When the next piece of an upload must have arrived.

    Each piece earns time in proportion to its size, up to `timeout`. So a client that sends a byte
    now and then runs out of time, as does one that sends nothing.
    """

    def __init__(self, timeout: float) -> None:
        self.seconds_left = timeout
        self._timeout = timeout

    def record(self, size: int, waited: float) -> None:
        earned = size / SLOWEST_BYTES_PER_SECOND
        self.seconds_left = min(self.seconds_left - waited + earned, self._timeout)


class Uploads:
    """A budget for the bytes of all requests that are arriving, waiting or running."""

    def __init__(self, limit: int, share_of: ShareOf) -> None:
        self._budget = Budget(
            Limit(limit, share_of, "uploads", "max_upload_mib", least=MAX_REQUEST_BYTES)
        )
        self._released_since_collection = 0
        self._reads: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CONCURRENT_READS)
        )
        self._decodes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._decoder = ThreadPoolExecutor(CONCURRENT_DECODES, "pictures")

    @property
    def held(self) -> int:
        return self._budget.used.total()

    @contextmanager
    def hold(self, key: str, size: int, so_far: int = 0) -> Iterator[None]:
        """Count a request against the key's share, or raise QueueFull.

        For a request that is still arriving, `so_far` is the size that is already being held.
        """
        added = _counted(size) - _counted(so_far)
        with self._budget.hold(key, added):
            try:
                yield
            finally:
                self._collect_after(added)

    async def receive(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        """Read a gRPC message, whose size is not known until it has arrived.

        Only a few of a key's are read at once. A slow read lets the next one start, if the key has
        room for the largest message that it could be.
        """
        with ExitStack() as stack:
            async with self._reads[key]:
                reading = asyncio.ensure_future(read())
                stack.callback(reading.cancel)
                await asyncio.wait([reading], timeout=SLOW_READ_SECONDS)
                if reading.done():
                    return reading.result()
                try:
                    stack.enter_context(self.hold(key, MAX_REQUEST_BYTES))
                except QueueFull:
                    return await reading
            return await reading

    async def decode(self, key: str, work: Callable[[], T]) -> T:
        """Run work that decodes pictures, one at a time for a key: one may have 64 megapixels."""
        async with self._decodes[key]:
            decoding = asyncio.wrap_future(self._decoder.submit(work))
            try:
                return await asyncio.shield(decoding)
            except asyncio.CancelledError:
                # The thread cannot be stopped. By hanging up, a key could otherwise take them all.
                with suppress(Exception):
                    await decoding
                raise

    def _collect_after(self, released: int) -> None:
        """The traceback of a failed or cancelled request keeps its upload in a cycle.

        Python's collector goes by the number of objects, not by their size.
        """
        self._released_since_collection += released
        if self._released_since_collection >= COLLECT_AFTER_BYTES:
            self._released_since_collection = 0
            asyncio.get_running_loop().call_later(0.01, gc.collect)


def _counted(size: int) -> int:
    if size <= SMALL_REQUEST_BYTES:
        return 0
    return size
