"""`quadtone job`: lists, fetches, cancels and deletes a server's jobs."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..api.logs import escaped, one_line
from .connect import named_server
from .display import progress_bars, say
from .flags import Json, ServerFlags, flag
from .outputs import check_writable, parse_destination, save_result

if TYPE_CHECKING:
    from ..api.object_path import AnyPath
    from ..client import Client
    from ..client.jobs import Job as JobHandle
    from ..protos.v1.api_pb2 import Job

JOBS_SHOWN = 100
HELP = "List, fetch, cancel or delete the jobs that `generate --detach` made."
Id = Annotated[str, typer.Argument(metavar="ID", help="As `generate --detach` printed it.")]


def list_jobs(
    server_flags: ServerFlags,
    model: Annotated[str | None, flag("Show only this model's jobs.", "NAME", "--model")] = None,
    state: Annotated[str, flag("Show only those in this state, such as failed.", "NAME")] = "",
    as_json: Json = False,
) -> None:
    """Show your latest 100 jobs, newest first."""
    from ..api.messages import plain

    with named_server(server_flags).client() as client:
        if model:
            jobs = _jobs_of(client, client.info(model=model).model, state)
        else:
            jobs = client.jobs(JOBS_SHOWN, state=state)
    if as_json:
        print(json.dumps({"jobs": list(map(plain, jobs))}))
        return
    model_names = {job.model for job in jobs}
    for job in jobs:
        created = datetime.fromtimestamp(job.created_at).strftime("%Y-%m-%d %H:%M")
        cells = [job.id, created, _state(job).ljust(15)]
        if len(model_names) > 1:
            cells.append(escaped(job.model).ljust(max(map(len, model_names))))
        cells.append(one_line(job.request.prompt, 60))
        print("  ".join(cells))


def get(
    id: Id,
    server_flags: ServerFlags,
    output_name: Annotated[
        str | None, flag("A file, here or in a bucket. Default: out.*", "FILE", "--output", "-o")
    ] = None,
    as_json: Json = False,
) -> None:
    """Wait for a job, and write its result. Ctrl-C leaves it running.

    Of a job that fails or is cancelled, it writes the outputs that were finished.
    """
    from ..client import RequestError
    from ..client.result import format_for

    output = parse_destination(output_name) if output_name else None
    if output:
        format_for(output)
    with named_server(server_flags).client() as client:
        job = client.job(id)
        count = job.status().request.count
        check_writable(output, count)
        try:
            with progress_bars(count) as show:
                result = job.result(on_progress=show)
        except RequestError as error:
            if error.code().name != "UNAVAILABLE":
                _save_finished(job, output)
            raise
    report = save_result(result, output)
    if as_json:
        print(json.dumps(report))


def cancel(id: Id, server_flags: ServerFlags) -> None:
    """Stop a job. One that has ended stays as it is."""
    with named_server(server_flags).client() as client:
        job = client.job(id).cancel()
    say(f"{job.id}: {job.state}")


def delete(id: Id, server_flags: ServerFlags) -> None:
    """Delete a job and its result, which frees their room. It is cancelled if need be."""
    with named_server(server_flags).client() as client:
        client.job(id).delete()
    say(f"{id}: deleted")


def _save_finished(job: "JobHandle", output: "AnyPath | None") -> None:
    """Write each output that can be fetched, under the name that it has in a whole result."""
    from ..client import RequestError
    from ..client.result import numbered, write_output

    status = job.status()
    paths = numbered(output or Path(f"out.{status.request.format}"), status.request.count)
    for finished in status.outputs:
        with suppress(RequestError):  # it is damaged, which the command's own error says
            fetched = job.output(finished.index)
            path = paths[finished.index]
            write_output(fetched, path)
            say(f"Wrote {path} (seed {fetched.seed})")


def _jobs_of(client: "Client", model_name: str, state: str) -> list["Job"]:
    """Read pages of jobs until enough of them are this model's."""
    jobs: list[Job] = []
    after = ""
    while len(jobs) < JOBS_SHOWN:
        page = client.jobs(after=after, state=state)
        if not page:
            break
        jobs += [job for job in page if job.model == model_name]
        after = page[-1].id
    return jobs[:JOBS_SHOWN]


def _state(job: "Job") -> str:
    progress = job.progress
    if progress.stage == "loading":
        return "loading"
    if progress.stage == "storage":
        return "waits for room"
    if progress.stage == "upload":
        return "uploading"
    if not progress.steps:
        return job.state
    state = "paused" if progress.stage == "paused" else job.state
    return f"{state} {progress.step}/{progress.steps}"


SUBCOMMANDS: dict[str, Callable[..., None]] = {
    "list": list_jobs,
    "get": get,
    "cancel": cancel,
    "delete": delete,
}
