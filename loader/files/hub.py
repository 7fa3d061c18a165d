"""Where files come from: this machine or the Hugging Face hub."""

import glob
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from ..errors import CheckpointError
from .checkpoint import WEIGHTS, Checkpoint, folder_weights, open_checkpoint
from .header import LocalFile

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja")
TIMEOUT = 20  # seconds to wait for the hub's answer, before turning to the cache
LISTING_LIFE = 300  # seconds for which one listing serves all the components of a pipeline

Pins = dict[tuple[str, str | None], str]  # the commit of a repository's revision
seen: Pins = {}  # what this process has found
pinned: Pins = {}  # what it must use: a worker that starts after a push must load the weights that its peers did


@dataclass(frozen=True)
class Source:
    """A file or folder. It is plain data, so that each node can fetch its own copy."""

    path: str  # on this machine, or inside the repository
    repo: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, text: str | Path, revision: str | None = None) -> "Source":
        """A local path, or a hub `owner/repo[/file]`."""
        path = Path(text).expanduser()
        if str(text) and path.exists():
            return cls(str(path.absolute()))
        match = HUB_ID.fullmatch(str(text).rstrip("/"))
        if not match or isinstance(text, Path) or match[1].endswith(WEIGHTS):
            raise CheckpointError(f"'{text}' does not exist, and is not a Hugging Face id such as owner/name")
        return cls(match[2] or "", match[1], revision)

    def __truediv__(self, name: str) -> "Source":
        return replace(self, path=str(PurePosixPath(self.path, name)))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.path)))

    def fetch(self, weights: bool = True) -> Path:
        """The local path, after downloading this file, or the files directly inside this folder."""
        if self.repo is None:
            return Path(self.path)
        return self._download(self._listing(self.repo), weights) / self.path

    def open(self) -> Checkpoint:
        """Reads only the headers of files on the hub, which is enough for a plan. Its `fetch` downloads the rest."""
        if self.repo is None:
            return open_checkpoint(Path(self.path))
        listing = self._listing(self.repo)
        root, folder = self._download(listing, weights=False), self._folder(listing)
        (root / folder).mkdir(parents=True, exist_ok=True)
        stored = [name for name in listing.inside(folder) if name.endswith(WEIGHTS)]
        if listing.outage and not stored:
            raise self._not_cached(listing.outage)
        remote = {
            root / name: HubFile(self.repo, root.name, name, listing.sizes[name], root / name)
            for name in stored
            if not (root / name).exists()
        }
        return replace(open_checkpoint(root / self.path, remote), fetch=self.fetch)

    def _listing(self, repo: str) -> "Listing":
        from huggingface_hub import constants

        with _explained(repo):
            listing = _list(repo, self._revision(repo), constants.HF_HUB_CACHE, int(time.monotonic() // LISTING_LIFE))
        seen[repo, self.revision] = listing.root.name
        return listing

    def _revision(self, repo: str) -> str | None:
        return pinned.get((repo, self.revision), self.revision)

    def _folder(self, listing: "Listing") -> PurePosixPath:
        path = PurePosixPath(self.path)
        return path.parent if self.path in listing.sizes else path

    def _wanted(self, listing: "Listing", weights: bool) -> list[str]:
        if not (inside := listing.inside(self._folder(listing))):
            if listing.outage:
                raise self._not_cached(listing.outage)
            raise CheckpointError(f"{self.repo} has no file or folder named '{self.path}'")
        side = [name for name in inside if any(fnmatchcase(name, pattern) for pattern in SIDE_FILES)]
        stored = [name for name in inside if name.endswith(WEIGHTS)]
        if self.path not in listing.sizes:
            return side + (folder_weights(self, stored) if weights else [])
        if self.path in side:
            return [self.path]
        if self.path not in stored:
            raise CheckpointError(
                f"{self} is not a safetensors file or a GGUF file, and no other kind of weights is opened"
            )
        # The JSON files beside a file describe it only if it is the only one there.
        return (side if len(stored) == 1 else []) + ([self.path] if weights else [])

    def _download(self, listing: "Listing", weights: bool) -> Path:
        """The root of the local copy. The library shows progress, and its locks make one process do the work."""
        from huggingface_hub import snapshot_download

        wanted = self._wanted(listing, weights)
        if all((listing.root / name).exists() for name in wanted):
            return listing.root
        with _explained(listing.repo):
            patterns = list(map(glob.escape, wanted))
            return Path(snapshot_download(listing.repo, revision=self._revision(listing.repo), allow_patterns=patterns))

    def _not_cached(self, outage: str) -> CheckpointError:
        return CheckpointError(f"'{self}' is not in this machine's cache, and Hugging Face is out of reach ({outage})")


@dataclass(frozen=True)
class Listing:
    """The files of one commit of a repository."""

    repo: str
    root: Path  # this commit's folder in the cache
    sizes: dict[str, int]  # of every file, by its path
    outage: str | None = None  # why the hub did not answer. Then these are the files in the cache

    def inside(self, folder: PurePosixPath) -> list[str]:
        return [name for name in self.sizes if PurePosixPath(name).parent == folder]


@dataclass(frozen=True)
class HubFile:
    """A file that is read by ranged requests until it has been downloaded."""

    repo: str
    commit: str
    name: str
    size: int
    local: Path

    def read(self, start: int, stop: int) -> memoryview:
        if self.local.exists():
            return LocalFile(self.local).read(start, stop)
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self.repo, self.name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with _explained(self.repo), get_session().stream("GET", url, headers=headers, timeout=TIMEOUT) as response:
            hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # some mirrors ignore the range
            for chunk in response.iter_bytes():
                data += chunk[max(0, start - position) : stop - position]
                if (position := position + len(chunk)) >= stop:
                    return memoryview(data)
        raise CheckpointError(f"{self} is truncated: the hub sent {len(data)} of bytes {start} to {stop}")

    def __str__(self) -> str:
        return f"{self.repo}/{self.name}"


@lru_cache(maxsize=32)
def _list(repo: str, revision: str | None, cache: str, period: int) -> Listing:
    """`period` only makes the remembered answer expire."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.hf_api import RepoFile

    folder = Path(cache).expanduser().resolve() / f"models--{repo.replace('/', '--')}"
    try:
        commit = str(HfApi().model_info(repo, revision=revision, timeout=TIMEOUT).sha)
        # Mirrors may leave the sizes out of that answer.
        tree = HfApi().list_repo_tree(repo, recursive=True, revision=commit)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except errors.RevisionNotFoundError:
        raise
    except (OSError, errors.HTTPError) as error:
        ref = folder / "refs" / (revision or "main")
        root = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else ref.name)
        if not root.is_dir():
            raise
        cached = {file.relative_to(root).as_posix(): file.stat().st_size for file in root.rglob("*") if file.is_file()}
        return Listing(repo, root, cached, _first_line(error))
    return Listing(repo, folder / "snapshots" / commit, sizes)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated: accept its licence on huggingface.co, then set HF_TOKEN or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repo} has no such revision; give a branch, a tag or a commit") from error
    except (OSError, errors.HTTPError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"'{repo}' is not on this machine, and Hugging Face did not provide it ({_first_line(error)}). "
            "Check the name and the network; a private model needs HF_TOKEN"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
