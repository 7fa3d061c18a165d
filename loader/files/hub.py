"""Where files come from: this machine or the Hugging Face hub."""

import os
import re
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import CheckpointError, HubUnavailable
from .checkpoint import WEIGHTS, Checkpoint, open_checkpoint, weight_files
from .remote import HubFile, Snapshot
from .stamps import Stamp

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja")

# What some sources were found to be: a `Snapshot` for each `repo@revision`, and a `Stamp` for each local file. Sources
# that are given the same pins load the same bytes or refuse. The values are dicts, so that holding them needs no torch.
Pins = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Source:
    """A file or folder. It is plain data, so that each node can fetch its own copy."""

    path: str  # on this machine, or inside the repository
    repo: str | None = None
    revision: str | None = None
    pins: Pins = field(default_factory=dict, compare=False, repr=False)  # the first use of a repository adds its commit

    @classmethod
    def parse(cls, text: str | Path, revision: str | None = None, pins: Pins | None = None) -> "Source":
        """A local path, or a hub `owner/repo[/file]`."""
        path, pins = Path(os.path.expanduser(text)), {} if pins is None else pins
        if str(text) and os.path.exists(path):  # Path's own methods raise on an unknown user or a long name
            return cls(str(path.absolute()), pins=pins)
        match = HUB_ID.fullmatch(str(text).rstrip("/"))
        if not match or isinstance(text, Path) or match[1].endswith(WEIGHTS):
            raise CheckpointError(f"'{text!s:.400}' does not exist, and is not a Hugging Face id such as owner/name")
        return cls(match[2] or "", match[1], revision, pins)

    def __truediv__(self, name: str) -> "Source":
        return replace(self, path=str(PurePosixPath(self.path, name)))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.path)))

    def pin(self) -> None:
        """Note the commit, or the state of the local files."""
        if self.repo is None:
            self.pins.update({str(file): asdict(Stamp.of(file)) for file in self._local_files()})
        else:
            self._snapshot(self.repo)

    def fetch(self, weights: bool = True) -> Path:
        """The local path, after downloading this file, or the files directly inside this folder.

        Local files are checked against their pins instead.
        """
        if self.repo is None:
            for file in self._local_files():
                if str(file) in self.pins and (weights or file.suffix not in WEIGHTS):
                    Stamp(**self.pins[str(file)]).check(file)
            return Path(self.path)
        snapshot = self._snapshot(self.repo)
        side, stored = self._files(snapshot)
        snapshot.download(side)
        path = snapshot.root / self.path
        if weights and stored:
            candidates = [snapshot.root / name for name in stored]
            chosen = [path] if path in candidates else weight_files(path, candidates)[0]
            snapshot.download([file.relative_to(snapshot.root).as_posix() for file in chosen])
        snapshot.serve_offline(replace=weights and bool(stored))
        return path

    def open(self) -> Checkpoint:
        """Reads only the headers of files on the hub, which is enough for a plan. Its `fetch` downloads the rest."""
        if self.repo is None:
            return open_checkpoint(self.fetch())
        path, snapshot = self.fetch(weights=False), self._snapshot(self.repo)
        (snapshot.root / self._folder(snapshot)).mkdir(parents=True, exist_ok=True)
        files = [HubFile(snapshot, name) for name in self._files(snapshot)[1]]
        if snapshot.outage and not files:
            raise self._not_cached(snapshot.outage)
        remote = {file.local: file for file in files if not file.local.exists()}
        return replace(open_checkpoint(path, remote), fetch=self.fetch)

    def _local_files(self) -> list[Path]:
        path = Path(self.path)
        if path.is_dir():
            files = [file for file in path.glob("[!.]*") if file.suffix in WEIGHTS or _is_side_file(file.name)]
        else:
            alone = sum(file.suffix in WEIGHTS for file in path.parent.glob("[!.]*")) == 1
            files = [path, *(path.parent.glob("*config.json") if alone else ())]
        return [file for file in files if file.is_file()]

    def _snapshot(self, repo: str) -> Snapshot:
        revision = self.revision or "main"
        if (key := f"{repo}@{revision}") not in self.pins:
            self.pins[key] = asdict(Snapshot.resolve(repo, revision))
        return Snapshot(**self.pins[key])

    def _folder(self, snapshot: Snapshot) -> PurePosixPath:
        path = PurePosixPath(self.path)
        return path.parent if self.path in snapshot.files else path

    def _files(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        """The small files that describe this source, and all the files of weights in its folder."""
        if not (inside := snapshot.inside(self._folder(snapshot))):
            if snapshot.outage:
                raise self._not_cached(snapshot.outage)
            raise CheckpointError(f"{self.repo} has no file or folder named '{self.path}'")
        side, stored = list(filter(_is_side_file, inside)), [name for name in inside if name.endswith(WEIGHTS)]
        if self.path not in inside:
            return side, stored
        if self.path in side:
            return [self.path], []
        if self.path not in stored:
            raise CheckpointError(
                f"{self} is not a safetensors file or a GGUF file, and no other kind of weights is opened"
            )
        # The JSON files beside a file describe it only if it is the only one there.
        return side if len(stored) == 1 else [], stored

    def _not_cached(self, outage: str) -> HubUnavailable:
        return HubUnavailable(f"'{self}' is not in this machine's cache, and Hugging Face is out of reach ({outage})")


def _is_side_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in SIDE_FILES)
