"""Keeps the files and the description of each version of an added adapter."""

import asyncio
import hashlib
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import json_format

from ...api.errors import Damaged, DiskFull
from ...api.files import UNFINISHED, whole_file
from ...api.lora import versioned
from ...protos.v1.api_pb2 import Lora
from ...protos.wire import CHUNK

VERSION = re.compile(r"[0-9a-f]{16}")
UNREADABLE = (OSError, UnicodeDecodeError, json_format.ParseError)


@dataclass(frozen=True)
class StoredLora:
    """One version of an added adapter."""

    lora: Lora  # without its files' configs, which may be large
    path: Path  # of its files' bytes
    disk_bytes: int

    @property
    def name(self) -> str:
        """The name by which the workers know this version."""
        return versioned(self.lora.name, self.lora.version)

    async def read_description(self) -> Lora:
        """Return the description with its files' configs, or raise Damaged."""
        try:
            return await asyncio.to_thread(_read_description, self.path.with_suffix(".json"))
        except UNREADABLE:
            raise _damaged(self.lora.name) from None

    async def read(self) -> AsyncGenerator[bytes, None]:
        """Yield its files' bytes. If they are damaged, raise Damaged in place of the last chunk."""
        digest = VersionDigest(await self.read_description())
        try:
            with self.path.open("rb") as file:
                chunk = await asyncio.to_thread(file.read, CHUNK)
                while chunk:
                    await asyncio.to_thread(digest.update, chunk)
                    following = await asyncio.to_thread(file.read, CHUNK)
                    if not following and digest.version != self.lora.version:
                        raise _damaged(self.lora.name)
                    yield chunk
                    chunk = following
        except OSError:
            raise _damaged(self.lora.name) from None

    async def read_file(self, index: int) -> AsyncGenerator[bytes, None]:
        """Yield one file's bytes. Its last chunk waits until all the files have been checked."""
        start = sum(file.size for file in self.lora.files[:index])
        end = start + self.lora.files[index].size
        offset = 0
        latest = b""
        async with aclosing(self.read()) as chunks:
            async for chunk in chunks:
                part = chunk[max(start - offset, 0) : max(end - offset, 0)]
                offset += len(chunk)
                if part:
                    yield latest
                    latest = part
        yield latest


class VersionDigest:
    """The hash that gives an adapter's version. `update` takes its files' bytes."""

    def __init__(self, lora: Lora) -> None:
        described = Lora(name=lora.name, files=lora.files, owner=lora.owner)
        for file in described.files:
            file.ClearField("sha256")
        self._hash = hashlib.sha256(described.SerializeToString(deterministic=True))

    def update(self, data: bytes) -> None:
        self._hash.update(data)

    @property
    def version(self) -> str:
        return self._hash.hexdigest()[:16]


class LoraFiles:
    """The versions in a folder. Their descriptions are read once, and kept in memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.versions: dict[str, StoredLora] = {}
        for path in folder.glob("*.json"):
            if VERSION.fullmatch(path.stem):
                with suppress(*UNREADABLE):  # `find` reports it as damaged
                    self._remember(path.stem, _read_description(path))

    def find(self, name: str, version: str) -> StoredLora:
        """Return a stored version, or raise Damaged. Its digest is checked when it is read."""
        stored = self.versions.get(version)
        if stored is None or stored.name != versioned(name, version):
            raise _damaged(name)
        with suppress(OSError):
            if stored.path.stat().st_size == total_size(stored.lora):
                return stored
        raise _damaged(name)

    def add(self, lora: Lora, upload: Path) -> StoredLora:
        """Store a description, and move the uploaded bytes beside it."""
        description = json_format.MessageToJson(lora, preserving_proto_field_name=True)
        with writing():
            with whole_file(self.folder / f"{lora.version}.json") as unfinished:
                unfinished.write_text(description)
            upload.replace(self.folder / f"{lora.version}.bin")
        return self._remember(lora.version, lora)

    def delete(self, version: str) -> None:
        self.versions.pop(version, None)
        for suffix in (".bin", ".json"):
            with suppress(OSError):  # the next start tries again
                (self.folder / f"{version}{suffix}").unlink()

    def versions_on_disk(self) -> set[str]:
        """Every version that has a file, even if it is damaged."""
        paths = [*self.folder.glob("*.bin"), *self.folder.glob("*.json")]
        return {path.stem for path in paths if VERSION.fullmatch(path.stem)}

    def delete_unfinished(self) -> None:
        """Delete the uploads that a killed gateway left behind."""
        for path in self.folder.glob(UNFINISHED):
            path.unlink()

    def _remember(self, version: str, lora: Lora) -> StoredLora:
        disk_bytes = total_size(lora) + config_size(lora)
        stored = StoredLora(_without_configs(lora), self.folder / f"{version}.bin", disk_bytes)
        self.versions[version] = stored
        return stored


def total_size(lora: Lora) -> int:
    return sum(file.size for file in lora.files)


def config_size(lora: Lora) -> int:
    return sum(len(file.config) for file in lora.files)


@contextmanager
def writing() -> Iterator[None]:
    """Report any failure to write as DiskFull."""
    try:
        yield
    except OSError as error:
        raise DiskFull(f"the server cannot store the adapter: {error.strerror}") from None


def _without_configs(lora: Lora) -> Lora:
    short = Lora()
    short.CopyFrom(lora)
    for file in short.files:
        file.ClearField("config")
    # A message keeps the memory of a cleared field, and a parsed copy does not.
    return Lora.FromString(short.SerializeToString())


def _read_description(path: Path) -> Lora:
    return json_format.Parse(path.read_bytes(), Lora())


def _damaged(name: str) -> Damaged:
    return Damaged(f"the stored adapter '{name}' is missing or damaged; add it again")
