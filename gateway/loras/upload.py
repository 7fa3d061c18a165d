"""Writes an arriving adapter to the disk, and checks its description."""

import asyncio
import hashlib
import math
import os
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...api.errors import InvalidRequest
from ...api.lora import LARGEST_PEFT_CONFIG, PEFT_CONFIG, is_lora_file_name
from ...protos.v1.api_pb2 import Lora, LoraFile
from ...protos.wire import CHUNK
from .files import VersionDigest, config_size, writing
from .limits import Reserve

NAME = re.compile(r"[\w.-]{1,64}")
MAX_FILES = 8
MAX_EXPERT_NAME_LENGTH = 64


class Upload:
    """The temporary file that takes an adapter's files, one after another."""

    def __init__(self, path: Path, file: BinaryIO, reserve: Reserve) -> None:
        self.path = path
        self.size = 0
        self.reserve = reserve
        self._file = file

    async def write(self, data: bytes) -> None:
        self.reserve(self.size + len(data))
        self.size += len(data)
        with writing():
            await asyncio.to_thread(self._file.write, data)

    async def finish(self, lora: Lora) -> None:
        """Put the bytes on the disk, and fill in the adapter's version and its files' digests."""
        check_files(lora.files)
        self.reserve(self.size + config_size(lora))
        version_digest = VersionDigest(lora)
        with writing():
            self._file.flush()
            await asyncio.to_thread(os.fsync, self._file.fileno())
            self._file.seek(0)
            for file in lora.files:
                digest = hashlib.sha256()
                for offset in range(0, file.size, CHUNK):
                    chunk = await asyncio.to_thread(self._file.read, min(CHUNK, file.size - offset))
                    await asyncio.to_thread(digest.update, chunk)
                    await asyncio.to_thread(version_digest.update, chunk)
                file.sha256 = digest.hexdigest()
        lora.version = version_digest.version


@contextmanager
def new_upload(folder: Path, reserve: Reserve) -> Iterator[Upload]:
    """Yield an empty upload. Its file is deleted after this block, unless it has been moved."""
    path = folder / f".{secrets.token_hex(6)}.partial"
    with writing():
        folder.mkdir(0o700, exist_ok=True)
        file = path.open("w+b")
    with ExitStack() as stack:
        stack.callback(path.unlink, missing_ok=True)
        stack.callback(_close, file)
        yield Upload(path, file, reserve)


async def receive_declared(
    files: Sequence[LoraFile], chunks: AsyncIterator[bytes], upload: Upload
) -> Sequence[LoraFile]:
    """Receive files that were described in advance, as gRPC's are."""
    check_files(files)
    declared_bytes = sum(file.size for file in files)
    upload.reserve(declared_bytes)
    mismatch = InvalidRequest("lora arrived with other sizes than it declared")
    async for chunk in chunks:
        if upload.size + len(chunk) > declared_bytes:
            raise mismatch
        await upload.write(chunk)
    if upload.size != declared_bytes:
        raise mismatch
    return files


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidRequest(
            f"lora is named '{name:.60}'; a name has up to 64 letters, digits and . _ -"
        )


def check_files(files: Sequence[LoraFile]) -> None:
    if not 1 <= len(files) <= MAX_FILES:
        raise InvalidRequest(f"lora has {len(files)} files; it must have from 1 to {MAX_FILES}")
    for file in files:
        _check_file(file)


def _check_file(file: LoraFile) -> None:
    if not is_lora_file_name(file.name):
        raise InvalidRequest(
            f"lora has the file '{file.name:.60}'; expected NAME.safetensors, with no folder"
        )
    if not math.isfinite(file.weight) or len(file.expert) > MAX_EXPERT_NAME_LENGTH:
        raise InvalidRequest(
            f"lora file {file.name} has a weight that is not finite, or an unknown expert"
        )
    if len(file.config) > LARGEST_PEFT_CONFIG:
        limit = LARGEST_PEFT_CONFIG >> 10
        raise InvalidRequest(
            f"lora's {PEFT_CONFIG} of {file.name} is larger than the limit of {limit} KiB"
        )


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # on a full disk, closing repeats the write that has failed
        file.close()
