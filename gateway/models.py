"""The models that the gateway serves, by name, and those that are coming or going."""

import difflib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..api.catalog import OPENAI_NAMES, Catalog, ServedModel
from ..api.errors import NotFound
from ..api.model_info import ModelInfo
from ..api.options import DENOISE
from ..api.weights import changed_weights
from ..protos.v1.api_pb2 import Job
from .keys import Caller
from .scheduling.load_failures import LoadFailures
from .time_left import LastDecode

NAMES_SHOWN = 8


@dataclass(eq=False)
class ModelState:
    """A model under one name, and what the gateway has learned of it."""

    served: ServedModel
    # False while it is being tried before it takes its name, and after it has lost that name.
    has_name: bool = True
    users: int = 0  # the accepted requests and jobs that have not ended
    last_used_at: float = -math.inf
    usual_seconds: dict[str, float] = field(default_factory=dict)  # of one output, by stage
    last_decode: LastDecode = field(default_factory=LastDecode)
    denoiser_switches: Counter[str] = field(default_factory=Counter)  # by the weights' source
    load_failures: LoadFailures = field(default_factory=LoadFailures)
    # A replica failed, or was lost, while it warmed up with this model, which has not run since.
    has_failed_a_warm_up: bool = False

    @property
    def name(self) -> str:
        return self.served.name

    @property
    def info(self) -> ModelInfo:
        return self.served.info

    def has(self, part: str) -> bool:
        return part in self.served.parts.values()

    def record_run(self, stage: str, seconds: float) -> None:
        usual = self.usual_seconds.get(stage, seconds)
        self.usual_seconds[stage] = 0.75 * usual + 0.25 * seconds
        self.has_failed_a_warm_up = False


class Models:
    """Finds the model that a request or a job means, and keeps it for as long as they need it.

    What a request looks up is indexed when the models change, so that it does not take longer with
    more of them.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.named = [ModelState(served) for served in catalog.models]  # the default first
        self._unnamed = [ModelState(served, has_name=False) for served in catalog.retired]
        self._index()

    def __iter__(self) -> Iterator[ModelState]:
        yield from self.named
        yield from self._unnamed

    def find(self, name: str, caller: Caller) -> ModelState:
        """The model of a name or an alias. One that the caller may not use is not found."""
        model = self._by_name.get(name)
        if model is not None and caller.may_use(model.name):
            return model
        if not name or OPENAI_NAMES.fullmatch(name):
            for model in self.named:
                if caller.may_use(model.name):
                    return model
        raise NotFound(_not_found_message(name, self.visible_to(caller)))

    def visible_to(self, caller: Caller) -> list[ModelState]:
        return [model for model in self.named if caller.may_use(model.name)]

    def of_job(self, job: Job) -> ModelState | None:
        """The model that a job was accepted for, or after a restart one with the same weights."""
        same_files = self.with_id(job.model_id)
        for model in same_files:
            if model.name == job.model:
                return model
        if same_files:
            return same_files[0]
        if not job.weights:  # an earlier version stored it
            return self.with_name_of(job)
        for candidate in (self.with_name_of(job), *self.named):
            if candidate and not changed_weights(job.weights, candidate.served.weights):
                return candidate
        return None

    def with_name_of(self, job: Job) -> ModelState | None:
        """The model that now has the name of a job's model, whatever its weights are."""
        if job.model_id and job.model in self._by_name:
            return self._by_name[job.model]
        # A config without `models:` names its model after the folder or the repository.
        return next((model for model in self.named if model.info.name == job.model), None)

    def with_id(self, id: str) -> list[ModelState]:
        return self._by_id.get(id, [])

    def with_part(self, part: str) -> list[ModelState]:
        return self._by_part.get(part, [])

    def in_pool(self, pool: str) -> list[ModelState]:
        return self.by_pool.get(pool, [])

    def retain(self, model: ModelState) -> None:
        model.users += 1

    def release(self, model: ModelState) -> None:
        model.users -= 1
        model.last_used_at = time.monotonic()
        if not model.users and not model.has_name:
            self.forget_unused()

    def forget_unused(self) -> None:
        """Forget the models that have neither a name nor a user."""
        self._unnamed = [model for model in self._unnamed if model.users]
        self._index()

    @contextmanager
    def holding(self, model: ModelState) -> Iterator[None]:
        """Go on serving a model inside this block, even if it loses its name."""
        self.retain(model)
        try:
            yield
        finally:
            self.release(model)

    @contextmanager
    def trying(self, candidates: Sequence[ServedModel]) -> Iterator[list[ModelState]]:
        """Make models known without their names. They are forgotten unless `rename` takes them."""
        models = [ModelState(served, has_name=False, users=1) for served in candidates]
        self._unnamed += models
        self._index()
        try:
            yield models
        finally:
            for model in models:
                self.release(model)

    def rename(self, wanted: Sequence[ServedModel]) -> None:
        """Give all names to these models at once. Another model stays while it has users."""
        others = dict.fromkeys(self)
        by_identity = {(model.name, model.served.id): model for model in self}
        self.named = []
        for served in wanted:
            model = by_identity.get((served.name, served.id)) or ModelState(served)
            others.pop(model, None)
            model.served = served
            model.has_name = True
            self.named.append(model)
        for model in others:
            model.has_name = False
        self._unnamed = list(others)
        self.forget_unused()

    def _index(self) -> None:
        self._by_name: dict[str, ModelState] = {}
        for model in self.named:
            self._by_name |= dict.fromkeys(model.served.source_names, model)
            self._by_name |= dict.fromkeys(model.served.aliases, model)
        self._by_name |= {model.name: model for model in self.named}

        self._by_id: dict[str, list[ModelState]] = defaultdict(list)
        self._by_part: dict[str, list[ModelState]] = defaultdict(list)
        self.by_pool: dict[str, list[ModelState]] = defaultdict(list)
        self.stage_of_pool: dict[str, str] = {}
        for model in self:
            self._by_id[model.served.id].append(model)
            for stage in model.info.stages:
                pool = model.served.pools[stage]
                self._by_part[model.served.parts[stage]].append(model)
                self.by_pool[pool].append(model)
                self.stage_of_pool[pool] = stage

        # By pool and part: the number of denoisers that must keep it.
        self.reserved: Counter[tuple[str, str]] = Counter()
        # The sets of pools that some model needs, unless it is loaded on demand.
        self.pipelines: set[frozenset[str]] = set()
        for model in self.named:
            served = model.served
            if served.min_replicas:
                self.reserved[served.pools[DENOISE], served.parts[DENOISE]] += served.min_replicas
            if not served.is_on_demand:
                self.pipelines.add(frozenset(served.pools.values()))

        self.catalog = Catalog(
            models=tuple(model.served for model in self.named),
            retired=tuple(model.served for model in self._unnamed),
        )


def _not_found_message(name: str, models: Sequence[ModelState]) -> str:
    if not models:
        return "this key may use none of the server's models"
    names = [model.name for model in models]
    message = f"model '{name:.60}' is not served here"
    if len(names) <= NAMES_SHOWN:
        return f"{message}; choose from {', '.join(names)}"
    nearest = difflib.get_close_matches(name[:60], names, cutoff=0)
    return f"{message}; of {len(names)} models, the nearest are {', '.join(nearest)}"
