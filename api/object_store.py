"""Objects in Amazon S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO

from .logs import one_line
from .store_errors import StoreError, describe_failure
from .store_settings import open_store

OBJECT_URL = re.compile(r"(s3|gs|az)://", re.IGNORECASE)
BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
# Control characters, and the surrogates that stand for bytes which are not UTF-8.
BAD_CHARACTER = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
LONGEST_KEY = 1024  # bytes, in S3 and in Google Cloud Storage
WRITE_CHECK = ".quadtone-write-check"
PARTS_IN_FLIGHT = 4  # of a large object's upload

__all__ = ["Bucket", "StoreError", "is_object_url", "is_valid_key", "parse_url"]


def is_object_url(text: object) -> bool:
    """Return whether this is an s3://, gs:// or az:// URL. A `Path` cannot hold one."""
    return isinstance(text, str) and OBJECT_URL.match(text) is not None


class Bucket:
    """The objects under one prefix, such as s3://bucket/pictures.

    Making one contacts nothing. Every method blocks, may be called from any thread, and raises
    only `StoreError`. A name is relative to the prefix, and may contain slashes.
    """

    def __init__(self, url: str) -> None:
        scheme, bucket_name, prefix = parse_url(url)
        self.url = f"{scheme}://{bucket_name}/{prefix}".removesuffix("/")
        self._scheme = scheme
        self._prefix = f"{prefix}/" if prefix else ""
        self._store = open_store(scheme, bucket_name)

    def url_of(self, name: str) -> str:
        """Return an object's s3://, gs:// or az:// URL."""
        return f"{self.url}/{name}"

    def put(
        self, name: str, data: bytes | IO[bytes], content_type: str = "application/octet-stream"
    ) -> None:
        """Write an object, replacing any of that name. Readers see all of it or none."""
        key = self._key(name)
        attributes = {"Content-Type": content_type}
        with self._errors("write", name):
            self._store.put(key, data, attributes=attributes, max_concurrency=PARTS_IN_FLIGHT)

    def create(
        self, name: str, data: bytes, content_type: str = "application/octet-stream"
    ) -> bool:
        """Write an object unless one has that name. Return whether it now holds `data`.

        Of several writers with different data, exactly one gets True.
        """
        from obstore.exceptions import AlreadyExistsError

        key = self._key(name)
        attributes = {"Content-Type": content_type}
        with self._errors("write", name), suppress(AlreadyExistsError):
            self._store.put(key, data, attributes=attributes, mode="create")
            return True
        # An earlier attempt may have been stored although its answer was lost.
        size = self.size(name)
        if size is None:
            # obstore also gives AlreadyExistsError for S3's 409, which asks for another try.
            message = f"cannot write {self.url_of(name)}: another write to it is under way"
            raise StoreError(message, outage=True)
        return size == len(data) and self.get(name) == data

    def get(self, name: str) -> bytes:
        """Return an object's contents. If it is absent, the error's `missing` is true."""
        key = self._key(name)
        with self._errors("read", name):
            return bytes(self._store.get(key).bytes())

    def stream(self, name: str) -> Iterator[bytes]:
        """Yield an object's contents in chunks."""
        key = self._key(name)
        with self._errors("read", name):
            yield from map(bytes, self._store.get(key).stream())

    def size(self, name: str) -> int | None:
        """Return an object's size in bytes, or None if it or the bucket is absent."""
        key = self._key(name)
        try:
            with self._errors("read", name):
                return self._store.head(key)["size"]
        except StoreError as error:
            if error.missing:
                return None
            raise

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def list(self, folder: str = "") -> dict[str, int]:
        """Return the name and size of every object under the prefix, or under a folder of it."""
        prefix = self._key(folder) if folder else self._prefix
        sizes = {}
        with self._errors("list", folder):
            for page in self._store.list(prefix or None, chunk_size=1000):
                for entry in page:
                    if entry["path"].startswith(self._prefix):  # not the folder's own marker
                        sizes[entry["path"].removeprefix(self._prefix)] = entry["size"]
        return sizes

    def delete(self, name: str) -> None:
        """Delete an object. One that is absent is no error."""
        key = self._key(name)
        try:
            with self._errors("delete", name):
                self._store.delete(key)
        except StoreError as error:
            if not error.missing:
                raise

    def signed_url(self, name: str, seconds: float) -> str:
        """Return a link that lets anyone read the object for so long. Keep it out of logs.

        With temporary credentials, this may ask the cloud, and the link ends when they do.
        """
        import obstore

        key = self._key(name)
        with self._errors("sign a link to", name):
            return obstore.sign(self._store, "GET", key, timedelta(seconds=seconds))

    def check_writable(self, folder: str = "") -> None:
        """Write an empty object and delete it, to find a bad bucket before any work is done."""
        # A new name each time, because credentials may allow creating and not replacing.
        name = posixpath.join(folder, f"{WRITE_CHECK}-{secrets.token_hex(4)}")
        with self._errors("write to", folder):
            self._store.put(self._key(name), b"")
        with suppress(StoreError):  # credentials that may write but not delete are enough
            self.delete(name)

    def _key(self, name: str) -> str:
        _check_key(name)
        return self._prefix + name

    @contextmanager
    def _errors(self, action: str, name: str) -> Iterator[None]:
        """Turn obstore's errors into `StoreError`. Theirs may quote credentials, so are dropped."""
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            place = self.url_of(name).removesuffix("/")
            raise describe_failure(f"cannot {action} {place}", self._scheme, error) from None


def parse_url(url: str) -> tuple[str, str, str]:
    """Return a URL's scheme, bucket and key. The key is taken as written, without %-decoding."""
    if not is_object_url(url):
        raise StoreError("a bucket's URL must start with s3://, gs:// or az://")
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    bucket_name, _, key = rest.partition("/")
    # The URL is not quoted, since what is wrong with it may be a password or a signature.
    if "?" in rest or not BUCKET_NAME.fullmatch(bucket_name):
        raise StoreError(
            f"a URL must be {scheme}://BUCKET/PATH, with no account, password or `?`. "
            "Credentials come from environment variables"
        )
    key = key.removesuffix("/")
    if key:
        _check_key(key)
    return scheme, bucket_name, key


def is_valid_key(key: str) -> bool:
    if BAD_CHARACTER.search(key) or len(key.encode()) > LONGEST_KEY:
        return False
    return not any(part in ("", ".", "..") for part in key.split("/"))


def _check_key(key: str) -> None:
    if not is_valid_key(key):
        raise StoreError(
            f"{one_line(key, 200)!r} cannot be a path in a bucket: "
            f"it has over {LONGEST_KEY} bytes, a control character, "
            "or a part that is empty, `.` or `..`"
        )
