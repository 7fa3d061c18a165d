"""What an adapter's name means to a caller, and for how long each version is kept."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...api.catalog import ServedModel
from ...api.errors import Damaged, DiskFull
from ...protos.v1.api_pb2 import Lora
from ..keys import Caller
from .files import LoraFiles, StoredLora
from .index import LoraIndex
from .matching import SHARED, Entry


class Loras:
    """The added adapters. A name means the caller's own if it has one, and else the shared one.

    Only the gateway maps names to versions, so a change takes effect on all replicas at once.
    """

    files: LoraFiles  # set by `open`

    def __init__(self) -> None:
        self.index = LoraIndex()
        self._reference_counts: Counter[str] = Counter()  # by version

    def open(self, state_dir: Path) -> None:
        """Load the adapters that an earlier server left in the state folder."""
        self.index.open(state_dir)
        self.files = LoraFiles(self.index.folder)

    def check_models(self, models: Sequence[ServedModel]) -> None:
        self.index.check_models(models)

    def follow_models(self, models: Sequence[ServedModel]) -> None:
        self.index.follow_models(models)

    def names(self, model: ServedModel, caller: Caller) -> list[str]:
        """The names that a caller may use: those of `--lora`, its own, and then the shared ones."""
        fixed = [name for name in model.info.loras if caller.sees(name)]
        own = sorted(self.index.entries(model, caller.name))
        shared = sorted(name for name in self.index.entries(model, SHARED) if caller.sees(name))
        return list(dict.fromkeys([*fixed, *own, *shared]))

    def owner_of(self, name: str, model: ServedModel, caller: Caller) -> str | None:
        """The owner of the added adapter that a name means to a caller, if it means one."""
        if name in self.index.entries(model, caller.name):
            return caller.name
        if name in self.index.entries(model, SHARED) and caller.sees(name):
            return SHARED
        return None

    def sees_shared(self, name: str, model: ServedModel, caller: Caller) -> bool:
        """Whether a caller may use a shared adapter of this name, added or from `--lora`."""
        exists = name in model.info.loras or name in self.index.entries(model, SHARED)
        return exists and caller.sees(name)

    def versions(self, names: Iterable[str], model: ServedModel, caller: Caller) -> dict[str, str]:
        """The current version of each added adapter among the names that a caller gave."""
        versions = {}
        for name in names:
            owner = self.owner_of(name, model, caller)
            if owner is not None:
                versions[name] = self.index.entries(model, owner)[name].version
        return versions

    def describe(self, name: str, model: ServedModel, owner: str) -> Lora:
        """Describe an adapter. Of one that the server was started with, only the name is known.

        A damaged one has no files. It is listed so that it can be removed or replaced.
        """
        lora = Lora(name=name, owner=owner)
        entry = self.index.entries(model, owner).get(name)
        if entry is not None:
            lora.version = entry.version
            with suppress(Damaged):
                lora.CopyFrom(self.files.find(name, entry.version).lora)
        lora.model = model.name
        return lora

    def retain(self, versions: Iterable[str]) -> None:
        """Keep these versions on the disk until `release`, even if their names are replaced."""
        self._reference_counts.update(versions)

    def release(self, versions: Collection[str]) -> None:
        for version in versions:
            self._reference_counts[version] -= 1
            if self._reference_counts[version] <= 0:
                del self._reference_counts[version]
        self._delete_unless_needed(versions)

    @contextmanager
    def holding(self, versions: Mapping[str, str]) -> Iterator[dict[str, StoredLora]]:
        """Retain a version of each name inside this block, and yield them by name."""
        self.retain(versions.values())
        try:
            yield {name: self.files.find(name, version) for name, version in versions.items()}
        finally:
            self.release(versions.values())

    def publish(self, name: str, model: ServedModel, owner: str, entry: Entry) -> None:
        """Make a stored version the one that its name stands for."""
        replaced = self.index.entries(model, owner).get(name)
        self.index.set_entry(model, owner, name, entry)
        if replaced is not None:
            self._delete_unless_needed([replaced.version])

    def remove(self, name: str, model: ServedModel, owner: str) -> None:
        version = self.index.entries(model, owner)[name].version
        try:
            self.index.set_entry(model, owner, name, None)
        except DiskFull:  # only its own files can make room for the new index
            if version in self._reference_counts or self.index.times_named(version) > 1:
                raise
            self.files.delete(version)
            self.index.set_entry(model, owner, name, None)
        self._delete_unless_needed([version])

    def sweep(self) -> None:
        """Delete what an earlier gateway left and nothing needs. No upload may be in progress."""
        self._delete_unless_needed(self.files.versions_on_disk())
        self.files.delete_unfinished()

    def bytes_by_key(self) -> Counter[str]:
        """The room that each key's adapters take, with removed ones that a request still holds.

        Those of a model that is not served do not count, because their owner cannot remove them.
        """
        set_aside = self.index.set_aside_versions
        used: Counter[str] = Counter()
        for version, stored in self.files.versions.items():
            if stored.lora.owner != SHARED and version not in set_aside:
                used[stored.lora.owner] += stored.disk_bytes
        return used

    def _delete_unless_needed(self, versions: Iterable[str]) -> None:
        for version in versions:
            if version not in self._reference_counts and version not in self.index.versions:
                self.files.delete(version)
