"""Writing files so that a killed process, or a second one, spoils nothing."""

import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

UNFINISHED = f".{'[0-9a-f]' * 12}.partial"  # a glob for what a killed `whole_file` leaves
# How Lustre and NFS answer when they are mounted without locks.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# One slash is enough, because `Path` turns s3://bucket into s3:/bucket, and s3:// into s3:.
URL = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.:-]+):(/|$)")


def refuse_url(path: str | os.PathLike[str]) -> None:
    """Raise ValueError if a place to write to is a URL, which would become a folder such as `s3:`.

    Call it with the path as the user gave it, before it is made absolute or any work is done.
    """
    url = URL.match(os.fspath(path))
    if url:
        raise ValueError(
            f"cannot write to a URL ({url['scheme']}://...). "
            "Give a local path, and copy the files from there"
        )


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and then move that file to `path`.

    A reader of `path` sees the old file, or the new one once all of it is on the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with named_if_full(path):
            unfinished.touch()
            mode = unfinished.stat().st_mode
            yield unfinished
            unfinished.chmod(mode)  # safetensors lets only the owner read what it writes
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def named_if_full(path: Path | str) -> Iterator[None]:
    """Add `path` to the error of a write that finds the disk full, which names no file."""
    try:
        yield
    except Exception as error:
        for number in (errno.ENOSPC, errno.EDQUOT):
            # safetensors has an error of its own, with the number in its text.
            if getattr(error, "errno", None) == number or f"(os error {number})" in str(error):
                raise OSError(number, os.strerror(number), str(path)) from error
        raise


@contextmanager
def locked(path: Path, busy: Exception) -> Iterator[None]:
    """Holds a lock file, or raises `busy`. A file system that has no locks is used without one."""
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise busy from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
