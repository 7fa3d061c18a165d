"""The adapters that were added to a running server, as one rank holds them.

The gateway keeps every adapter's files, and sends one again whenever a replica lacks it.
"""

import math
import os
import tempfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ...api.errors import InvalidRequest, RequestTooLarge, ServiceError, StageFailed
from ...api.lora import PEFT_CONFIG, LoraOption, versioned
from ...protos.internal.stage_pb2 import KeyShare, LoadRequest, LoadResponse
from ...protos.v1.api_pb2 import Lora
from ..engine.interface import AdapterReport, Engine
from ..errors import WorkerBroken

if TYPE_CHECKING:
    from ..parallel.group import ReplicaGroup

# Adapters that change nothing in a stage take almost no room there, but callers can add any number.
MOST_WEIGHTLESS = 1000


class HeldAdapters:
    """Keeps the most recently used adapters in the engine, within a limit of bytes.

    An adapter counts towards the share of each API key that has used it. Those of a key that is
    within its share are dropped last, so a key that uses many displaces its own.

    All ranks count an adapter at the same size, so they all drop the same ones. Models that share
    the engine share the limit, but each sees only the adapters that were loaded for it.
    """

    def __init__(self, engine: Engine, group: "ReplicaGroup | None") -> None:
        self._engine = engine
        self._group = group
        # Each adapter's size, the least recently used first.
        # One that changes nothing in this stage is in `_weightless` instead, in the same order.
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._weightless: OrderedDict[str, None] = OrderedDict()
        self._users: dict[str, set[str]] = {}  # for each in `_sizes`, the keys that have used it
        self._shares: dict[str, float] = {}  # by key
        self._owners: dict[str, str] = {}  # the id of the model that each was loaded for
        self.model_id = ""  # of the model that the engine runs now

    def __contains__(self, name: str) -> bool:
        return self._owners.get(name) == self.model_id

    def evict_all(self) -> None:
        """Drop every adapter that takes room on the device."""
        for name in list(self._sizes):
            self._remove(name)

    def mark_used(self, names: Iterable[str], key: KeyShare) -> None:
        self._shares[key.name] = key.share
        for name in names:
            if name in self._sizes:
                self._sizes.move_to_end(name)
                self._users[name].add(key.name)
            elif name in self._weightless:
                self._weightless.move_to_end(name)

    def load(self, request: LoadRequest, data: bytes) -> LoadResponse:
        """Load an adapter on every rank, or on none.

        A refusal is returned and not raised, because it leaves the ranks in step.
        """
        lora = Lora.FromString(request.lora)
        name = versioned(lora.name, lora.version)
        if name in self._owners:
            self._remove(name)
        self.mark_used(request.keep, request.key_share)
        self._make_room(request, request.keep, len(data))

        report = None
        refusal = ""
        try:
            report = self._add_to_engine(name, lora, data, request.largest or math.inf)
        except ServiceError as error:
            refusal = f"{type(error).__name__} {error}"
        size = report.nbytes if report else 0
        if self._group is not None:
            size = self._group.largest(size)
            refusal = self._group.any_text(refusal)

        if report is None or refusal:
            if report is not None:
                self._engine.remove_adapter(name)
            kind, _, message = refusal.partition(" ")
            return LoadResponse(failure_kind=kind, failure=message)

        self._owners[name] = self.model_id
        if size:
            self._sizes[name] = size
            self._users[name] = {request.key_share.name}
        else:
            self._weightless[name] = None
        self._make_room(request, [*request.keep, name], 0)
        if len(self._weightless) > MOST_WEIGHTLESS:
            self._remove(next(iter(self._weightless)))
        return LoadResponse(changed=report.changed, unused=report.unused, memory_bytes=size)

    def _add_to_engine(self, name: str, lora: Lora, data: bytes, max_bytes: float) -> AdapterReport:
        if len(data) != sum(file.size for file in lora.files):
            raise StageFailed(f"the adapter '{lora.name}' did not arrive whole")
        with tempfile.TemporaryDirectory(prefix="quadtone-lora-") as folder:
            try:
                return self._engine.add_adapter(name, _unpack(lora, data, Path(folder)), max_bytes)
            except WorkerBroken:
                raise
            except ValueError as error:
                cause = str(error)
                for index in range(len(lora.files)):
                    cause = cause.replace(os.path.join(folder, str(index), ""), "")
                raise InvalidRequest(f"lora '{lora.name}': {cause}") from None
            except MemoryError as error:
                raise RequestTooLarge(
                    f"there is no memory for the adapter '{lora.name}'. "
                    f"Lower lora_cache_mib. {error}"
                ) from None
            except Exception as error:  # noqa: BLE001
                raise StageFailed(
                    f"the adapter '{lora.name}' could not be loaded: "
                    f"{type(error).__name__}: {error}"
                ) from None

    def _make_room(self, request: LoadRequest, keep: Collection[str], incoming: int) -> None:
        """Evict adapters until `incoming` more bytes fit the limit, but none of `keep`."""
        while sum(self._sizes.values()) + incoming > request.limit:
            candidates = [name for name in self._sizes if name not in keep]
            if not candidates:
                return
            within_share = self._keys_within_share(request, incoming)
            unprotected = [name for name in candidates if not self._users[name] & within_share]
            if unprotected:
                candidates = unprotected
            self._remove(candidates[0])

    def _keys_within_share(self, request: LoadRequest, incoming: int) -> set[str]:
        used = Counter({request.key_share.name: incoming})
        for name, size in self._sizes.items():
            for key in self._users[name]:
                used[key] += size
        return {key for key, size in used.items() if size <= request.limit * self._shares[key]}

    def _remove(self, name: str) -> None:
        self._sizes.pop(name, None)
        self._users.pop(name, None)
        self._weightless.pop(name, None)
        del self._owners[name]
        self._engine.remove_adapter(name)


def _unpack(lora: Lora, data: bytes, folder: Path) -> list[LoraOption]:
    """Write each file as it lay at the client. Its name and neighbours decide how it is read."""
    options = []
    offset = 0
    for index, file in enumerate(lora.files):
        path = folder / str(index) / file.name
        path.parent.mkdir()
        if file.config:
            path.with_name(PEFT_CONFIG).write_bytes(file.config)
        if file.config_is_shared:
            path.with_name("a.safetensors").touch()
            if file.name == "a.safetensors":
                path.with_name("b.safetensors").touch()
        path.write_bytes(memoryview(data)[offset : offset + file.size])
        offset += file.size

        weight = file.weight if file.HasField("weight") else 1.0
        options.append(LoraOption(lora.name, str(path), weight, file.expert or None))
    return options
