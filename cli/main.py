"""The `quadtone` command. Each command imports what is heavy itself, so that help is quick."""

import functools
import importlib.metadata
import importlib.util
import inspect
import logging
import os
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..api.logs import configure_logs
from .display import say
from .flags import flatten, with_parameters
from .signals import Terminated, raise_on_termination

# Each is a function in the module of the same name, or that module's SUBCOMMANDS.
COMMANDS = (
    "generate",
    "serve",
    "status",
    "job",
    "scale",
    "lora",
    "bench",
    "doctor",
    "batch",
    "quantize",
    "compare",
    "tune",
    "inspect",
    "download",
)
# Those that only talk to a running server. The client package has no others.
CLIENT_COMMANDS = ("status", "job", "scale", "lora", "bench")
IS_CLIENT_PACKAGE = importlib.util.find_spec("quadtone.gateway") is None

# Exit statuses.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130
TERMINATED = 143
BAD_INPUT_CODES = ("INVALID_ARGUMENT", "UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND")

Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show logs, and a traceback on failure.")
]


class GroupedHelp(TyperCommand):
    """Lists each group of flags under its own heading."""

    headings: dict[str, str]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if not record:
                continue
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            heading = self.headings.get(str(parameter.name), usual)
            sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


class Commands(TyperGroup):
    """Builds only the command that is run, so that none waits for another's flags."""

    def list_commands(self, ctx: Any) -> list[str]:
        if IS_CLIENT_PACKAGE:
            return list(CLIENT_COMMANDS)
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        available = self.list_commands(ctx)
        if cmd_name in available:
            self.commands[cmd_name] = _build(cmd_name)
        elif cmd_name in COMMANDS:
            ctx.fail(f"{cmd_name} needs the full quadtone package; this is quadtone-client")
        else:
            # typer compares a mistyped name with all of them, to suggest one.
            self.commands.update({name: _build(name) for name in available})
        return self.commands.get(cmd_name)


def _build(name: str) -> Any:
    module = importlib.import_module(f".{name}", __package__)
    if not hasattr(module, "SUBCOMMANDS"):
        return _command(name, getattr(module, name))
    commands = {key: _command(key, function) for key, function in module.SUBCOMMANDS.items()}
    return TyperGroup(
        name=name,
        commands=commands,
        help=module.HELP,
        short_help=_summary(module.HELP),
        no_args_is_help=True,
        rich_markup_mode=None,
    )


def _command(name: str, function: Callable[..., None]) -> Any:
    flat, headings = flatten(function)
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    register = single.command(name, cls=GroupedHelp, short_help=_summary(function.__doc__ or ""))
    register(_guarded(flat))
    command: Any = typer.main.get_command(single)
    command.headings = headings
    return command


def _summary(help: str) -> str:
    """Its first sentence. Left to itself, typer would cut that off at the end of the line."""
    return re.split(r"(?<=\.)\s", help)[0]


app = typer.Typer(
    cls=Commands,
    help="Run quantized diffusion models (SVDQuant W4A4, FP8) across GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        package = "quadtone-client" if IS_CLIENT_PACKAGE else "quadtone"
        print(f"{package} {importlib.metadata.version(package)}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version.")
]


@app.callback()
def _before(context: typer.Context, verbose: Verbose = False, version: Version = False) -> None:
    context.obj = verbose


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --verbose, and turns a failure into one message and an exit status."""

    @functools.wraps(command)
    def run(context: typer.Context, verbose: bool, **values: Any) -> None:
        verbose = verbose or context.obj
        configure_logs(logging.DEBUG if verbose else logging.WARNING)
        if not verbose:  # its warnings are about how we call it, which a user cannot change
            os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
        try:
            command(**values)
        except typer.Exit:
            raise
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except Terminated:
            raise typer.Exit(TERMINATED) from None
        except Exception as error:
            logging.getLogger(__name__).debug("failed", exc_info=True)
            say(f"Error: {str(error) or type(error).__name__}")
            raise typer.Exit(BAD_INPUT if _is_bad_input(error) else FAILED) from None

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("context", keyword, annotation=typer.Context),
        *inspect.signature(command).parameters.values(),
        inspect.Parameter("verbose", keyword, annotation=Verbose, default=False),
    ]
    return with_parameters(run, parameters)


def _is_bad_input(error: Exception) -> bool:
    from ..api.store_errors import StoreError
    from ..client import RequestError

    if isinstance(error, StoreError):
        return not error.outage
    if isinstance(error, RequestError):
        return error.code().name in BAD_INPUT_CODES
    # An outage of the hub is a ValueError too.
    return isinstance(error, ValueError) and not isinstance(error, ConnectionError)


def main() -> None:
    raise_on_termination()
    app(prog_name="quadtone")
