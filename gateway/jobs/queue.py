"""What callers can do with jobs, whatever transport they came by."""

import asyncio
import hashlib
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import ParamSpec, TypeVar

from ...api.config import Config
from ...api.errors import (
    DiskFull,
    Forbidden,
    InvalidRequest,
    KeyReused,
    NoResult,
    NotFound,
)
from ...api.weights import weights_used_by
from ...protos.v1.api_pb2 import GenerateRequest, Job, Output, Preview, Progress
from ...protos.wire import CHUNK, WireError
from ..keys import Caller
from ..request_checks import priority_of
from ..service import Service
from .callback_settings import CallbackSettings
from .disk import as_damaged, verify
from .origin import record_origin
from .runner import JobRunner
from .store import Identity, JobStore, Listing
from .submission import Submission

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_PAGE_SIZE = 20
MAX_PAGE_SIZE = 100
LIVE_STATES = ("queued", "running")
STATES = (*LIVE_STATES, "completed", "failed", "cancelled")
# Describing so many jobs and outputs takes about as long as a small call does.
DESCRIPTIONS_PER_CALL = 4


class Jobs:
    """Submits, finds, watches and cancels jobs.

    Another key's job is treated as not found, except that an admin finds any job by its id.
    """

    def __init__(
        self, service: Service, store: JobStore, config: Config, callbacks: CallbackSettings
    ) -> None:
        self._service = service
        self._store = store
        self._config = config
        self._callback_settings = callbacks
        self._runner = JobRunner(service, store, config, callbacks)
        self._accepting: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by key
        self._using_store: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._verifying: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def unended_ids(self) -> list[str]:
        return list(self._runner.live)

    @property
    def is_delivering(self) -> bool:
        return self._runner.is_delivering

    @property
    def has_pending_callbacks(self) -> bool:
        return self._runner.callbacks.has_pending

    async def close(self) -> None:
        await self._runner.close()

    async def submit(self, request: GenerateRequest, caller: Caller, submission: Submission) -> Job:
        """Once this returns, the job is on the disk."""
        submission.check_sizes()
        self._service.check_open()
        digest = await asyncio.to_thread(lambda: hashlib.sha256(_bytes(request)).hexdigest())
        identity = Identity(caller.name, submission.idempotency_key or None, digest)
        known = await self._find_repeat(identity, submission)
        if known is not None:
            return await self.with_links(known)
        if submission.callback_url:
            self._callback_settings.allowed_url(submission.callback_url)
        # Shielded, so that a caller who hangs up cannot leave a job stored and not started.
        return await asyncio.shield(self._submit(request, caller, identity, submission))

    async def with_links(self, job: Job) -> Job:
        """Return a job with new signed links to those of its outputs that are in the bucket."""
        return await self._runner.results.with_links(job)

    async def describe(self, id: str, caller: Caller) -> Job:
        return await self.with_links(await self.get(id, caller))

    async def get(self, id: str, caller: Caller) -> Job:
        owner: str | None = caller.name
        if caller.admin and caller.models is None:  # a job may be for any model
            owner = None
        live = self._runner.live.get(id)
        if live and owner in (None, live.caller.name):
            await self._pay_for([live.job], caller)
            return self._status(live.job)  # it may have ended meanwhile
        job = await self._in_turn(caller.name, self._store.get, id, owner)
        if job is None:
            raise NotFound(f"there is no job '{id:.60}'; it may have expired")
        await self._pay_for([job], caller)
        return self._status(job)

    async def watch(
        self, id: str, caller: Caller
    ) -> AsyncGenerator[Job | Progress | Preview | Output, None]:
        """Yield the job as it is. Unless it has ended, its updates follow, and then its end."""
        job = await self.describe(id, caller)
        live = self._runner.live.get(id)
        yield job
        if live:
            async with aclosing(live.updates(len(job.outputs))) as updates:
                async for update in updates:
                    yield update
        if job.HasField("ended_at"):
            return
        if live:
            yield await self.with_links(self._status(live.job))
        else:
            yield await self.describe(id, caller)

    async def completed(self, id: str, caller: Caller) -> Job:
        """Return a job that has its outputs, or raise NoResult."""
        job = await self.get(id, caller)
        if job.state != "completed":
            reason = job.error or f"it is {job.state}"
            raise NoResult(f"job {id} has no result: {reason}")
        return job

    async def output(self, id: str, index: int, caller: Caller) -> tuple[Job, Output]:
        """Return a job and one of its outputs, as soon as that is made, or raise NoResult."""
        job = await self.get(id, caller)
        if not 0 <= index < job.request.count:
            raise InvalidRequest(f"index is {index}; it must be from 0 to {job.request.count - 1}")
        if index >= len(job.outputs):
            reason = job.error or f"it is {job.state}"
            raise NoResult(f"job {id} has no result {index}: {reason}")
        return job, job.outputs[index]

    async def checked_path(self, job: Job, output: Output, caller: Caller) -> Path:
        """Return an output's file, or raise Damaged if that is not what was written."""
        path = self._store.path(job, output)
        try:
            # This reads the whole file, on the threads that all keys share.
            async with self._verifying[caller.name]:
                await asyncio.to_thread(verify, path, output)
        except (OSError, WireError) as error:
            await self.get(job.id, caller)  # it may just have been deleted
            raise as_damaged(job.id, output, error) from None
        return path

    async def read(self, path: Path) -> AsyncGenerator[bytes, None]:
        try:
            with await asyncio.to_thread(path.open, "rb") as file:
                while chunk := await asyncio.to_thread(file.read, CHUNK):
                    yield chunk
        except FileNotFoundError:
            raise NotFound("the job has just been deleted") from None

    async def cancel(self, id: str, caller: Caller) -> Job:
        job = await self.get(id, caller)
        live = self._runner.live.get(id)
        if live is None:
            return job
        await asyncio.shield(self._runner.cancel(live))
        return self._status(live.job)

    async def delete(self, id: str, caller: Caller) -> None:
        job = await self.get(id, caller)
        if job.key != caller.name:
            raise Forbidden(f"job {id} can be deleted only by its own key, {job.key}")
        await self.cancel(id, caller)
        async with self._using_store[caller.name]:
            await asyncio.shield(self._runner.delete(id))

    async def page(self, caller: Caller, listing: Listing) -> tuple[list[Job], bool]:
        """Return some of the caller's jobs, and whether more follow. Large jobs shorten a page."""
        if not 1 <= listing.limit <= MAX_PAGE_SIZE:
            raise InvalidRequest(f"limit is {listing.limit}; it must be from 1 to {MAX_PAGE_SIZE}")
        if listing.state and listing.state not in STATES:
            raise InvalidRequest(f"state '{listing.state:.60}' is not one of {', '.join(STATES)}")
        created_before = math.inf
        if listing.after:
            created_before = (await self.get(listing.after, caller)).created_at
        if listing.state in LIVE_STATES:
            jobs, has_more = self._live_page(caller, listing, created_before)
        else:
            jobs, has_more = await self._in_turn(
                caller.name, self._store.page, caller.name, listing
            )
        # The record of a job that runs says "queued", so its state is taken before it can end.
        statuses = [self._status(job) for job in jobs]
        await self._pay_for(jobs, caller)
        return statuses, has_more

    def _live_page(
        self, caller: Caller, listing: Listing, created_before: float
    ) -> tuple[list[Job], bool]:
        """A page of the queued or the running jobs, newest first. The store cannot tell which."""
        return listing.cut(
            live.job
            for live in reversed(self._runner.live.values())
            if live.caller.name == caller.name
            and live.state == listing.state
            and live.job.created_at < created_before
        )

    async def _in_turn(
        self, key: str, call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call the store, where another key then waits behind at most one call of this key's."""
        async with self._using_store[key]:
            return await self._store.call(call, *args, **kwargs)

    async def _pay_for(self, jobs: list[Job], caller: Caller) -> None:
        """Count a long answer as several calls, in the pace that the caller's key may keep."""
        descriptions = sum(1 + len(job.outputs) for job in jobs)
        if descriptions > DESCRIPTIONS_PER_CALL:
            await self._service.calls.pace(caller.name, descriptions / DESCRIPTIONS_PER_CALL)

    async def _submit(
        self, request: GenerateRequest, caller: Caller, identity: Identity, submission: Submission
    ) -> Job:
        service = self._service
        model = service.models.find(request.model, caller)
        versions = service.lora_versions(request, caller, model)
        with service.models.holding(model), service.loras.holding(versions):
            settings = await service.resolve(request, caller, model, versions)
            priority = priority_of(request, caller)
            if priority != "normal":
                settings.priority = priority
            has_control = request.HasField("control")
            job = Job(
                state="queued",
                request=settings,
                model=model.name,
                model_id=model.served.id,
                weights=weights_used_by(settings, has_control, model.served.weights, versions),
                lora_versions=versions,
                key=caller.name,
                callback_url=submission.callback_url,
                metadata=submission.metadata,
            )
            return await self._accept(request, job, caller, identity, submission)

    async def _accept(
        self,
        request: GenerateRequest,
        job: Job,
        caller: Caller,
        identity: Identity,
        submission: Submission,
    ) -> Job:
        async with self._accepting[caller.name]:
            known = await self._find_repeat(identity, submission)
            if known is not None:
                return known
            quotas = self._service.quotas
            quotas.check_key(caller)
            with quotas.jobs.hold(caller.name):  # or another could take its place meanwhile
                await self._add(job, identity, _bytes(request))
            self._runner.start(job, caller.name)
            return self._status(job)

    async def _add(self, job: Job, identity: Identity, data: bytes) -> None:
        used = dict(self._store.bytes_used)
        self._runner.storage.check(identity.owner, len(data), used)
        job.id = f"job_{secrets.token_hex(12)}"
        job.created_at = time.time()
        record_origin(job)
        try:
            await self._store.call(self._store.add, job, identity, data)
        except DiskFull as error:
            self._service.disk_fault = str(error)
            raise

    async def _find_repeat(self, identity: Identity, submission: Submission) -> Job | None:
        """Return the job that was submitted earlier with the same idempotency key, if any."""
        if not identity.idempotency_key:
            return None
        found = await self._in_turn(identity.owner, self._store.find, identity)
        if found is None:
            return None
        job, digest = found
        if digest != identity.digest or not submission.agrees_with(job):
            raise KeyReused(f"idempotency_key was used for another request, that of job {job.id}")
        return self._status(job)

    def _status(self, job: Job) -> Job:
        """Add a stored job's progress, or the time of its expiry if none was stored with it."""
        if job.id in self._runner.live:
            job = self._runner.live[job.id].status()
        lacks_expiry = job.HasField("ended_at") and not job.HasField("expires_at")
        if lacks_expiry and math.isfinite(self._config.job_retention):
            job.expires_at = job.ended_at + self._config.job_retention
        return job


def _bytes(request: GenerateRequest) -> bytes:
    return request.SerializeToString(deterministic=True)
