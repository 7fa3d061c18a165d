"""Sends a batch's rows to a server, several at a time, and stores what comes back."""

import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from grpc import StatusCode

from ...api.object_store import StoreError
from ...protos.v1.api_pb2 import InfoResponse
from ..client import Client
from ..exchange import RequestError, is_load_failure
from ..result import Result, numbered
from .manifest import Manifest
from .models import RowModels
from .tasks import Task

EVERY_ROW_WOULD_FAIL = (
    StatusCode.UNAVAILABLE,
    StatusCode.UNAUTHENTICATED,
    StatusCode.UNIMPLEMENTED,
)
QUEUE_PAUSE = 0.25
RECOUNT_INTERVAL = 10.0  # seconds


def window(info: InfoResponse) -> int:
    """How many rows to keep in flight.

    That is one for each replica, and two waiting, so that no stage idles while a file is written.
    """
    return len({(worker.stage, worker.replica) for worker in info.workers}) + 2


@dataclass
class Batch:
    """One run over the rows that are left."""

    client: Client
    manifest: Manifest
    defaults: Mapping[str, Any]
    models: RowModels
    unenhanced: Container[str] = ()  # the `model` cells whose rows enhance only if they say so

    def run(
        self, tasks: Sequence[Task], width: int, on_finish: Callable[[Task, str | None], None]
    ) -> None:
        """Do the tasks, with `width` of them in flight. After an exception, close the client.

        `on_finish` gets each task, and the reason if it failed.
        """
        # Threads only wait for the server. All writing is done here, where a signal can stop it.
        # The pool makes a thread only when none is idle.
        pool = ThreadPoolExecutor(len(tasks))
        stop = threading.Event()
        # Each model's rows go together, so that the server does not switch back and forth.
        waiting = iter(sorted(tasks, key=lambda task: self.models[task.row.model].identity["name"]))
        counted_at = time.monotonic()
        running: dict[Future[Result], Task] = {}
        try:
            while True:
                for task in islice(waiting, width - len(running)):
                    running[pool.submit(self._generate, task, stop)] = task
                if not running:
                    return
                finished = wait(running, RECOUNT_INTERVAL, FIRST_COMPLETED).done
                # Results are stored first, because a failure may end the run.
                for future in sorted(finished, key=lambda future: future.exception() is not None):
                    task = running.pop(future)
                    on_finish(task, self._finish(task, future))
                # A server is ready with one replica of each stage, while others may be loading.
                if time.monotonic() - counted_at >= RECOUNT_INTERVAL:
                    with suppress(RequestError):  # the rows will say if it is gone
                        width = max(width, window(self.client.info(timeout=2)))
                    counted_at = time.monotonic()
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _options(self, task: Task) -> dict[str, Any]:
        options = {**self.defaults, **task.row.options, "seed": task.seed}
        if task.row.model in self.unenhanced:
            options.setdefault("enhance", False)
        return options

    def _generate(self, task: Task, stop: threading.Event) -> Result:
        options: dict[str, Any] = {"priority": "low"} | self._options(task)
        while True:
            try:
                return self.client.generate(task.row.prompt, **options)
            except RequestError as error:
                if not error.is_queue_full or stop.wait(QUEUE_PAUSE):
                    raise

    def _finish(self, task: Task, future: Future[Result]) -> str | None:
        """Store a row's result. If it failed, record the reason and return it."""
        previous = self.manifest.record(task.number)
        old_files = dict.fromkeys(previous.get("files", ()))
        try:
            result = future.result()
            names = self._file_names(task, result, old_files)
        except StoreError:  # the fault is the bucket's, and not the row's
            raise
        except (RequestError, ValueError) as error:
            if isinstance(error, RequestError) and self._would_fail_every_row(error):
                raise
            if previous and self.manifest.entries[task.number].model:
                # Its files are good for their own settings. A mistyped flag must not cost them.
                self.manifest.append(previous | {"failed_change": str(error)})
            else:
                self.manifest.append(self._record(task, "failed", old_files, error=str(error)))
            return str(error)

        outputs = dict(zip(names, result.outputs, strict=True))
        new_files = {name: len(output.data) for name, output in outputs.items()}
        facts: dict[str, object] = {"seconds": round(result.timings["total"], 3)}
        if result.revised_prompt:
            facts["revised_prompts"] = [output.revised_prompt for output in result.outputs]
        self.manifest.store(self._record(task, "done", new_files, **facts), outputs, old_files)
        return None

    def _would_fail_every_row(self, error: RequestError) -> bool:
        if is_load_failure(error.details()):
            return len(self.models) == 1
        return error.code() in EVERY_ROW_WOULD_FAIL

    def _file_names(self, task: Task, result: Result, old_files: Container[str]) -> list[str]:
        """Name a row's files. Raise ValueError if a file that is not the row's is in the way."""
        stem = task.name or f"{task.number:06}"
        base = self.manifest.folder / f"{stem}.{result.outputs[0].format}"
        paths = numbered(base, len(result.outputs))
        for path in paths:
            if path.name not in old_files and self.manifest.has_file(path.name):
                raise ValueError(f"{path} exists, and is not this row's; move it away")
        return [path.name for path in paths]

    def _record(
        self, task: Task, status: str, files: Mapping[str, int | None], **more: object
    ) -> dict[str, Any]:
        record = {
            "number": task.number,
            "line": task.row.line,
            "status": status,
            "files": files,
            "prompt": task.row.prompt,
            **self._options(task),
            "random_seed": task.random_seed,
            "key": task.key,
            "model": self.models[task.row.model].identity,
            **more,
        }
        if task.name:
            record["name"] = task.name
        if task.row.extra:
            record["extra"] = task.row.extra
        return record
