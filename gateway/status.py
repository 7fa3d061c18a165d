"""Describes the models and the fleet for `quadtone status`, the page and the metrics."""

import hashlib
import json
import time
from collections.abc import Iterable
from copy import deepcopy
from importlib.metadata import version
from weakref import WeakKeyDictionary

from ..api.catalog import ServedModel
from ..api.options import DENOISE, OPTIONS, STAGES
from ..api.request import default_settings
from ..protos.v1 import api_pb2
from .keys import Caller
from .loras.library import Loras
from .models import ModelState
from .scheduling.fleet import Fleet
from .scheduling.lease import Lease
from .scheduling.replica import ReplicaHandle
from .scheduling.scheduler import Scheduler
from .topology import Replica, Topology

NO_GPU = (
    "no GPU was found, so the model runs on the CPU. If there is one, check its driver and that "
    "torch was built for it; otherwise load the model with --device cpu"
)
EVERYONE = Caller()
MOST_LORA_NAMES = 50


class Status:
    """A caller is told nothing of others' requests, or of models and adapters barred to them."""

    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, loras: Loras, requested_device: str
    ) -> None:
        self._fleet = fleet
        self._models = fleet.models
        self._scheduler = scheduler
        self._loras = loras
        self._requested_device = requested_device
        self._version = version("quadtone")
        self._descriptions: WeakKeyDictionary[
            ModelState, tuple[ServedModel, api_pb2.ModelStatus]
        ] = WeakKeyDictionary()

    @property
    def topology(self) -> Topology:
        return self._fleet.topology

    @property
    def pools(self) -> list[str]:
        return list(self._models.stage_of_pool)

    def describe(self, model: ModelState, caller: Caller) -> api_pb2.InfoResponse:
        """Describe the server, with the options of one of its models at the top."""
        rows = {each: self._model_row(each, caller) for each in self._models.visible_to(caller)}
        return api_pb2.InfoResponse(
            model=model.name,
            family=model.info.family,
            defaults=rows[model].defaults,
            loras=rows[model].loras,
            lora_count=rows[model].lora_count,
            options=rows[model].options,
            schedulers=rows[model].schedulers,
            models=rows.values(),
            workers=self._workers(caller),
            replicas=self.replicas(caller),
            queued=self._scheduler.admission.queued,
            running=self._scheduler.admission.running,
            paused=self._scheduler.paused,
            restarts=self.topology.restarts,
            notices=self._notices(caller),
            slowdowns=self._slowdowns(caller),
            version=self._version,
        )

    def model_states(self) -> list[api_pb2.ModelStatus]:
        return [self._model_state(model) for model in self._models.named]

    def replicas(self, caller: Caller = EVERYONE) -> list[api_pb2.Replica]:
        """Every replica, loaded or not, in the order of the stages."""
        leases = {lease.handle: lease for lease in self._scheduler.leases.values()}
        rows = []
        for handle in self._fleet.handles.values():
            lease = leases.get(handle)
            row = _replica_row(handle, lease)
            if lease is not None and (caller.admin or lease.task.key == caller.name):
                _add_request(row, lease)
            row.models.extend(self._names_on(handle, caller))
            rows.append(row)
        for pending in self.topology.pending:
            row = api_pb2.Replica(stage=pending.stage, replica=pending.number, state=pending.state)
            row.pool = pending.pool
            rows.append(row)
        return sorted(rows, key=lambda row: (STAGES.index(row.stage), row.replica))

    def _model_row(self, model: ModelState, caller: Caller) -> api_pb2.ModelStatus:
        row = self._model_state(model)
        row.MergeFrom(self._description(model))
        lora_names = self._loras.names(model.served, caller)
        row.loras.extend(lora_names[:MOST_LORA_NAMES])
        row.lora_count = len(lora_names)
        return row

    def _description(self, model: ModelState) -> api_pb2.ModelStatus:
        """It is kept, because the page asks for every model's once a second."""
        known = self._descriptions.get(model)
        if known is None or known[0] is not model.served:
            known = (model.served, _describe_entry(model.served))
            self._descriptions[model] = known
        return known[1]

    def _model_state(self, model: ModelState) -> api_pb2.ModelStatus:
        part = model.served.parts[DENOISE]
        denoisers = self._fleet.of_pool(model.served.pools[DENOISE])
        row = api_pb2.ModelStatus(
            name=model.name,
            replicas=sum(handle.loaded_part == handle.part == part for handle in denoisers),
            switches=model.denoiser_switches["host"],
            loads=model.denoiser_switches["files"],
        )
        queue = self._scheduler.admission.queues.get(model)
        if queue is not None:
            row.queued = queue.queued
            row.running = queue.running

        errors = [failure.message for failure in model.load_failures.by_stage.values()]
        if row.replicas and not errors:
            row.state = "loaded"
        elif queue and any(self._fleet.is_loading(model, stage) for stage in model.info.stages):
            row.state = "loading"
        elif errors:
            row.state = "failed"
            row.error = errors[0]
        elif any(handle.part == part for handle in denoisers):
            row.state = "loading"
        elif any(part in handle.held_parts for handle in denoisers):
            row.state = "cached"
        else:
            row.state = "unloaded"
        return row

    def _names_on(self, handle: ReplicaHandle, caller: Caller) -> list[str]:
        names = [model.name for model in self._models.with_part(handle.part)]
        return [name for name in dict.fromkeys(names) if caller.may_use(name)]

    def _is_hidden(self, handle: ReplicaHandle, caller: Caller) -> bool:
        """Whether the replica's description is of a model that the caller may not use."""
        if caller.models is None:
            return False
        return handle.model is None or not caller.may_use(handle.model.name)

    def _workers(self, caller: Caller) -> list[api_pb2.Worker]:
        """Every rank that has started, in the order of the stages."""
        workers = []
        for handle in self._fleet.handles.values():
            if self._is_hidden(handle, caller):
                workers += _with_model(handle, api_pb2.Worker())
            else:
                workers += _current_workers(handle)
        if caller.loras is not None:
            for worker in workers:
                worker.settings.pop("lora", None)
        return sorted(
            workers, key=lambda worker: (STAGES.index(worker.stage), worker.replica, worker.rank)
        )

    def _notices(self, caller: Caller) -> list[str]:
        if caller.models is not None:  # a failure may name any model
            return []
        notices = list(self.topology.notices)
        notices += [failure.message for failure in self.topology.failures.values()]
        if self._fleet.warm_up_failure:
            notices.append(self._fleet.warm_up_failure)
        return notices

    def _slowdowns(self, caller: Caller) -> list[str]:
        """Each reason why the deployment is slower than it should be."""
        reasons = []
        for handle in self._fleet.handles.values():
            if _lacks_gpu(handle.replica, self._requested_device):
                reasons.append(NO_GPU)
            if self._is_hidden(handle, caller):
                continue
            for worker in _current_workers(handle):
                reasons += worker.slowdowns
            reasons += handle.slowdowns
        return list(dict.fromkeys(reasons))


def describe_slowdowns(replicas: Iterable[Replica], requested_device: str) -> list[str]:
    """Each reason for slowness that was known when these replicas started."""
    reasons = []
    for replica in replicas:
        if _lacks_gpu(replica, requested_device):
            reasons.append(NO_GPU)
        for worker in replica.workers:
            reasons += worker.slowdowns
    return list(dict.fromkeys(reasons))


def _lacks_gpu(replica: Replica, requested_device: str) -> bool:
    is_on_cpu = any(worker.device == "cpu" for worker in replica.workers)
    return requested_device == "auto" and replica.stage == DENOISE and is_on_cpu


def _describe_entry(served: ServedModel) -> api_pb2.ModelStatus:
    """The part of a model's status that changes only with the config."""
    info = served.info
    # A request that sends all these back gets the same result as a bare one.
    settings = default_settings(info)
    del settings["count"]
    row = api_pb2.ModelStatus(
        aliases=served.aliases,
        family=info.family,
        options=[name for name in OPTIONS if name in info.fields],
        schedulers=info.schedulers,
        defaults=api_pb2.GenerateRequest(**settings),
    )
    if served.is_listed or served.is_on_demand:
        # Batches store this digest, so a change to how it is made would have them redo their rows.
        options = json.dumps(served.options.chosen(), sort_keys=True)
        row.version = hashlib.sha256(options.encode()).hexdigest()[:16]
    return row


def _current_workers(handle: ReplicaHandle) -> list[api_pb2.Worker]:
    """The controller describes each rank as it started. After a switch, rank 0 speaks for all."""
    workers = handle.replica.workers
    latest = handle.description
    if latest is None or not workers:
        return _copies(handle)
    first = workers[0]
    if (latest.components, latest.settings) == (first.components, first.settings):
        return _copies(handle)
    return _with_model(handle, latest)


def _with_model(handle: ReplicaHandle, description: api_pb2.Worker) -> list[api_pb2.Worker]:
    """The replica's ranks, with all that depends on their model taken from `description`."""
    workers = _copies(handle)
    model_fields = api_pb2.Worker(
        weight_bytes=description.weight_bytes,
        backends=description.backends,
        components=description.components,
        settings=description.settings,
        slowdowns=description.slowdowns,
        takes_turns=description.takes_turns,
    )
    for worker in workers:
        for name in ("weight_bytes", "backends", "components", "settings", "slowdowns"):
            worker.ClearField(name)
        worker.MergeFrom(model_fields)
    return workers


def _copies(handle: ReplicaHandle) -> list[api_pb2.Worker]:
    return [deepcopy(worker) for worker in handle.replica.workers]


def _replica_row(handle: ReplicaHandle, lease: Lease | None) -> api_pb2.Replica:
    replica = handle.replica
    row = api_pb2.Replica(stage=replica.stage, replica=replica.number, leaving=replica.leaving)
    row.pool = replica.pool
    if not handle.is_warm:
        row.state = "warming up"
    elif replica.stopping:
        row.state = "stopping"
    elif handle.is_switching:
        row.state = "switching"
    elif lease is not None:
        row.state = "busy"
    else:
        row.state = "idle"
    return row


def _add_request(row: api_pb2.Replica, lease: Lease) -> None:
    row.request_id = lease.task.request_id
    row.seconds = time.monotonic() - lease.granted_at
    if lease.stage == DENOISE:
        row.step = lease.task.steps_done
        row.steps = lease.task.total_steps
