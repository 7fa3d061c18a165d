"""A path in a bucket, for commands that take either a local path or a URL.

A command has nowhere to leave its work, so these calls wait for an outage of the store to end.
"""

import functools
import logging
import mimetypes
import posixpath
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Self, TypeVar

from .object_store import Bucket, StoreError, is_object_url, is_valid_key, parse_url

log = logging.getLogger(__name__)

LONGEST_OUTAGE_SECONDS = 900.0
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 15.0
CONTENT_TYPES = {".jsonl": "application/x-ndjson", ".webp": "image/webp"}

T = TypeVar("T")


class Connection:
    """A whole bucket, and what this process has learned of it."""

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self._has_answered = False
        # Many rows of a prompt file may name the same input.
        self.input_size = functools.lru_cache(4096)(self._size)
        self.input_bytes = functools.lru_cache(8)(self._get)

    def call(self, action: Callable[[Bucket], T]) -> T:
        """Run `action`, and try it again during an outage.

        A store that has never answered is not waited for, since its address is probably wrong.
        """
        deadline = time.monotonic() + LONGEST_OUTAGE_SECONDS
        delay = FIRST_RETRY_SECONDS
        has_warned = False
        while True:
            try:
                result = action(self.bucket)
            except StoreError as error:
                if not error.outage or not self._has_answered or time.monotonic() >= deadline:
                    raise
                if not has_warned:
                    log.warning("%s. Waiting up to %.0f s for it", error, LONGEST_OUTAGE_SECONDS)
                    has_warned = True
            else:
                self._has_answered = True
                return result
            time.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    def _size(self, key: str) -> int | None:
        return self.call(lambda bucket: bucket.size(key))

    def _get(self, key: str) -> bytes:
        return self.call(lambda bucket: bucket.get(key))


@functools.cache
def connection_to(bucket_url: str) -> Connection:
    return Connection(bucket_url)


@dataclass(frozen=True, slots=True)
class ObjectPath:
    """An object or a prefix. Its names follow `pathlib.Path`, which cannot hold a URL itself."""

    bucket_url: str  # such as s3://bucket
    key: str  # empty for the whole bucket

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme, bucket_name, key = parse_url(url)
        return cls(f"{scheme}://{bucket_name}", key)

    def __str__(self) -> str:
        return f"{self.bucket_url}/{self.key}".removesuffix("/")

    def __truediv__(self, relative: str) -> Self:
        return replace(self, key=posixpath.normpath(posixpath.join(self.key, relative)))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> Self:
        return replace(self, key=posixpath.dirname(self.key))

    def absolute(self) -> Self:
        return self

    def with_stem(self, stem: str) -> Self:
        return self.parent / f"{stem}{self.suffix}"

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / f"{self.stem}{suffix}"

    def input_size(self) -> int | None:
        """Return the size of an object that we only read, or None if it is absent. It is cached."""
        if not is_valid_key(self.key):
            return None
        return connection_to(self.bucket_url).input_size(self.key)

    def read_input(self, limit: int) -> bytes:
        """Return an object that we only read, unless it is over `limit` bytes. It is cached."""
        if (self.input_size() or 0) > limit:
            raise StoreError(f"{self} is larger than the limit of {limit >> 20} MiB")
        return connection_to(self.bucket_url).input_bytes(self.key)

    def exists(self) -> bool:
        return self._call(lambda bucket: bucket.exists(self.key))

    def read_bytes(self) -> bytes:
        return self._call(lambda bucket: bucket.get(self.key))

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda bucket: bucket.put(self.key, data, self._content_type()))

    def write_without_waiting(self, data: bytes) -> None:
        """Write the object, or raise StoreError even for an outage."""
        connection_to(self.bucket_url).bucket.put(self.key, data, self._content_type())

    def create(self, data: bytes) -> bool:
        """Write the object unless it exists. Return whether it now holds `data`."""
        return self._call(lambda bucket: bucket.create(self.key, data, self._content_type()))

    def download(self, file: IO[bytes]) -> None:
        """Replace a file's contents with the object's."""

        def download(bucket: Bucket) -> None:
            file.seek(0)
            file.truncate()
            for chunk in bucket.stream(self.key):
                file.write(chunk)

        self._call(download)

    def upload(self, file: IO[bytes]) -> None:
        """Replace the object's contents with a file's."""

        def upload(bucket: Bucket) -> None:
            file.seek(0)
            bucket.put(self.key, file, self._content_type())

        self._call(upload)

    def delete(self) -> None:
        """Delete the object. One that is absent is no error."""
        self._call(lambda bucket: bucket.delete(self.key))

    def sizes(self) -> dict[str, int]:
        """Return the size of every object under this prefix, by its name relative to it."""
        sizes = self._call(lambda bucket: bucket.list(self.key))
        return {key.removeprefix(f"{self.key}/"): size for key, size in sizes.items()}

    def check_writable(self) -> None:
        """Raise StoreError unless objects can be written under this prefix."""
        self._call(lambda bucket: bucket.check_writable(self.key))

    def _content_type(self) -> str:
        suffix = self.suffix.lower()
        if suffix in CONTENT_TYPES:
            return CONTENT_TYPES[suffix]
        return mimetypes.types_map.get(suffix, "application/octet-stream")

    def _call(self, action: Callable[[Bucket], T]) -> T:
        return connection_to(self.bucket_url).call(action)


AnyPath = Path | ObjectPath


def parse_path(text: str) -> AnyPath:
    """Return the local path or the path in a bucket that a user typed."""
    if is_object_url(text):
        return ObjectPath.parse(text)
    return Path(text)
