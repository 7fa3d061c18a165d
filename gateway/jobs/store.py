"""Jobs on disk: a row for each in SQLite, and a folder with its request or its outputs.

    jobs.sqlite             `user_version` is the format's version
    jobs.ballast            room that is kept for deleting jobs on a full disk
    jobs/ID/request.pb      the GenerateRequest as it was sent, kept until the job ends
    jobs/ID/INDEX.FORMAT    an output

A row's record has every setting that the job runs with, and a field that is absent there stays
absent. Only the pictures are read from request.pb.

A file is complete before a row names it, and a row is deleted before its files are. So a kill can
leave only files that no row names, and the next start deletes those.
"""

import asyncio
import hashlib
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from google.protobuf import json_format
from yarl import URL

from ...api.config import ConfigError
from ...api.errors import Damaged, DiskFull
from ...api.files import locked
from ...protos.v1.api_pb2 import CallbackStatus, Job, Output
from .disk import DISK_IS_FULL, Disk, as_disk_full, write_durably
from .migration import migrate_request
from .schema import FORMAT_VERSION, create_table, upgrade_table

P = ParamSpec("P")
T = TypeVar("T")

REQUEST_FILE = "request.pb"
PAGE_BYTES = 256 << 10  # a page of jobs ends with the record that passes this size


@dataclass(frozen=True)
class Identity:
    """Who owns a job, and how its request is recognized if it is submitted again."""

    owner: str
    idempotency_key: str | None
    digest: str  # of the request as it was sent


@dataclass(frozen=True)
class Listing:
    """Which of an owner's jobs to list."""

    limit: int
    after: str = ""  # the id of the last job of the previous page
    oldest_first: bool = False
    format: str | None = None
    state: str | None = None

    def cut(self, jobs: Iterable[Job]) -> tuple[list[Job], bool]:
        """Return the first page of these jobs, and whether more follow."""
        page: list[Job] = []
        size = 0
        for job in jobs:
            if len(page) == self.limit or size > PAGE_BYTES:
                return page, True
            page.append(job)
            size += len(_to_record(job))
        return page, False


@dataclass(frozen=True)
class Receiver:
    """The server that some of one key's callbacks go to."""

    owner: str
    origin: str  # the scheme, host and port

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.key, str(URL(job.callback_url).origin()))


class JobStore:
    """One server's jobs. Its methods block and must not overlap, so a server uses `call`."""

    def __init__(self, folder: Path) -> None:
        """Open or create the store and lock it against other servers, or raise ConfigError."""
        self.folder = folder
        self._files = folder / "jobs"
        self.disk = Disk(folder)
        # By owner: the size of all its jobs' records and files. Any thread may copy it.
        self.bytes_used: Counter[str] = Counter()
        database = folder / "jobs.sqlite"
        in_use = ConfigError(f"another server is using {folder}")
        try:
            with ExitStack() as stack:
                self._files.mkdir(0o700, parents=True, exist_ok=True)
                database.touch(0o600)  # it holds prompts
                stack.enter_context(locked(folder / "jobs.lock", in_use))
                self._db = sqlite3.connect(database, check_same_thread=False)
                stack.callback(self._db.close)
                self._prepare_database()
                self._delete_leftovers()
                self.disk.keep_ballast()
                self._resources = stack.pop_all()
                self._thread = ThreadPoolExecutor(1, "jobs")
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", error)
            raise ConfigError(f"cannot keep jobs in {folder}: {cause}") from None

    async def call(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the store's methods on its thread."""
        return await asyncio.wrap_future(self._thread.submit(method, *args, **kwargs))

    def close(self) -> None:
        self._resources.close()
        self._thread.shutdown(wait=False)

    def add(self, job: Job, identity: Identity, request: bytes) -> None:
        """Store a new job and its serialized request, or raise DiskFull."""
        record = _to_record(job)
        size = len(record) + len(request)
        statement = (
            "INSERT INTO jobs "
            "(id, owner, idempotency_key, digest, request_digest, format, state, bytes, record) "
            "VALUES "
            "(:id, :owner, :idempotency_key, :digest, :digest, :format, :state, :bytes, :record)"
        )
        row = {
            "id": job.id,
            "owner": identity.owner,
            "idempotency_key": identity.idempotency_key,
            "digest": identity.digest,
            "format": job.request.format,
            "state": job.state,
            "bytes": size,
            "record": record,
        }
        try:
            with self._transaction():
                if not self.disk.has_room(len(request)):
                    raise DiskFull(DISK_IS_FULL)
                write_durably(self._request_path(job), request)
                self._db.execute(statement, row)
        except BaseException:
            shutil.rmtree(self._files / job.id, ignore_errors=True)
            raise
        self.bytes_used[identity.owner] += size

    def save(self, job: Job, data: bytes | None = None) -> None:
        """Replace a job's record, or raise DiskFull. `data` is the file of its newest output."""
        record = _to_record(job)
        size = len(record) + _output_bytes(job)
        has_ended = job.HasField("ended_at")
        if not has_ended:
            with suppress(FileNotFoundError):  # the job fails when it next needs the file
                size += self._request_path(job).stat().st_size
        owner, old_size = self._owner_and_size(job.id)
        callback_origin = None
        if job.callback_url:
            callback_origin = Receiver.of(job).origin
        statement = (
            "UPDATE jobs SET state = ?, ended_at = ?, expires_at = ?, callback_origin = ?, "
            "callback_due_at = ?, bytes = ?, record = ? WHERE id = ?"
        )
        values = (
            job.state,
            job.ended_at or None,
            job.expires_at or None,
            callback_origin,
            job.callback.next_try_at or None,
            size,
            record,
            job.id,
        )
        if data is None:
            self._write_even_if_full(statement, values)
        else:
            with self._transaction():
                write_durably(self.path(job, job.outputs[-1]), data)
                self._db.execute(statement, values)
        self.bytes_used[owner] += size - old_size
        if has_ended:
            self._request_path(job).unlink(missing_ok=True)

    def save_callback(self, id: str, status: CallbackStatus) -> None:
        """Replace the status of a job's callback, unless the job has been deleted."""
        job = self.get(id)
        if job is not None:
            job.callback.CopyFrom(status)
            self.save(job)

    def next_callbacks(self, receiver: Receiver, limit: int) -> list[Job]:
        """Return the jobs whose pending callbacks to this receiver are due first."""
        query = (
            "SELECT record FROM jobs WHERE owner = ? AND callback_origin = ? "
            "AND callback_due_at IS NOT NULL ORDER BY callback_due_at LIMIT ?"
        )
        rows = self._db.execute(query, (receiver.owner, receiver.origin, limit))
        return [_from_record(record) for (record,) in rows]

    def receivers_with_callbacks(self) -> list[Receiver]:
        query = "SELECT DISTINCT owner, callback_origin FROM jobs WHERE callback_due_at IS NOT NULL"
        return [Receiver(owner, origin) for owner, origin in self._db.execute(query)]

    def delete(self, id: str) -> None:
        """Delete a job, if it is there, and every trace of its prompts."""
        self._delete(id)
        self._empty_log()

    def expire(self, now: float, retention: float) -> int:
        """Delete some of the jobs whose time is up, and return how many."""
        query = (
            "SELECT id FROM jobs WHERE expires_at < :now "
            "UNION ALL SELECT id FROM jobs WHERE expires_at IS NULL AND ended_at < :ended_before "
            "LIMIT 16"
        )
        rows = self._db.execute(query, {"now": now, "ended_before": now - retention}).fetchall()
        for (id,) in rows:
            self._delete(id)
        if rows:
            self._empty_log()
        return len(rows)

    def get(self, id: str, owner: str | None = None) -> Job | None:
        """Return the job with this id, if it is the owner's. With no owner, it may be anyone's."""
        query = "SELECT record FROM jobs WHERE id = :id AND (:owner IS NULL OR owner = :owner)"
        row = self._db.execute(query, {"id": id, "owner": owner}).fetchone()
        if row is None:
            return None
        return _from_record(row[0])

    def find(self, identity: Identity) -> tuple[Job, str] | None:
        """Return the owner's job with this idempotency key, and the digest of its request."""
        query = "SELECT record, digest FROM jobs WHERE owner = ? AND idempotency_key = ?"
        row = self._db.execute(query, (identity.owner, identity.idempotency_key)).fetchone()
        if row is None:
            return None
        record, digest = row
        return _from_record(record), digest

    def page(self, owner: str, listing: Listing) -> tuple[list[Job], bool]:
        """Return a page of an owner's jobs, and whether more follow."""
        if listing.oldest_first:
            follows = ">"
            order = "ASC"
        else:
            follows = "<"
            order = "DESC"
        query = "SELECT record FROM jobs WHERE owner = :owner"
        if listing.format:
            query += " AND format = :format"
        if listing.state:
            query += " AND state = :state"
        if listing.after:
            query += f" AND number {follows} (SELECT number FROM jobs WHERE id = :after)"
        query += f" ORDER BY number {order}"
        with closing(self._db.execute(query, {"owner": owner, **vars(listing)})) as rows:
            return listing.cut(_from_record(record) for (record,) in rows)

    def unended(self) -> list[tuple[Job, str]]:
        """Return each job that has not ended, with its owner, oldest first."""
        query = "SELECT record, owner FROM jobs WHERE ended_at IS NULL ORDER BY number"
        return [(_from_record(record), owner) for record, owner in self._db.execute(query)]

    def job_that_must_fail(self, owner: str) -> str | None:
        """Return the id of the owner's largest job, unless one has ended and could make room."""
        ended = "SELECT 1 FROM jobs WHERE owner = ? AND state != 'queued' LIMIT 1"
        if self._db.execute(ended, (owner,)).fetchone() is not None:
            return None
        largest = "SELECT id FROM jobs WHERE owner = ? ORDER BY bytes DESC LIMIT 1"
        row = self._db.execute(largest, (owner,)).fetchone()
        if row is None:
            return None
        return row[0]

    def request(self, job: Job) -> bytes:
        """Return the serialized request of a job that has not ended, or raise Damaged."""
        try:
            data = self._request_path(job).read_bytes()
        except OSError as error:
            raise Damaged(f"its stored request cannot be read: {error.strerror}") from None
        query = "SELECT request_digest FROM jobs WHERE id = ? AND request_digest IS NOT NULL"
        row = self._db.execute(query, (job.id,)).fetchone()
        if row is not None and hashlib.sha256(data).hexdigest() != row[0]:
            raise Damaged("its stored request is damaged")
        return data

    def path(self, job: Job, output: Output) -> Path:
        return self._files / job.id / f"{output.index}.{output.format}"

    def _request_path(self, job: Job) -> Path:
        return self._files / job.id / REQUEST_FILE

    def _owner_and_size(self, id: str) -> tuple[str, int]:
        row = self._db.execute("SELECT owner, bytes FROM jobs WHERE id = ?", (id,)).fetchone()
        return row or ("", 0)

    def _delete(self, id: str) -> None:
        owner, size = self._owner_and_size(id)
        statement = "DELETE FROM jobs WHERE id = ?"
        try:
            self._write_even_if_full(statement, (id,))
        except DiskFull:  # only the job's own files can make room now
            shutil.rmtree(self._files / id, ignore_errors=True)
            self._write_even_if_full(statement, (id,))
        self.bytes_used[owner] -= size
        shutil.rmtree(self._files / id, ignore_errors=True)

    def _write_even_if_full(self, statement: str, values: tuple[object, ...]) -> None:
        """Run a statement that ends or deletes a job, with the room that is kept for that."""
        with suppress(DiskFull), self._transaction():
            self._db.execute(statement, values)
            self._db.commit()
            return
        with self.disk.lending_ballast():
            with self._transaction():
                self._db.execute(statement, values)
            self._empty_log()

    def _empty_log(self) -> None:
        """The write-ahead log holds earlier versions of the rows, and takes room."""
        with suppress(sqlite3.OperationalError):  # the disk is full. The next deletion tries again
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _prepare_database(self) -> None:
        """Create the table in a new store, or migrate a store of an earlier version."""
        # In exclusive mode the write-ahead log needs no shared memory, which NFS lacks.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"the jobs in {self.folder} have format version {version}; "
                "upgrade Quadtone to read them"
            )
        self._db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
        )
        if version == 0:
            if any(self._files.iterdir()):  # they would be deleted as leftovers
                raise ConfigError(
                    f"{self._files} holds files that are no jobs of this store; "
                    "choose another --state-dir"
                )
            create_table(self._db)
        elif version == 1:
            self._migrate_from_version_1()
        if 0 < version < FORMAT_VERSION:
            upgrade_table(self._db, version)
        self._empty_log()
        for owner, size in self._db.execute("SELECT owner, sum(bytes) FROM jobs GROUP BY owner"):
            self.bytes_used[owner] = size

    def _delete_leftovers(self) -> None:
        """Delete what a killed server left: folders with no row, and half-written files."""
        ids = {row[0] for row in self._db.execute("SELECT id FROM jobs")}
        for name in os.listdir(self._files):
            if name not in ids:
                shutil.rmtree(self._files / name, ignore_errors=True)
        for job, _ in self.unended():
            for path in (self._files / job.id).glob(".*"):  # `whole_file` writes to a hidden name
                path.unlink()

    def _migrate_from_version_1(self) -> None:
        """Migrate each waiting job. The version changes last, so after a kill this runs again."""
        with self._db:
            for job, _ in self.unended():
                try:
                    stored = self._request_path(job).read_bytes()
                except FileNotFoundError:  # only this job fails, when its turn comes
                    continue
                migrated = migrate_request(stored)
                if migrated != stored:
                    write_durably(self._request_path(job), migrated)
                size = len(_to_record(job)) + _output_bytes(job) + len(migrated)
                self._db.execute("UPDATE jobs SET bytes = ? WHERE id = ?", (size, job.id))
            self._db.execute("PRAGMA user_version = 2")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Commit at the end of the block, and report any failure to write as DiskFull."""
        try:
            with self._db:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise as_disk_full(error) from None


def _output_bytes(job: Job) -> int:
    return sum(output.size for output in job.outputs)


def _to_record(job: Job) -> str:
    return json_format.MessageToJson(job, preserving_proto_field_name=True, indent=None)


def _from_record(record: str) -> Job:
    return json_format.Parse(record, Job())
