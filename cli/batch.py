"""`quadtone batch`: a file for each row of a prompt file."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .connect import Endpoint, ModelSource, when_ready
from .display import Slowdowns, console, make_bars, say
from .flags import InProcess, ModelFlags, ModelOrName, RequestFlags, ServerFlags, flag
from .outputs import parse_destination
from .signals import Terminated

if TYPE_CHECKING:
    from ..api.config import Config
    from ..api.model_info import ModelInfo
    from ..api.object_path import AnyPath
    from ..client import Client
    from ..client.batch.manifest import Manifest
    from ..client.batch.rows import Row
    from ..client.batch.run import Batch
    from ..client.batch.tasks import Task
    from ..protos.v1.api_pb2 import GenerateRequest, InfoResponse

LOG_INTERVAL = 5  # seconds between progress lines, where there is no terminal
SPEED_PERIOD = 4 * 3600  # seconds; long enough for rows of video


def batch(
    prompts: Annotated[
        str,
        typer.Argument(
            metavar="PROMPTS_FILE",
            help="Text with a prompt a line, JSON Lines, CSV or TSV. It may be in a bucket.",
        ),
    ],
    out_folder: Annotated[
        str,
        typer.Option(
            "--out",
            metavar="DIR",
            help="A folder or a bucket's URL, for the outputs, their manifest and a gallery.",
        ),
    ],
    request_flags: RequestFlags,
    model_flags: ModelFlags,
    server_flags: ServerFlags,
    model: ModelOrName = None,
    name_from: Annotated[
        str | None, flag("Name the files by this column, not by number.", "COLUMN")
    ] = None,
    in_process: InProcess = False,
) -> None:
    """Make a file for each row of a prompt file.

    Run again, it does only what is missing or has changed. Request flags apply to the rows that
    leave that setting empty.
    """
    from ..api.object_path import parse_path
    from ..client.batch.gallery import write_gallery
    from ..client.batch.identity import own_model, with_signing
    from ..client.batch.manifest import NAME
    from ..client.batch.migration import begun_unenhanced, kept_defaults, migrate, migrate_own
    from ..client.batch.models import RowModel, models_on_server
    from ..client.batch.names import names_from
    from ..client.batch.prompts import read_prompts
    from ..client.batch.run import Batch, window
    from ..client.batch.tasks import pending_tasks
    from ..client.exchange import build_request

    prompts_file = parse_path(prompts)
    out = parse_destination(out_folder)
    source = ModelSource(model, model_flags, server_flags, in_process)
    defaults = request_flags.options_for_own_files() | source.request_options
    if "previews" in defaults:
        raise ValueError("--previews cannot be used with batch: nothing would show them")
    build_request("", defaults)
    rows = read_prompts(prompts_file, model_flags.values.get("encoding"), name_from or "")
    names = names_from(name_from, rows, defaults, prompts_file) if name_from else None

    def check(entry: str, info: "ModelInfo") -> list["GenerateRequest"]:
        own_tasks = [task for task in tasks if entries[task.row.model] == entry]
        return _check_tasks(own_tasks, defaults, info, prompts_file)

    with ExitStack() as stack:

        def connect(server: Endpoint) -> tuple["Client", "InfoResponse"]:
            client = stack.enter_context(server.client())
            return client, when_ready(client, source.name_on_server)

        # Only a server can say what it serves. Our own model is loaded only if there is work.
        if source.is_remote:
            client, info = connect(source.remote())
            models = models_on_server(client, rows, model or "", prompts_file)
            manifest = stack.enter_context(_open_manifest(out))
            migrate(manifest, info)
        else:
            config, entries = _own_models(source, rows, defaults, prompts_file)
            options = {name: entry.model_options() for name, entry in config.entries().items()}
            signs = config.sign_cert is not None
            models = {
                cell: RowModel(with_signing(own_model(options[name]), signs))
                for cell, name in entries.items()
            }
            manifest = stack.enter_context(_open_manifest(out))
            migrate_own(manifest, config.model_options())
        tasks = pending_tasks(rows, defaults, models, manifest, names)
        say(f"{len(rows)} rows: {len(rows) - len(tasks)} already done, {len(tasks)} to do")
        if not tasks:
            write_gallery(manifest)
            return
        if not source.is_remote:
            checks = {name: partial(check, name) for name in entries.values()}
            client, info = connect(stack.enter_context(source.start(config, checks)))
        try:
            unenhanced = begun_unenhanced(client, manifest, models, source.name_on_server)
            if unenhanced:
                say("This batch began without enhancing prompts, and so goes on without")
            row_defaults = kept_defaults(manifest, info) | defaults
            run = Batch(client, manifest, row_defaults, models, unenhanced)
            failures = _run_tasks(run, tasks, window(info), prompts_file)
        except (KeyboardInterrupt, Terminated):
            say(f"Stopped. The finished rows are in {out}, and the same command does the rest")
            raise
        page = write_gallery(manifest)

    summary = f"Wrote {len(tasks) - failures} rows to {out}"
    if page:
        summary += f". Open {page} to see them"
    say(summary)
    if failures:
        raise RuntimeError(
            f"{failures} of {len(rows)} rows failed; see {out / NAME}. Another run tries them again"
        )


def _open_manifest(folder: "AnyPath") -> AbstractContextManager["Manifest"]:
    from ..api.object_path import ObjectPath
    from ..client.batch.bucket_manifest import open_bucket_manifest
    from ..client.batch.manifest import open_manifest

    if isinstance(folder, ObjectPath):
        return open_bucket_manifest(folder)
    return open_manifest(folder)


def _own_models(
    source: ModelSource, rows: Sequence["Row"], defaults: Mapping[str, Any], prompts_file: "AnyPath"
) -> tuple["Config", dict[str, str]]:
    """Return the config to serve, and for each `model` cell the name of its entry in that."""
    from ..client.batch.models import refuse_model_column

    if not any(row.model for row in rows):
        source.load_enhancer_for({{**defaults, **row.options}.get("enhance") for row in rows})
        return source.config, {"": ""}
    config = source.model_flags.to_server_config()
    if not config.models:
        refuse_model_column(rows, prompts_file)
    entries = {}
    # The rows that name no model get the first one that is kept.
    for row in sorted(rows, key=lambda row: bool(row.model)):
        if not row.model:
            entries[""] = config.find(source.model)
            continue
        try:
            entries[row.model] = config.find(row.model)
        except ValueError as error:
            raise ValueError(f"{prompts_file}: line {row.line}: {error}") from None
    return config.keeping(entries.values()), entries


def _check_tasks(
    tasks: Sequence["Task"], defaults: Mapping[str, Any], info: "ModelInfo", prompts_file: "AnyPath"
) -> list["GenerateRequest"]:
    """Check every task against the model, and return the largest request, to plan memory for."""
    from ..api.memory import request_size
    from ..api.object_store import StoreError
    from ..api.request import resolve
    from ..client.batch.rows import BadLine, Problems
    from ..client.exchange import build_request

    largest = None  # the others are not kept, since each holds its pictures
    problems = Problems(prompts_file)
    for task in tasks:
        options = {**defaults, **task.row.options}
        try:
            request = resolve(build_request(task.row.prompt, options), info)
        except StoreError:  # an outage, which every later row would wait for again
            raise
        except ValueError as error:
            problems.add(BadLine(task.row.line, str(error)))
            continue
        if largest is None or request_size(request) > request_size(largest):
            largest = request
    problems.raise_any()
    return [] if largest is None else [largest]


def _run_tasks(run: "Batch", tasks: Sequence["Task"], width: int, prompts_file: "AnyPath") -> int:
    """Do the tasks while showing their progress, and return how many failed."""
    slowdowns = Slowdowns(run.client, run.defaults.get("model"))
    slowdowns.show()
    failures = 0
    has_succeeded = False
    with _progress(len(tasks)) as advance:

        def on_finish(task: "Task", error: str | None) -> None:
            nonlocal failures, has_succeeded
            if error is not None:
                failures += 1
                say(f"{prompts_file}: line {task.row.line} failed: {error}")
            elif not has_succeeded:  # only now has the model been compiled, or not
                has_succeeded = True
                slowdowns.show()
            advance()

        run.run(tasks, width, on_finish)
    return failures


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each row. It moves a bar, or prints a line now and then."""
    from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with make_bars(*columns, speed_period=SPEED_PERIOD) as bar:
        task = bar.add_task("", total=total)
        logged_at = -float("inf")

        def advance() -> None:
            nonlocal logged_at
            bar.advance(task)
            if console.is_terminal or time.monotonic() - logged_at <= LOG_INTERVAL:
                return
            logged_at = time.monotonic()
            line = f"{bar.tasks[0].completed:.0f} of {total} rows"
            seconds_left = bar.tasks[0].time_remaining
            if seconds_left:
                line += f", about {timedelta(seconds=seconds_left)} left"
            say(line)

        yield advance
