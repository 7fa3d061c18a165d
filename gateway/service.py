"""The service that every transport calls. It holds no model, and knows no transport."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import replace

from ..api.catalog import Catalog
from ..api.config import Config
from ..api.errors import ServiceError, Unavailable
from ..api.request import has_files, lora_weights, settings_of
from ..api.seeds import seed_from_field
from ..protos.v1.api_pb2 import GenerateRequest, InfoResponse, Job
from .calls import Calls
from .credentials import Credentials
from .generation import Generation, SharedParts
from .keys import Caller
from .loras.library import Loras
from .loras.limits import LoraLimits
from .metrics import Metrics
from .model_changes import ModelChanges
from .models import Models, ModelState
from .quotas import Quotas
from .request_checks import check_limits, check_priority, priority_of, resolve_within
from .scheduling.fleet import Fleet
from .scheduling.replica import ReplicaHandle
from .scheduling.router import Router
from .scheduling.scheduler import Scheduler
from .scheduling.snapshots import SnapshotStore
from .scheduling.upkeep import Upkeep
from .status import Status
from .topology import Topology
from .tracing.attributes import request_attributes
from .tracing.spans import Tracer, current_span
from .uploads import JOBS_IN_PIPELINE, Uploads
from .warm_up import WarmUp

log = logging.getLogger(__name__)


class Service:
    """Checks requests, and hands them to the scheduler. It fails only with a ServiceError."""

    def __init__(
        self, config: Config, catalog: Catalog, secret: str, credentials: Credentials | None = None
    ) -> None:
        credentials = credentials or Credentials()
        keys = credentials.keys
        self.share_of = credentials.share_of
        self.signer = credentials.signer
        self.draining = False
        self.is_cut_off = False  # from its cluster, so that nothing lost would be replaced
        self.disk_fault = ""  # why jobs cannot be stored, for as long as that lasts
        self.results_fault = ""  # the same for writing their outputs to the bucket
        self.tracer = Tracer()  # the server replaces it as it starts
        self._config = config
        self._keys = keys
        self._job_holds = 0

        self.models = Models(catalog)
        self.loras = Loras()
        self.lora_limits = LoraLimits(config, self.loras, self.share_of)
        self.uploads = Uploads(config.max_upload_mib << 20, self.share_of)
        self.quotas = Quotas(config, self.share_of)
        self.calls = Calls(
            config.max_calls, config.calls_per_second, self.share_of, self.quotas.jobs.used.keys
        )
        self.snapshots = SnapshotStore()
        self.fleet = Fleet(self.models, secret, self._warm_up_replica, self._wake_scheduler)
        self.scheduler = Scheduler(self.fleet, config.replicas, self._may_start_jobs)
        self.status = Status(self.fleet, self.scheduler, self.loras, config.device)
        self.metrics = Metrics(self.status)
        self.router = Router(config, self.fleet, self.scheduler, self.metrics)
        self.upkeep = Upkeep(self.fleet, self.scheduler, self.router, config.shrink_after)
        self._warm_up = WarmUp(config, self.fleet, self.scheduler, self.router)
        self.changes = ModelChanges(self.models, self.loras, self._warm_up, self._wake_scheduler)
        self._shared = SharedParts(
            self.fleet,
            self.scheduler,
            self.router,
            self.snapshots,
            self.metrics,
            self.share_of,
            self.signer,
        )

        self.metrics.ready.set_function(lambda: self.ready)
        self.metrics.queue_depth.set_function(lambda: self.scheduler.admission.queued)
        self.metrics.running.set_function(lambda: self.scheduler.admission.running)
        self.metrics.paused.set_function(lambda: self.scheduler.paused)
        self.metrics.jobs.set_function(lambda: self.quotas.open_jobs)
        self.metrics.disk_full.set_function(lambda: bool(self.disk_fault))
        self.metrics.results_down.set_function(lambda: bool(self.results_fault))
        self.metrics.keys_broken.set_function(lambda: bool(keys and keys.fault))
        self.metrics.config_rejected.set_function(lambda: bool(self.changes.rejection))

    @asynccontextmanager
    async def generate(self, request: GenerateRequest, caller: Caller) -> AsyncIterator[Generation]:
        """Accept a request whose caller waits for it, or raise.

        Iterating over the `Generation` runs it. Leaving the block cancels what is left of it.
        """
        priority = priority_of(request, caller)
        model = self.models.find(request.model, caller)
        generation = Generation(secrets.token_hex(6), model, self._shared, priority, caller.name)
        generation.upload = request
        with self._logged(generation), self.models.holding(model), ExitStack() as stack:
            self.check_open()
            self.quotas.check_key(caller)
            self.quotas.check_queue(caller.name, model, priority, self.scheduler.width)
            self.quotas.active.add(generation)
            stack.callback(self.snapshots.delete_request, generation.name)

            versions = self.lora_versions(request, caller, model)
            generation.loras = stack.enter_context(self.loras.holding(versions))
            generation.request = await self.resolve(request, caller, model, generation.loras)
            self._announce(generation)
            async with aclosing(generation.events):
                yield generation

    @asynccontextmanager
    async def run_job(
        self,
        job: Job,
        model: ModelState,
        caller: Caller,
        read_request: Callable[[], Awaitable[GenerateRequest]],
    ) -> AsyncIterator[Generation]:
        """Queue a stored job, which goes on from the outputs and snapshots that it has.

        Its limits were applied when it was accepted. Its pictures stay on the disk until its turn
        comes. It is then checked against the model again, but takes no new default.
        """
        priority = priority_of(job.request, caller)
        generation = Generation(job.id, model, self._shared, priority, caller.name, job)
        generation.request = job.request

        async def load_job() -> None:
            self.quotas.active.add(generation)
            generation.upload = await read_request()
            generation.loras = stack.enter_context(self.loras.holding(job.lora_versions))
            await self.resolve(generation.upload, caller, model, generation.loras, JOBS_IN_PIPELINE)
            self._announce(generation)

        generation.load_job = load_job
        with self._logged(generation), ExitStack() as stack:
            async with aclosing(generation.events):
                yield generation

    async def resolve(
        self,
        request: GenerateRequest,
        caller: Caller,
        model: ModelState,
        added_loras: Collection[str],
        decode_as: str | None = None,
    ) -> GenerateRequest:
        """Check a request, and return its settings with every default and a seed, and no model.

        `added_loras` are the added adapters of which the request holds a version. Its pictures take
        their turn under the name `decode_as`, or else under that of the caller's key.
        """
        info = model.info
        if request.use_lora:
            info = replace(info, loras=self._valid_loras(request, caller, model, added_loras))
        check_priority(request, caller)

        def check() -> GenerateRequest:
            return settings_of(resolve_within(request, info, self._config.limits))

        if has_files(request):
            settings = await self.uploads.decode(decode_as or caller.name, check)
        else:
            settings = check()
        settings.ClearField("model")
        check_limits(settings, self._config.limits)
        if self.signer is not None:
            self.signer.check(settings.format)
        return settings

    def record_refusal(self, error: ServiceError, caller: Caller) -> None:
        """Give an id, a count and a line in the log to a request that never reached the queue."""
        if error.request_id is not None:
            return
        error.request_id = secrets.token_hex(6)
        self.metrics.count_request("", caller.name, error.code)
        log.info("%s: %s; key %s; %s", error.request_id, error.code, caller.name, error)
        span = current_span()
        span.set({"quadtone.request_id": error.request_id, "quadtone.key": caller.name})
        span.fail(error.code, str(error))

    def check_open(self) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")

    def check_stages(self, model: ModelState) -> None:
        """Raise Unavailable if a stage of the model has no replica that can run it."""
        for stage in model.info.stages:
            obstacle = self.fleet.obstacle(model, stage)
            if obstacle is not None:
                raise obstacle

    @contextmanager
    def holding_back_jobs(self) -> Iterator[None]:
        """Start no further job inside this block."""
        self._job_holds += 1
        try:
            yield
        finally:
            self._job_holds -= 1
            self.scheduler.wake()

    @property
    def holds_back_jobs(self) -> bool:
        return self._job_holds > 0

    @property
    def signing_fault(self) -> str:
        if self.signer is None:
            return ""
        return self.signer.fault

    @property
    def ready(self) -> bool:
        return self.fleet.ready and self.takes_traffic

    @property
    def takes_traffic(self) -> bool:
        """Like `ready`, but also true while a stage's only replica is being replaced.

        A request that waits here is better off than one that a load balancer refuses.
        """
        if self.draining or self.is_cut_off:
            return False
        return self.fleet.ready or self.fleet.topology.has_served

    async def update(self, topology: Topology) -> None:
        """Follow the controller's latest description of the replicas."""
        if topology.desired:
            self.scheduler.pool_sizes = topology.desired
        await self.fleet.update(topology)

    def info(self, caller: Caller, model_name: str = "") -> InfoResponse:
        info = self.status.describe(self.models.find(model_name, caller), caller)
        info.ready = self.ready
        info.draining = self.draining
        info.signs_outputs = self.signer is not None
        info.jobs = self.quotas.jobs.used[caller.name]
        if self.disk_fault:
            info.notices.append(self.disk_fault)
        if self.signing_fault:
            info.notices.append(self.signing_fault)
        if self.results_fault:
            info.notices.append("jobs wait, because their results cannot be written to the bucket")
        if self.is_cut_off:
            info.notices.append("the gateway has lost touch with Ray or the controller")
        if caller.admin:
            info.jobs = self.quotas.open_jobs
            notices: list[str | None] = [self.results_fault]
            if self._keys is not None:
                notices.append(self._keys.fault)
            if caller.models is None:  # a change may name any model
                notices += [self.changes.notice, self.changes.rejection, self.loras.index.notice]
            info.notices.extend(notice for notice in notices if notice)
        return info

    def lora_versions(
        self, request: GenerateRequest, caller: Caller, model: ModelState
    ) -> dict[str, str]:
        """The current version of each added adapter that a new request names."""
        names = lora_weights(request)
        self.lora_limits.check_request(names, model.served, caller.name)
        return self.loras.versions(names, model.served, caller)

    def _valid_loras(
        self, request: GenerateRequest, caller: Caller, model: ModelState, held: Collection[str]
    ) -> tuple[str, ...]:
        """The names that a request may give. An added one is valid only if a version is held."""
        valid = [*held, *(name for name in model.info.loras if caller.sees(name))]
        unknown = lora_weights(request).keys() - set(valid)
        if unknown:  # the others are listed for the sake of the error's message
            valid += [
                name for name in self.loras.names(model.served, caller) if name not in unknown
            ]
        return tuple(dict.fromkeys(valid))

    def _may_start_jobs(self, model: ModelState) -> bool:
        if self.holds_back_jobs or self.signing_fault:
            return False
        if self.draining and self._config.state_outlives_server:  # the next server will run them
            return False
        return self.fleet.is_ready_for(model)

    def _wake_scheduler(self) -> None:
        self.scheduler.wake()

    async def _warm_up_replica(self, handle: ReplicaHandle) -> None:
        await self._warm_up.replica(handle)

    def _announce(self, generation: Generation) -> None:
        """Log a request that has passed its checks, or raise if no stage could ever run it."""
        self.check_stages(generation.model)
        request = generation.request
        parts = [
            f"{request.count} × {request.width}x{request.height}",
            f"{request.steps} steps",
            f"seed {seed_from_field(request.seed)}",
            f"{generation.priority} priority",
            f"key {generation.key}",
        ]
        if generation.model.served.is_listed:
            parts.append(f"model {generation.model.name}")
        loras = [f"{name}:{weight:g}" for name, weight in lora_weights(request).items()]
        if loras:
            parts.append(f"LoRAs {' '.join(loras)}")
        generation.span.set(request_attributes(request, loras, self._config.log_prompts))
        if self._config.log_prompts:
            parts.append(f"prompt {request.prompt!r}")
        log.info("%s: %s", generation.name, ", ".join(parts))

    @contextmanager
    def _logged(self, generation: Generation) -> Iterator[None]:
        """Count and log how a request ends."""
        started_at = time.monotonic()
        code = "UNKNOWN"
        detail = ""
        generation.span.set(generation.span_attributes)
        try:
            yield
            code = "OK"
        except ServiceError as error:
            error.request_id = generation.name
            code = error.code
            detail = str(error)
            raise
        except asyncio.CancelledError:
            code = "CANCELLED"
            raise
        finally:
            if generation.job is None and code != "OK":  # a job may be tried again
                generation.span.fail(code, detail)
            # A job that never left the queue has not run, and may yet run under the next server.
            if generation.job is None or generation in self.quotas.active:
                self.metrics.count_request(generation.model.name, generation.key, code)
                parts = filter(None, [f"key {generation.key}", generation.summary, detail])
                seconds = time.monotonic() - started_at
                log.info(
                    "%s: %s after %.2f s; %s", generation.name, code, seconds, "; ".join(parts)
                )
            self.quotas.active.discard(generation)
