"""`quadtone bench`: load on a running server, at a rate or from a trace."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from .bench_report import print_report
from .connect import named_server, when_ready
from .display import make_bars, say
from .flags import Encoding, Json, RequestFlags, ServerFlags, flag
from .outputs import check_writable

if TYPE_CHECKING:
    from ..client import Client
    from ..client.bench.arrivals import Arrival
    from ..client.bench.run import LoadTest, Sample
    from ..protos.v1.api_pb2 import InfoResponse

DEFAULT_RATE = 1.0
DEFAULT_DURATION = 60.0
LONGEST_TEST = 7 * 86400  # seconds
MODEL_HELP = "For requests that name none. With --rate, repeat it to draw one at random for each."


def bench(
    request_flags: RequestFlags,
    server_flags: ServerFlags,
    rate: Annotated[
        float | None, flag("Mean requests a second, at random times. Default: 1.", "R")
    ] = None,
    duration: Annotated[
        float | None, flag("Seconds for which to send at that rate. Default: 60.", "S")
    ] = None,
    prompts: Annotated[
        Path | None, flag("A prompt file, whose rows are sent in turn at that rate.", "FILE")
    ] = None,
    trace: Annotated[
        Path | None, flag("Replay a prompt file that has a time column.", "FILE")
    ] = None,
    speed: Annotated[float | None, flag("Replay the trace so many times as fast.", "X")] = None,
    model: Annotated[list[str] | None, flag(MODEL_HELP, "NAME", "--model")] = None,
    timeout: Annotated[float, flag("Seconds until a request fails. Default: 600.", "S")] = 600,
    plot: Annotated[Path | None, flag("Draw the latencies in this .svg file.", "FILE")] = None,
    encoding: Encoding = None,
    as_json: Json = False,
) -> None:
    """Load a running server, and report its throughput and latency.

    Each request is sent at its time, whether or not the earlier ones have been answered.
    """
    from ..api.files import whole_file
    from ..client.batch.prompts import read_prompts
    from ..client.bench.arrivals import poisson_arrivals
    from ..client.bench.plot import draw
    from ..client.bench.report import make_report
    from ..client.bench.run import LoadTest
    from ..client.bench.trace import read_trace
    from ..client.exchange import build_request

    models = model or []
    defaults = request_flags.options()
    build_request("", defaults)
    _check_positive(rate=rate, duration=duration, speed=speed, timeout=timeout)
    if plot:
        _check_plot(plot)
    if trace:
        _refuse_with_trace(rate=rate, duration=duration, prompts=prompts)
        if len(models) > 1:
            raise ValueError("--trace takes one --model; give the trace a model column")
        arrivals = read_trace(trace, encoding, speed or 1.0)
    else:
        if speed:
            raise ValueError("--speed needs --trace")
        rows = read_prompts(prompts, encoding) if prompts else []
        rate = rate or DEFAULT_RATE
        arrivals = poisson_arrivals(rate, duration or DEFAULT_DURATION, rows, models)
    if arrivals[-1].at > LONGEST_TEST:
        raise ValueError(
            f"the requests span {arrivals[-1].at / 86400:.3g} days, and the limit is 7. "
            "If a trace's times are milliseconds, pass --speed 1000"
        )
    if models:
        defaults["model"] = models[0]

    with named_server(server_flags).client() as client:
        names = _model_names(client, arrivals, models, trace or prompts or Path())
        before = when_ready(client)
        samples = _run(LoadTest(client, defaults, names, timeout), arrivals)
        report = make_report(samples, before, _info_or(client, before))
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_report(report)
    if plot:
        with whole_file(plot) as unfinished:
            unfinished.write_text(draw(samples, report), encoding="utf-8")
        say(f"Wrote {plot}")
    if not report.total.completed:
        raise RuntimeError(f"no request completed: {report.errors[0].example}")


def _check_positive(**flags: float | None) -> None:
    for name, value in flags.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name} is {value:g}; it must be a number above 0")


def _refuse_with_trace(**flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise ValueError(
                f"--{name} cannot be used with --trace, which gives the requests and their times"
            )


def _check_plot(path: Path) -> None:
    from ..api.files import refuse_url

    refuse_url(path)
    if path.suffix.lower() != ".svg":
        raise ValueError(f"cannot write {path}: the extension must be .svg")
    check_writable(path, count=1)


def _model_names(
    client: "Client", arrivals: list["Arrival"], flagged: list[str], path: Path
) -> dict[str, str]:
    """Return the server's name for each model that is asked for, or raise if it lacks one."""
    from ..client.batch.models import ask_about_models

    for name in flagged:  # so that a mistyped flag is not blamed on a line of the file
        client.info(model=name)
    rows = [arrival.row for arrival in arrivals]
    answers = ask_about_models(client, rows, flagged[0] if flagged else "", path)
    return {name: info.model for name, info in answers.items()}


def _run(test: "LoadTest", arrivals: list["Arrival"]) -> list["Sample"]:
    from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn

    say(f"Sending {len(arrivals)} requests over {arrivals[-1].at:.1f} s")
    with make_bars(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()) as bar:
        task = bar.add_task("", total=len(arrivals))
        return test.run(arrivals, on_end=lambda: bar.advance(task))


def _info_or(client: "Client", fallback: "InfoResponse") -> "InfoResponse":
    """Ask the server for its counters. If it has gone, the rest of the report is still wanted."""
    from ..client import RequestError

    try:
        return client.info()
    except RequestError as error:
        say(f"Switches and loads were not counted: {error}")
        return fallback
