"""Flags that several commands share, made from the option table and the config.

A command takes each group of them whole, as one argument.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args, get_origin

import typer

from ..api.options import FILES, OPTIONS, Kind

if TYPE_CHECKING:
    from ..api.config import Config


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
InProcess = Annotated[
    bool, flag("Run the three stages in this process, with no Ray.", None, "--in-process")
]
Encoding = Annotated[
    str | None, flag("Of the text files that are read, such as cp1251. Default: detected.", "NAME")
]
MODEL_HELP = "A pipeline folder, a Hugging Face id, demo (the default) or demo-dense."
ModelOrName = Annotated[
    str | None,
    flag(
        f"{MODEL_HELP} With --server, or a config that lists models, the name of one of them.",
        "MODEL",
        "--model",
    ),
]
ModelName = Annotated[
    str | None, flag("One of the server's models. Default: the first.", "NAME", "--model")
]
REQUEST_TYPES = {Kind.INTEGER: int, Kind.NUMBER: float}


class FlagGroup:
    """Flags that a command takes as one argument. `values` has those that were given."""

    heading: ClassVar[str]  # in the command's help

    def __init__(self, **values: Any) -> None:
        self.values = {name: value for name, value in values.items() if value not in (None, [])}

    @classmethod
    def declare(cls) -> dict[str, Any]:
        """Each flag's annotation, as typer reads it."""
        raise NotImplementedError

    def given(self) -> list[str]:
        """The flags that were given, as they are typed."""
        flags = []
        for name, value in self.values.items():
            if value is False:
                flags.append(_spelled(f"no_{name}"))
            else:
                flags.append(_spelled(name))
        return flags


class ModelFlags(FlagGroup):
    """The settings that load a model, and the file that may give any setting."""

    heading = "Model options"

    @classmethod
    def declare(cls) -> dict[str, Any]:
        file = Annotated[Path | None, flag("Settings in YAML. Flags win.", "FILE")]
        return _setting_flags("model") | {"config": file, "encoding": Encoding}

    def to_config(self, **more: Any) -> "Config":
        """The config of one model. If the file has `models`, `model` picks one of them."""
        from ..api.config import load_model_config

        return self._load(load_model_config, more)

    def to_server_config(self, **more: Any) -> "Config":
        """The config with all of its models."""
        from ..api.config import load_config

        return self._load(load_config, more)

    def _load(self, load: Callable[..., "Config"], more: dict[str, Any]) -> "Config":
        flags = dict(self.values)
        config = load(flags.pop("config", None), **flags, **more)
        if config.component and "model" not in config.model_fields_set:
            raise ValueError(
                "--component replaces one part of a pipeline, so the pipeline must be named too. "
                "Give it as MODEL, or as --model for generate and batch: a folder, a Hugging Face "
                "id such as black-forest-labs/FLUX.1-dev, or demo"
            )
        return config


class ListenFlags(FlagGroup):
    """A server's own settings."""

    heading = "Server options"

    @classmethod
    def declare(cls) -> dict[str, Any]:
        return _setting_flags("server")


class RequestFlags(FlagGroup):
    """The request options."""

    heading = "Request options"

    @classmethod
    def declare(cls) -> dict[str, Any]:
        flags: dict[str, Any] = {}
        for name, option in OPTIONS.items():
            if name == "width":
                flags["size"] = Annotated[str | None, flag("Such as 1024x768.", "WxH")]
            elif option.kind is Kind.SWITCH:
                flags[name] = _optional(bool, flag(option.help, None))
            elif option.flag:
                kind: Any = REQUEST_TYPES.get(option.kind, str)
                if option.repeated:
                    kind = list[kind]
                flags[name] = _optional(kind, flag(option.help, option.kind.value))
        return flags

    def options(self) -> dict[str, Any]:
        """As the client's keywords."""
        from ..api.object_path import parse_path
        from ..client.batch.cells import parse_size

        options = dict(self.values)
        if "size" in options:
            options["width"], options["height"] = parse_size(options.pop("size"))
        for name in options.keys() & FILES:
            if OPTIONS[name].repeated:
                options[name] = [parse_path(text) for text in options[name]]
            else:
                options[name] = parse_path(options[name])
        return options

    def options_for_own_files(self) -> dict[str, Any]:
        """The options of a command that writes the outputs. Those hold their prompts by default."""
        return {"embed_prompt": True} | self.options()


class ServerFlags(FlagGroup):
    """How a command reaches a running server."""

    heading = "Connection options"

    @classmethod
    def declare(cls) -> dict[str, Any]:
        return {
            "server": Annotated[str | None, flag("A running `quadtone serve`.", "HOST:PORT")],
            "token_file": Annotated[
                Path | None, flag("The server's token. QUADTONE_TOKEN also gives it.", "FILE")
            ],
            "tls_ca": Annotated[Path | None, flag("Use TLS, and trust this certificate.", "FILE")],
            "tls": Annotated[
                bool | None, flag("Use TLS, and trust the system's certificates.", None, "--tls")
            ],
            "tls_server_name": Annotated[
                str | None, flag("Use TLS, and expect a certificate for this name.", "NAME")
            ],
        }


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _optional(kind: Any, option: Any) -> Any:
    return Annotated[kind | None, option]


def _setting_flags(group: str) -> dict[str, Any]:
    from ..api.config import flagged_settings

    flags = {}
    for name, (declared, annotation) in flagged_settings().items():
        if declared.group == group:
            kind = _flag_type(annotation)
            # typer gives every switch a --no- form. Only one that is unset by default needs it.
            names = [_spelled(name)] if annotation is bool else []
            flags[name] = _optional(kind, flag(declared.help, declared.metavar, *names))
    return flags


def _flag_type(annotation: Any) -> Any:
    """What the command line parses a setting as. The config then checks it."""
    if get_origin(annotation) in (dict, tuple):
        return list[str]
    if annotation in (bool, int, float, Path):
        return annotation
    inner = get_args(annotation)
    if inner:
        return _flag_type(inner[0])
    return str


def flatten(command: Callable[..., None]) -> tuple[Callable[..., None], dict[str, str]]:
    """Spread each of a command's groups into its flags, as typer wants them.

    Returns the new command, and each of those flags' heading in the help.
    """
    groups: dict[str, type[FlagGroup]] = {}  # by the command's parameter
    flag_names: dict[str, list[str]] = {}
    parameters: list[inspect.Parameter] = []
    headings: dict[str, str] = {}
    for parameter in inspect.signature(command).parameters.values():
        group = parameter.annotation
        if not (inspect.isclass(group) and issubclass(group, FlagGroup)):
            parameters.append(parameter)
            continue
        declared = group.declare()
        groups[parameter.name] = group
        flag_names[parameter.name] = list(declared)
        for name, annotation in declared.items():
            headings[name] = group.heading
            parameters.append(parameter.replace(name=name, annotation=annotation, default=None))

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        gathered = {}
        for key, group in groups.items():
            flags = {name: values.pop(name) for name in flag_names[key]}
            gathered[key] = group(**flags)
        command(**values, **gathered)

    return with_parameters(flat, parameters), headings


def with_parameters(function: Any, parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Have typer see these parameters on a wrapper that takes keywords."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function
