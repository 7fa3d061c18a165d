"""Writes jobs' outputs to the bucket of `--results`, and signs links to them.

    PREFIX/JOB_ID/INDEX.FORMAT

The server never deletes one of these objects.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ...api.config import Config, ConfigError
from ...api.object_store import Bucket, StoreError
from ...api.options import media_type
from ...protos.v1.api_pb2 import Job, Output
from ...protos.wire import WireError
from ..service import Service
from .disk import as_damaged, verify

log = logging.getLogger(__name__)

UPLOADS_AT_ONCE = 4
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 15.0
SIGNING_SECONDS = 5.0  # with temporary credentials, signing may need an answer from the cloud


def check_results(config: Config) -> None:
    """Raise ConfigError if the bucket refuses us. An outage does not stop a server's start."""
    if config.results is None:
        return
    try:
        Bucket(config.results).check_writable()
    except StoreError as error:
        if not error.outage:
            raise ConfigError(f"--results: {error}") from None
        log.warning("--results: %s. Jobs will wait for it", error)


class Results:
    """A server's bucket, if it has one.

    Its calls block, so they have threads of their own, which an outage may hold without harm.
    """

    def __init__(self, config: Config, service: Service) -> None:
        self._bucket = Bucket(config.results) if config.results else None
        self._link_lifetime = config.link_lifetime
        self._service = service
        self._faults: dict[str, str] = {}  # by job: why its last try failed
        self._upload_slots = asyncio.Semaphore(UPLOADS_AT_ONCE)
        self._uploading = ThreadPoolExecutor(UPLOADS_AT_ONCE, "uploads")
        self._signing = ThreadPoolExecutor(2, "links")

    @property
    def is_on(self) -> bool:
        return self._bucket is not None

    def close(self) -> None:
        self._uploading.shutdown(wait=False, cancel_futures=True)
        self._signing.shutdown(wait=False, cancel_futures=True)

    def folder_of(self, job: Job) -> str:
        """The URL under which this server writes a job's outputs."""
        assert self._bucket is not None
        return self._bucket.url_of(job.id)

    async def write(self, job: Job, output: Output, path: Path, may_be_there: bool) -> None:
        """Write an output's file, however long that takes, or raise Damaged.

        `may_be_there` says that an earlier server may have written it, without recording that. A
        refusal is waited out as an outage is, because it is not the job's fault.
        """
        # The slot is kept between tries, so that a thousand waiting jobs do not all try.
        async with self._upload_slots:
            try:
                await self._write_patiently(job, output, path, may_be_there)
            finally:
                self._faults.pop(job.id, None)
                self._service.results_fault = next(iter(self._faults.values()), "")

    async def with_links(self, job: Job, raises_outage: bool = False) -> Job:
        """Return a job with a link in each uploaded output, or as it is if none can be signed.

        With `raises_outage`, a failure that may pass raises StoreError, for a caller that can wait.
        """
        if not (self.is_on and job.results == self.folder_of(job)):
            return job
        try:
            return await self._sign(job)
        except StoreError as error:
            if raises_outage and error.outage:
                raise
            log.warning("%s: no link: %s", job.id, error)
            return job

    async def _sign(self, job: Job) -> Job:
        try:
            async with asyncio.timeout(SIGNING_SECONDS):
                return await asyncio.wrap_future(self._signing.submit(self._add_links, job))
        except TimeoutError:
            raise StoreError("signing a link took too long", outage=True) from None

    async def _write_patiently(
        self, job: Job, output: Output, path: Path, may_be_there: bool
    ) -> None:
        delay = FIRST_RETRY_SECONDS
        while True:
            try:
                write = self._uploading.submit(self._write, job, output, path, may_be_there)
                await asyncio.wrap_future(write)
                return
            except StoreError as error:
                if job.id not in self._faults:
                    log.error("%s: waiting: %s", job.id, error)
                self._faults[job.id] = str(error)
                self._service.results_fault = str(error)
            may_be_there = True  # perhaps only the answer was lost
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    def _write(self, job: Job, output: Output, path: Path, may_be_there: bool) -> None:
        assert self._bucket is not None
        name = _name_of(job, output)
        if may_be_there:
            with suppress(StoreError):  # credentials that may only write are enough
                if self._bucket.size(name) == output.size:
                    return
        try:
            verify(path, output)
            data = path.read_bytes()
        except (OSError, WireError) as error:
            raise as_damaged(job.id, output, error) from None
        self._bucket.put(name, data, media_type(output.format))

    def _add_links(self, job: Job) -> Job:
        assert self._bucket is not None
        linked = Job()
        linked.CopyFrom(job)
        for output in linked.outputs[: job.uploaded]:
            output.url = self._bucket.signed_url(_name_of(job, output), self._link_lifetime)
        return linked


def _name_of(job: Job, output: Output) -> str:
    return f"{job.id}/{output.index}.{output.format}"
