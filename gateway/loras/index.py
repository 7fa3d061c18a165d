"""The file that says which version each adapter's name stands for, by model and by owner."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from ...api.catalog import ServedModel
from ...api.config import ConfigError
from ...api.errors import DiskFull
from ...api.files import whole_file
from ...api.logs import one_line
from .files import writing
from .matching import SHARED, Entry, LoraGroup, match_groups

log = logging.getLogger(__name__)

FORMAT_VERSION = 3


@dataclass(frozen=True)
class _IndexFile:
    format_version: int = FORMAT_VERSION
    follows_weights: bool = False  # see `match_groups`
    groups: list[LoraGroup] = field(default_factory=list)


_INDEX_FILE = TypeAdapter(_IndexFile)


class LoraIndex:
    """The names in a state folder. Requests see a change only after it has been written."""

    folder: Path  # set by `open`

    def __init__(self) -> None:
        self.versions: set[str] = set()  # all that a name stands for
        self._stored = _IndexFile()
        self._served: dict[str, LoraGroup] = {}  # by the name of the model's entry
        self._set_aside: list[LoraGroup] = []  # those of models that are not served

    def open(self, state_dir: Path) -> None:
        """Read what an earlier server left, or raise ConfigError."""
        self.folder = state_dir / "loras"
        try:
            self._stored = _read(self.folder / "index.json")
        except FileNotFoundError:
            self._stored = _IndexFile()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = one_line(str(error), 300)
            raise ConfigError(f"cannot read the adapters in {self.folder}: {cause}") from None
        self._served = {}
        self._set_aside = self._stored.groups
        self.versions = _versions_in(self._set_aside)

    @property
    def set_aside_versions(self) -> set[str]:
        """The versions that only models which are not served have."""
        return _versions_in(self._set_aside) - _versions_in(list(self._served.values()))

    @property
    def notice(self) -> str | None:
        """Says how many adapters are kept for models that are not served, if any are."""
        if not self._set_aside:
            return None
        count = sum(len(group) for group in self._set_aside)
        return (
            f"added LoRAs that are kept in {self.folder} for other models or other weights, "
            f"and return with those: {count}"
        )

    def group(self, model: ServedModel) -> LoraGroup:
        return self._served.get(model.entry_name, LoraGroup())

    def entries(self, model: ServedModel, owner: str) -> Mapping[str, Entry]:
        return self.group(model).by_owner.get(owner, {})

    def counts_by_key(self) -> dict[str, int]:
        """The number of adapters that each key has, in all served models together."""
        counts: dict[str, int] = {}
        for group in self._served.values():
            for owner, entries in group.by_owner.items():
                if owner != SHARED:
                    counts[owner] = counts.get(owner, 0) + len(entries)
        return counts

    def set_follows_weights(self, follows_weights: bool) -> None:
        """Store the folder's rule for matching models, which every later gateway then follows."""
        if follows_weights != self._stored.follows_weights:
            self._write(replace(self._stored, follows_weights=follows_weights))

    def check_models(self, models: Sequence[ServedModel]) -> None:
        """Raise ConfigError if a model starts with an adapter whose name a shared one has."""
        served, _ = self._match(models)
        for model in models:
            shared = served[model.entry_name].by_owner.get(SHARED, {})
            for name in model.info.loras:
                if name in shared:
                    raise ConfigError(
                        f"--lora names '{name}', and {self.folder} has an added adapter of that "
                        f"name for {model.name}"
                    )

    def follow_models(self, models: Sequence[ServedModel]) -> None:
        """Prepare to serve these models. The adapters of any other wait for its return."""
        self._served, self._set_aside = self._match(models)
        if self._groups(self._served) != self._stored.groups:
            with suppress(DiskFull):  # the next start does the same again
                self._save(self._served)
        if self.notice:
            log.warning("%s", self.notice)

    def set_entry(self, model: ServedModel, owner: str, name: str, entry: Entry | None) -> None:
        """Make a name stand for a version, or with None remove the name. Raises DiskFull."""
        entries = dict(self.entries(model, owner))
        if entry is None:
            del entries[name]
        else:
            entries[name] = entry
        group = self.group(model)
        by_owner = group.by_owner | {owner: entries}
        if not entries:
            del by_owner[owner]
        self._save(self._served | {model.entry_name: replace(group, by_owner=by_owner)})

    def times_named(self, version: str) -> int:
        """The number of models that have this version."""
        return sum(version in group.versions for group in self._groups(self._served))

    def _match(self, models: Sequence[ServedModel]) -> tuple[dict[str, LoraGroup], list[LoraGroup]]:
        return match_groups(self._groups(self._served), models, self._stored.follows_weights)

    def _groups(self, served: Mapping[str, LoraGroup]) -> list[LoraGroup]:
        """The groups that have any adapter, the most recently served first."""
        return [group for group in (*served.values(), *self._set_aside) if len(group)]

    def _save(self, served: dict[str, LoraGroup]) -> None:
        groups = self._groups(served)
        self._write(replace(self._stored, groups=groups))
        self._served = served
        self.versions = _versions_in(groups)

    def _write(self, stored: _IndexFile) -> None:
        with writing():
            self.folder.mkdir(0o700, exist_ok=True)
            with whole_file(self.folder / "index.json") as unfinished:
                unfinished.write_bytes(_INDEX_FILE.dump_json(stored, indent=2))
        self._stored = stored


def _versions_in(groups: Sequence[LoraGroup]) -> set[str]:
    return {version for group in groups for version in group.versions}


def _read(path: Path) -> _IndexFile:
    stored = json.loads(path.read_bytes())
    format_version = stored["format_version"]
    if format_version == FORMAT_VERSION:
        return _INDEX_FILE.validate_python(stored)
    if format_version == 2:
        return _migrated(stored["models"], stored.get("unlisted_name", ""))
    if format_version == 1:
        return _migrated({"": stored["loras"]}, "")
    raise ValueError(f"they have format version {format_version}; upgrade Quadtone to read them")


def _migrated(versions_by_model: dict[str, dict[str, str]], folder_name: str) -> _IndexFile:
    """Formats 1 and 2 had only shared adapters. The model of a config without `models:` was ""."""
    groups = []
    for entry_name, versions in versions_by_model.items():
        shared = {name: Entry(version) for name, version in versions.items()}
        if not shared:
            continue
        if entry_name:
            groups.append(LoraGroup({SHARED: shared}, entry_name=entry_name))
        else:
            groups.append(LoraGroup({SHARED: shared}, folder_name=folder_name))
    return _IndexFile(groups=groups)
