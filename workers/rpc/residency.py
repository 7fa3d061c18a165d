"""Which model a rank runs, and which others it holds in host memory.

The most recently used parts are kept, within `model_cache_gib`. All ranks count a part at the same
size and share every failure, so they hold the same parts. A failed load leaves the replica with no
model, but with its other parts. Added adapters are dropped when their part leaves the device, and
the gateway sends them again.
"""

import gc
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from ...api.catalog import StageSpec
from ...api.errors import RequestTooLarge, ServiceError, StageFailed, error_named
from ...protos.internal.stage_pb2 import Switched
from ..engine.interface import Engine, OnLoad
from ..errors import WorkerBroken
from .adapters import HeldAdapters

if TYPE_CHECKING:
    from ..parallel.group import ReplicaGroup

log = logging.getLogger(__name__)

LoadStage = Callable[[StageSpec, OnLoad], Engine]


class SwitchFailed(Exception):
    """A switch failed on all ranks together, so the replica can still run other models."""

    def __init__(self, cause: ServiceError) -> None:
        super().__init__(str(cause))
        self.cause = cause


@dataclass(eq=False)
class HeldPart:
    """A loaded part. Apart from its engine, it is the same on every rank."""

    key: str
    engine: Engine
    adapters: HeldAdapters
    # The host memory that counts against the budget now: the most that any rank takes.
    charged_bytes: int = 0
    has_host_copy: bool = False


class Residency:
    """Runs one model at a time, and keeps the most recently used parts in host memory.

    `budget` is the bytes of host memory for idle parts, and for the copy of the part on the GPU.
    Every rank makes the same calls. They count a part at the same size and share each failure, so
    they all hold the same parts.
    """

    def __init__(
        self, load: LoadStage, budget: int = 0, group: "ReplicaGroup | None" = None
    ) -> None:
        self._load = load
        self._budget = budget
        self._group = group
        self._parts: dict[str, HeldPart] = {}  # the least recently used first
        self._active: HeldPart | None = None  # the part that has the device
        self.model_id = ""  # empty while it has no model

    @property
    def engine(self) -> Engine | None:
        """The engine that has the device, if any has. Any thread may read this."""
        active = self._active
        if active is None:
            return None
        return active.engine

    @property
    def active(self) -> HeldPart:
        """The part of the model that it runs. Call this only while it has a model."""
        assert self._active is not None
        return self._active

    def start_with(self, spec: StageSpec, on_load: OnLoad = lambda share: None) -> None:
        """Load the model that the replica starts with. An error is raised as it is."""
        on_load(0.0)
        self._read(spec, on_load)
        self._active = self._parts[spec.part]
        self._active.engine.use_model(spec)
        self._record_model(spec)

    def switch(self, spec: StageSpec | None, unload: Collection[str], on_load: OnLoad) -> Switched:
        """Drop the parts in `unload`, and then run the model of `spec`, if one is given.

        After SwitchFailed the replica has no model.
        """
        for key in unload:
            self._drop(key)
        source = "device"
        if spec is not None:
            source = self._switch_to(spec, on_load)

        switched = Switched(held_parts=list(self._parts), source=source)
        if self.model_id:
            switched.model_id = self.model_id
            switched.part = self.active.key
            switched.worker = self.active.engine.describe().SerializeToString()
        return switched

    def _switch_to(self, spec: StageSpec, on_load: OnLoad) -> str:
        """Make a model the one that runs, and return where its weights came from."""
        on_load(0.0)  # from here on, the gateway blames the model if a rank is lost
        self.model_id = ""
        if self._active is not None and self._active.key == spec.part:
            self._activate(spec)
            return "device"

        # A replica that has only ever had one part may never need a copy of it.
        latest = next(reversed(self._parts), None)
        self._vacate_device(spec.part)
        if spec.part in self._parts:
            try:
                self._activate(spec)
            except SwitchFailed:
                self._vacate_device("")
                raise
            return "host"

        try:
            self._on_all_ranks(partial(self._read, spec, on_load))
            self._activate(spec)
        except SwitchFailed:
            self._drop(spec.part)
            raise
        if latest is not None:
            self._copy_ahead(self.active, keep=latest)
        return "files"

    def _read(self, spec: StageSpec, on_load: OnLoad) -> None:
        engine = self._load(spec, on_load)
        self._parts[spec.part] = HeldPart(spec.part, engine, HeldAdapters(engine, self._group))

    def _activate(self, spec: StageSpec) -> None:
        part = self._parts.pop(spec.part)
        self._parts[spec.part] = part
        self._active = part
        if not part.has_host_copy:
            part.charged_bytes = 0
        self._on_all_ranks(partial(part.engine.use_model, spec))
        self._record_model(spec)

    def _record_model(self, spec: StageSpec) -> None:
        self.active.adapters.model_id = spec.model_id
        self.model_id = spec.model_id

    def _vacate_device(self, next_key: str) -> None:
        """Park the active part in host memory, or drop it if the budget has no room for it."""
        part = self._active
        if part is None:
            return
        following = self._parts.get(next_key)
        if following is not None and not following.has_host_copy:
            following.charged_bytes = 0  # it is about to run from where it lies
        if not self._charge(part, keep=next_key):
            self._drop(part.key)
            return

        part.adapters.evict_all()
        needs_copy = self._needs_host_copy(part)
        try:
            self._on_all_ranks(part.engine.park)
        except SwitchFailed as failure:
            log.warning("A model could not be kept in host memory: %s", failure)
            self._drop(part.key)
            return
        part.has_host_copy = needs_copy
        self._active = None

    def _copy_ahead(self, part: HeldPart, keep: str) -> None:
        """Make a new part's host copy as part of its load, so that no later switch waits for it."""
        if not self._needs_host_copy(part) or not self._charge(part, keep):
            return
        part.has_host_copy = True
        try:
            self._on_all_ranks(part.engine.copy_to_host)
        except SwitchFailed as failure:
            log.warning("A model could not be copied to host memory: %s", failure)

    def _needs_host_copy(self, part: HeldPart) -> bool:
        """Whether the part runs on weights that are not in host memory anyway, on any rank."""
        return bool(self._largest(not part.engine.runs_from_host()))

    def _charge(self, part: HeldPart, keep: str) -> bool:
        """Count a part against the budget, and evict the least recently used others for it.

        If it would not fit even beside `keep` alone, this evicts nothing and returns False.
        """
        size = self._largest(part.engine.host_bytes())
        room = self._budget - size
        if keep in self._parts:
            room -= self._parts[keep].charged_bytes
        if room < 0:
            return False

        others = [key for key in self._parts if key not in (part.key, keep)]
        while sum(self._parts[key].charged_bytes for key in others) > room:
            self._drop(others.pop(0))
        part.charged_bytes = size
        return True

    def _drop(self, key: str) -> None:
        part = self._parts.pop(key, None)
        if part is None:
            return
        if part is self._active:
            self._active = None
            self.model_id = ""
        part.engine.close()

    def _largest(self, number: int) -> int:
        if self._group is None:
            return number
        return self._group.largest(int(number))

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        """Do work that has no collectives. If it fails on any rank, all raise SwitchFailed."""
        failure = ""
        try:
            work()
        except WorkerBroken:
            raise
        except Exception as error:
            log.debug("switching failed", exc_info=True)
            failure = _describe_failure(error)
        if failure:
            gc.collect()  # a model that was half loaded refers to itself
        if self._group is not None:
            self._group.wait_for_all()
            failure = self._group.any_text(failure)
        if failure:
            kind, _, message = failure.partition(" ")
            raise SwitchFailed(error_named(kind, message))


def _describe_failure(error: Exception) -> str:
    """The name of the caller's error and its message, as one text that ranks can exchange."""
    if isinstance(error, MemoryError):
        return f"{RequestTooLarge.__name__} there is no memory for the model. {error}"
    if isinstance(error, ValueError):
        return f"{StageFailed.__name__} {error}"
    return f"{StageFailed.__name__} {type(error).__name__}: {error}"
