"""A batch's record of its outputs: JSON Lines, appended to during a run and tidied at its end."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ...api.files import UNFINISHED, locked, named_if_full, whole_file
from ...api.object_path import AnyPath
from ...api.options import MAX_SEED
from ..result import Output
from .identity import ModelIdentity

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # each record has its own. migration.py says how they differ
NAME = "manifest.jsonl"
LOCK = ".manifest.lock"
OUTPUT_NAME = re.compile(r"(\d+)(-\d+)?\.(png|mp4)")
NAMED_OUTPUT = re.compile(r"\w[\w.-]*\.(png|mp4)")
# Both limits are above what a row of a prompt file can give.
LONGEST_RECORD = 16 << 20
DEEPEST = 32
FIELD_TYPES = {
    "number": int,
    "line": int,
    "files": dict,
    "seed": int,
    "name": str,
    "extra": dict,
    "model": dict,
}


class ManifestError(ValueError):
    pass


@dataclass(slots=True)
class Entry:
    """What planning needs of a record. The rest stays in the file."""

    offset: int
    key: str
    seed: int | None  # None unless it was drawn at random
    line: int
    model: ModelIdentity | None  # None unless the row is done and its files are whole
    name: str | None  # of its files, where that came from a column

    @property
    def identity(self) -> str:
        return identity(self.key, self.name)


def identity(key: str, name: str | None) -> str:
    """What makes a row the same one in another run."""
    if name is None:
        return key
    return f"named {name.casefold()}"


class Manifest(ABC):
    """An open manifest. A row's last record counts, and `entries` is keyed by the row's number."""

    def __init__(self, folder: AnyPath, file: IO[bytes]) -> None:
        self.folder = folder
        self._file = file
        self.entries: dict[int, Entry] = {}
        self._models: dict[str, ModelIdentity] = {}
        self._untidy = False
        self._load()

    @abstractmethod
    def store(
        self, record: dict[str, Any], outputs: Mapping[str, Output], old_files: Mapping[str, None]
    ) -> None:
        """Write a finished row's outputs by their names, in place of its old files, and record it.

        A `writing` record comes first, so that the old record never vouches for the new files.
        """

    @abstractmethod
    def file_names(self) -> Iterable[str]:
        """Return the names of the files in the folder."""

    @abstractmethod
    def has_file(self, name: str) -> bool:
        """Return whether a name in the folder is taken."""

    @abstractmethod
    def replace_file(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Yield a file to write to, which gets this name in the folder once it is whole."""

    @abstractmethod
    def _size(self, name: str) -> int | None:
        """Return the size of a file in the folder, or None if it is absent."""

    def append(self, record: dict[str, Any]) -> None:
        """Add a record. One that was read from the manifest keeps its format version."""
        record = {"format_version": FORMAT_VERSION} | record
        offset = self._file.seek(0, os.SEEK_END)
        self._untidy = True
        with named_if_full(str(self.folder / NAME)):
            self._file.write(_encode(record))
            self._file.flush()
        self._index(record, offset)

    def record(self, number: int) -> dict[str, Any]:
        """A row's last record, which is empty if it has none."""
        if number not in self.entries:
            return {}
        return self._read(self.entries[number])

    def move(self, number: int, line: int) -> None:
        """Note that a row is now on another line of the prompt file."""
        entry = self.entries[number]
        if entry.line != line:
            entry.line = line
            self._untidy = True

    def annotate(self, number: int, extra: Mapping[str, Any] | None) -> None:
        """Update the user's own cells, which may change without the row being done again."""
        record = self.record(number)
        if record.pop("extra", None) == extra:
            return
        if extra:
            record["extra"] = extra
        self.append(record)

    def tidy(self) -> None:
        """Leave one record a row, in order. Nothing may be appended afterwards."""
        if not self._untidy:
            return
        with self.replace_file(NAME) as file:
            for _, entry in sorted(self.entries.items()):
                file.write(_encode(self._read(entry) | {"line": entry.line}))

    def _read(self, entry: Entry) -> dict[str, Any]:
        self._file.seek(entry.offset)
        return json.loads(self._file.readline())

    def _load(self) -> None:
        path = self.folder / NAME
        offset = self._file.seek(0)
        line = 0
        while text := self._file.readline(LONGEST_RECORD + 1):
            line += 1
            if len(text) > LONGEST_RECORD:
                raise ManifestError(
                    f"{path}: line {line} is over the limit of {LONGEST_RECORD >> 20} MiB"
                )
            try:
                if text.strip():
                    record = json.loads(text)
                    _check_depth(record)
                    self._index(record, offset)
            except ManifestError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                if _is_cut_off(text):  # a run was killed while it wrote this
                    self._file.truncate(offset)
                    return
                advice = "Delete that line to do its row again, or choose another --out"
                raise ManifestError(
                    f"{path}: line {line} is not a batch's record. {advice}"
                ) from None
            offset += len(text)
            if line != len(self.entries):
                self._untidy = True
            if not text.endswith(b"\n"):
                self._file.write(b"\n")

    def _index(self, record: dict[str, Any], offset: int) -> None:
        """Check the record at `offset`, and make it its row's entry."""
        version = record["format_version"]
        if version not in READABLE_VERSIONS:
            raise ManifestError(
                f"{self.folder / NAME} has format version {version!r:.40}; "
                "upgrade Quadtone to read it"
            )
        _check_record(record)
        model = None
        if record["status"] == "done" and self._are_whole(record["files"]):
            # Rows of one model share one description of it.
            model = self._models.setdefault(repr(record["model"]), dict(record["model"]))
        self.entries[record["number"]] = Entry(
            offset=offset,
            key=str(record["key"]),
            seed=_drawn_seed(record),
            line=record["line"],
            model=model,
            name=record.get("name"),
        )

    def _are_whole(self, files: Mapping[str, int | None]) -> bool:
        return all(self._size(name) == size for name, size in files.items())


class LocalManifest(Manifest):
    """An open manifest in a local folder."""

    folder: Path

    def store(
        self, record: dict[str, Any], outputs: Mapping[str, Output], old_files: Mapping[str, None]
    ) -> None:
        self.append(record | {"status": "writing", "files": {**old_files, **record["files"]}})
        for name, output in outputs.items():
            output.save(self.folder / name)
        for name in old_files.keys() - outputs.keys():
            (self.folder / name).unlink(missing_ok=True)
        self.append(record)

    def file_names(self) -> Iterable[str]:
        return os.listdir(self.folder)

    def has_file(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    @contextmanager
    def replace_file(self, name: str) -> Iterator[IO[bytes]]:
        with whole_file(self.folder / name) as unfinished, unfinished.open("wb") as file:
            yield file

    def _size(self, name: str) -> int | None:
        with suppress(FileNotFoundError):
            return os.stat(os.path.join(self.folder, name)).st_size
        return None


@contextmanager
def open_manifest(folder: Path) -> Iterator[LocalManifest]:
    """Holds the folder for one batch. If that records nothing, no manifest is left."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(
                locked(folder / LOCK, ManifestError(f"another batch is writing to {folder}"))
            )
            file = stack.enter_context((folder / NAME).open("a+b"))
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise ManifestError(f"cannot write to {folder}: {reason}") from None
        manifest = LocalManifest(folder, file)
        for leftover in folder.glob(UNFINISHED):  # from a run that was killed
            leftover.unlink()
        try:
            yield manifest
        finally:
            manifest.tidy()
            if not manifest.entries:
                (folder / NAME).unlink()


def _check_record(record: dict[str, Any]) -> None:
    for key, kind in FIELD_TYPES.items():
        if key in record and not isinstance(record[key], kind):
            raise ValueError(f"{key} has the wrong type")
    # These files get deleted when their row changes, so their names must not lead anywhere else.
    for name in record["files"]:
        if not NAMED_OUTPUT.fullmatch(name) or len(name.encode()) > 255:
            raise ValueError("a file's name is not an output's")
    # A row that is done again reuses its number and its seed.
    seed = _drawn_seed(record)
    if record["number"] < 1 or (seed is not None and not 0 <= seed <= MAX_SEED):
        raise ValueError("the number or the seed is out of range")


def _drawn_seed(record: dict[str, Any]) -> int | None:
    """The record's seed, if it was drawn at random."""
    seed = record["seed"]
    return seed if record.get("random_seed", True) else None


def _check_depth(value: object, levels_left: int = DEEPEST) -> None:
    if not isinstance(value, dict | list):
        return
    if levels_left == 0:
        raise ValueError("it is nested too deeply")
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        _check_depth(item, levels_left - 1)


def _is_cut_off(text: bytes) -> bool:
    """Whether a line starts as a record does, and has no end."""
    start = b'{"format_version": '
    return not text.endswith(b"\n") and start.startswith(text[: len(start)])


def _encode(record: dict[str, Any]) -> bytes:
    line = json.dumps(record, ensure_ascii=False, default=str) + "\n"
    return line.encode(errors="backslashreplace")
