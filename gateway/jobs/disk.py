"""Writing and checking a job's files, and keeping some room on their disk in reserve."""

import errno
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...api.errors import Damaged, DiskFull
from ...api.files import whole_file
from ...protos.v1.api_pb2 import Output
from ...protos.wire import CHUNK, Verifier, WireError

DISK_IS_FULL = "the disk that holds the server's jobs is full"
RESERVED_DISK_BYTES = 64 << 20  # new jobs leave this much for the results of accepted ones
BALLAST_FILE = "jobs.ballast"
BALLAST_BYTES = 4 << 20


class Disk:
    """The file system of a state folder.

    Even deleting a job takes room, for the database's log. So a file of ballast is kept, and is
    lent when a cancel or a deletion finds the disk full.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ballast = folder / BALLAST_FILE

    def has_room(self, size: int = 0) -> bool:
        """Whether a new job of this size would leave the reserve alone."""
        return shutil.disk_usage(self._folder).free >= RESERVED_DISK_BYTES + size

    def keep_ballast(self) -> None:
        """Make the ballast whole, or as large as the disk allows."""
        with suppress(OSError), self._ballast.open("ab", buffering=0) as file:
            missing = max(0, BALLAST_BYTES - file.tell())
            file.write(os.urandom(missing))  # zeros might be compressed away

    @contextmanager
    def lending_ballast(self) -> Iterator[None]:
        """Free the ballast's room inside this block. Whatever fills the disk must not keep it."""
        with suppress(OSError):  # it is missing, or the disk is read-only
            self._ballast.unlink()
        try:
            yield
        finally:
            self.keep_ballast()


def write_durably(path: Path, data: bytes) -> None:
    """Write one of a job's files, so that it is on the disk before a row names it."""
    with whole_file(path) as unfinished:
        unfinished.write_bytes(data)
    # The file's name is stored in the job's folder, and that folder's name in its parent.
    for folder in (path.parent, path.parent.parent):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def verify(path: Path, output: Output) -> None:
    """Raise OSError or WireError if an output's file is not what was written."""
    verifier = Verifier(output.size, output.crc32)
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            verifier.add(chunk)
    verifier.finish()


def as_damaged(job_id: str, output: Output, error: OSError | WireError) -> Damaged:
    """Describe a failure to read an output's file back as it was written."""
    cause = getattr(error, "strerror", error)
    return Damaged(f"result {output.index} of job {job_id} is damaged: {cause}")


def as_disk_full(error: OSError | sqlite3.OperationalError) -> DiskFull:
    """Describe a failure to write, whatever its cause."""
    if isinstance(error, OSError):
        is_out_of_space = error.errno in (errno.ENOSPC, errno.EDQUOT)
    else:
        is_out_of_space = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    if is_out_of_space:
        return DiskFull(DISK_IS_FULL)
    cause = getattr(error, "strerror", error)
    return DiskFull(f"the server cannot write its jobs: {cause}")
