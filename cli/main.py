"""The `quadtone` command. Commands import what is heavy inside themselves, so that help is quick."""

import functools
import importlib.metadata
import inspect
import logging
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ..api.logs import configure_logs
from .display import say
from .flags import flatten, with_parameters
from .signals import Terminated, raise_on_termination

# Each is a function in the module of the same name, or that module's SUBCOMMANDS.
COMMANDS = ("generate", "serve", "status", "job", "doctor", "batch", "quantize", "compare", "inspect")
BAD_INPUT, FAILED, INTERRUPTED, TERMINATED = 2, 1, 130, 143

Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show logs, and a traceback on failure.")]


class Commands(TyperGroup):
    """Builds only the command that is run, so that none waits for another's flags."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:  # a mistyped name is compared with them all
            self.commands[name] = _build(name)
        return self.commands.get(cmd_name)


def _build(name: str) -> Any:
    module = importlib.import_module(f".{name}", __package__)
    about = getattr(module, "HELP", None)
    single = typer.Typer(name=name, help=about, no_args_is_help=True, add_completion=False, rich_markup_mode=None)
    for command, function in (module.SUBCOMMANDS if about else {name: getattr(module, name)}).items():
        single.command(command)(_guarded(flatten(function)))
    return typer.main.get_command(single)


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
        print(f"quadtone {importlib.metadata.version('quadtone')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")]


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
        except (KeyboardInterrupt, Terminated) as stop:
            raise typer.Exit(TERMINATED if isinstance(stop, Terminated) else INTERRUPTED) from None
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
    from ..client import RequestError

    if isinstance(error, RequestError):
        return error.code().name in ("INVALID_ARGUMENT", "UNAUTHENTICATED", "NOT_FOUND")
    return isinstance(error, ValueError)


def main() -> None:
    raise_on_termination()
    app(prog_name="quadtone")
