"""Writes an adapter's files as they arrive from a server."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..api.files import refuse_url
from ..api.lora import PEFT_CONFIG, is_lora_file_name
from ..protos.v1.api_pb2 import FetchLoraResponse, Lora, LoraFile
from ..protos.wire import WireError


class Download:
    """One attempt at FetchLora. The files stay in `staging` until all of them are whole."""

    def __init__(self, folder: Path, staging: Path) -> None:
        self._folder = folder
        self._staging = staging
        self._files: list[LoraFile] = []
        self._missing_bytes: list[int] = []  # for each file

    def add(self, response: FetchLoraResponse) -> None:
        if response.HasField("lora"):
            self._begin(response.lora)
            return
        data = response.chunk
        for index, missing in enumerate(self._missing_bytes):
            part = data[:missing]
            data = data[missing:]
            if part:
                with self._staged(index).open("ab") as file:
                    file.write(part)
                self._missing_bytes[index] -= len(part)
        if data:
            raise WireError("more data arrived than was announced")

    def result(self) -> list[Path]:
        """Check the files, and move them into the folder."""
        if not self._files or any(self._missing_bytes):
            raise WireError("the adapter was cut short")
        for index, file in enumerate(self._files):
            with self._staged(index).open("rb") as staged:
                digest = hashlib.file_digest(staged, "sha256").hexdigest()
            if file.sha256 and digest != file.sha256:
                raise WireError(f"{file.name} does not have its SHA-256")

        paths = self._destinations()
        for index, (file, path) in enumerate(zip(self._files, paths, strict=True)):
            path.parent.mkdir(exist_ok=True)
            self._staged(index).replace(path)
            if file.config:
                path.with_name(PEFT_CONFIG).write_bytes(file.config)
        return paths

    def _begin(self, lora: Lora) -> None:
        self._files = list(lora.files)
        self._missing_bytes = [file.size for file in lora.files]
        for index, file in enumerate(lora.files):
            if not is_lora_file_name(file.name):
                raise WireError(f"the adapter has a file named {file.name!r:.80}")
            self._staged(index).write_bytes(b"")

    def _destinations(self) -> list[Path]:
        """Files with equal names or different configs each get a subfolder: 0, 1 and so on."""
        names = [file.name for file in self._files]
        configs = {file.config for file in self._files}
        if len(set(names)) == len(names) and len(configs) == 1:
            return [self._folder / name for name in names]
        return [self._folder / str(index) / name for index, name in enumerate(names)]

    def _staged(self, index: int) -> Path:
        return self._staging / str(index)


@contextmanager
def downloading_to(folder: str | os.PathLike[str]) -> Iterator[Callable[[], Download]]:
    """Create a folder, and yield a function that begins an attempt to download into it."""
    refuse_url(folder)
    path = Path(os.path.expanduser(folder))
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as staging:
        yield partial(Download, path, Path(staging))
