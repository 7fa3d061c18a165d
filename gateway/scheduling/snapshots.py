"""The latest snapshot of each running or paused output, as a file that outlives its replica.

The gateway never looks inside a snapshot. The denoise stage writes it, and checks it on resuming.
A snapshot may have gigabytes, so it passes through the gateway's memory a chunk at a time.

To pause, the ranks vote after a step, and rank 0 holds a snapshot in place of a result. The gateway
copies it to a file, and later sends that file to whichever replica the task is granted. A running
denoise also renews its file every `snapshot_interval`. So a pause, a move and a recovery all resume
in the same way. A model that is not `pausable` gets no file, and is never asked to pause.
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from ...api.errors import SnapshotRejected
from ...protos.link import StageLink
from ...protos.wire import CHUNK, WireError

log = logging.getLogger(__name__)
T = TypeVar("T")

FOLDER_NAME = "snapshots"
SUFFIX = ".snapshot"


class SnapshotStore:
    """The folder of snapshots. Each is named REQUEST_ID.INDEX.snapshot.

    One thread does all the work on the disk in the order that it was asked for, so a file that was
    deleted cannot come back through an earlier write.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "snapshots")

    def open(self, state_dir: Path, unended_jobs: Collection[str]) -> None:
        """Use the state folder, and delete what an earlier server left that no job will resume."""
        self._folder = state_dir / FOLDER_NAME
        self._folder.mkdir(0o700, exist_ok=True)  # a snapshot holds the encoded prompt
        for path in [*self._folder.glob(f"*{SUFFIX}"), *self._folder.glob(".*.partial")]:
            if path.name.partition(".")[0] not in unended_jobs:
                path.unlink()

    async def flush(self) -> None:
        """Wait for the writes and deletions that have been asked for."""
        await self._in_order(lambda: None)

    async def exists(self, name: str) -> bool:
        return await self._in_order(self._path(name).exists)

    async def size(self, name: str) -> int:
        status = await self._in_order(self._path(name).stat)
        return status.st_size

    async def read_chunk(self, name: str, offset: int) -> bytes:
        def read() -> bytes:
            with self._path(name).open("rb") as file:
                file.seek(offset)
                return file.read(CHUNK)

        return await self._in_order(read)

    @asynccontextmanager
    async def writing(self, name: str) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
        """Yield a function that appends to a new snapshot.

        The new one replaces the old only if the block ends without an error.
        """
        unfinished = self._folder / f".{secrets.token_hex(6)}.partial"

        def append(chunk: bytes) -> None:
            with unfinished.open("ab") as file:
                file.write(chunk)

        def replace_old() -> None:
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(self._path(name))

        try:
            yield lambda chunk: self._in_order(lambda: append(chunk))
            await self._in_order(replace_old)
        finally:
            self._thread.submit(unfinished.unlink, missing_ok=True)

    def delete(self, name: str) -> None:
        """Delete an output's snapshot in the background, if it has one."""
        self._thread.submit(self._path(name).unlink, missing_ok=True)

    def delete_request(self, request_id: str) -> None:
        """Delete the snapshots of all of a request's outputs in the background."""

        def delete_all() -> None:
            for path in self._folder.glob(f"{request_id}.*{SUFFIX}"):
                path.unlink()

        self._thread.submit(delete_all)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{SUFFIX}"

    async def _in_order(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(call))


class SnapshotFile:
    """One output's snapshot. A new one is copied from the replica while the steps go on."""

    def __init__(self, store: SnapshotStore, name: str) -> None:
        self.exists = False
        self._store = store
        self._name = name
        self._saving: asyncio.Task[None] | None = None
        self._is_from_earlier_server = False
        self._last_write_failed = False
        self._was_rejected = False

    @property
    def is_dependable(self) -> bool:
        """Whether a pause can be expected to keep the output's work.

        An output that lost its work at every pause might never end, so it is not paused again.
        """
        return not (self._last_write_failed or self._was_rejected)

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    async def look_on_disk(self) -> None:
        """Adopt the file that an earlier run of the same job left, if there is one."""
        self.exists = await self._store.exists(self._name)
        self._is_from_earlier_server = self.exists

    def start_saving(self, link: StageLink, key: str) -> None:
        """Copy the snapshot that a replica holds. An older copy that is under way is given up."""
        self.stop_saving()
        self._saving = asyncio.create_task(self._save(link, key))

    def stop_saving(self) -> None:
        if self._saving is not None:
            self._saving.cancel()

    async def wait_until_saved(self) -> None:
        """Wait for the copy that is under way to succeed or fail."""
        if self._saving is not None and self.is_saving:
            await asyncio.wait([self._saving])

    async def size(self) -> int:
        try:
            size = await self._store.size(self._name)
        except OSError as error:
            raise SnapshotRejected(f"its file cannot be read: {error.strerror}") from None
        if not size:
            raise SnapshotRejected("its file is empty")
        return size

    async def read_chunk(self, offset: int) -> bytes:
        try:
            chunk = await self._store.read_chunk(self._name, offset)
        except OSError as error:
            raise SnapshotRejected(f"its file cannot be read: {error.strerror}") from None
        if not chunk:
            raise SnapshotRejected("its file was cut short")
        return chunk

    def reject(self) -> None:
        """Delete a snapshot that cannot be resumed."""
        self.exists = False
        # After an upgrade an old snapshot may not fit, and that says nothing about the next one.
        self._was_rejected = not self._is_from_earlier_server
        self._store.delete(self._name)

    async def _save(self, link: StageLink, key: str) -> None:
        try:
            async with self._store.writing(self._name) as append:
                await link.fetch_into(key, append)
        except (ConnectionError, WireError) as error:
            log.info("%s: a snapshot could not be fetched: %s", self._name, error)
            return
        except OSError as error:
            log.warning("%s: a snapshot could not be written: %s", self._name, error)
            self._last_write_failed = True
            return
        self.exists = True
        self._is_from_earlier_server = False
        self._last_write_failed = False
