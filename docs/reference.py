"""Rewrites the manual's generated tables from the code: python docs/reference.py

A generated table is found by its heading row. Everything else on a page is written by hand.
"""

import dataclasses
import inspect
import re
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args
from unittest.mock import MagicMock

import typer
from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel

import quadtone.client
from quadtone.api.config import Config, flagged_settings
from quadtone.api.options import OPTIONS, Kind
from quadtone.api.stage_config import SHORTHANDS, StageConfig, Stages
from quadtone.cli.main import COMMANDS, app
from quadtone.gateway.metrics import NAMESPACE, Metrics

DOCS = Path(__file__).parent
PROTO = DOCS.parent / "protos/v1/api.proto"
TYPES = {Kind.ADAPTER: "`NAME[:WEIGHT]`", Kind.SWITCH: "true or false"}

Row = list[str]


def command_rows() -> Iterator[Row]:
    root: Any = typer.main.get_command(app)
    for name in COMMANDS:
        command = root.get_command(None, name)
        if not hasattr(command, "commands"):
            yield _command_row(name, command)
            continue
        for subname, subcommand in command.commands.items():
            yield _command_row(f"{name} {subname}", subcommand)


def _command_row(name: str, command: Any) -> Row:
    """The flags of the shared groups, such as the model's, are left to their own tables."""
    usage = [name]
    flags = []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            usage.append(_argument(parameter))
        elif parameter.name not in command.headings and parameter.name != "verbose":
            flags.append("/".join(parameter.opts))
    return [_code(" ".join(usage)), _code(" ".join(flags)), command.short_help]


def _argument(parameter: Any) -> str:
    if parameter.metavar:
        return parameter.metavar
    if parameter.required:
        return parameter.name.upper()
    return f"[{parameter.name.upper()}]"


def option_rows() -> Iterator[Row]:
    for name, option in OPTIONS.items():
        kind = [TYPES.get(option.kind, option.kind.name.lower())]
        if option.bounds:
            kind.append(" to ".join(str(end).removesuffix(".0") for end in option.bounds))
        if option.repeated:
            kind.append("repeatable")
        flags = []
        if option.flag:
            flags.append(_code(_flag(name)))
        if option.kind is Kind.SWITCH:
            flags.append(_code(_flag(f"no_{name}")))
        yield [_code(name), ", ".join(flags), ", ".join(kind), option.help]


def flagged_rows(group: str) -> Iterator[Row]:
    for name, (flag, _) in flagged_settings().items():
        if flag.group != group:
            continue
        if name in SHORTHANDS:
            field = StageConfig.model_fields[SHORTHANDS[name].setting]
        else:
            field = Config.model_fields[name]
        usage = f"{_flag(name)} {flag.metavar or ''}".strip()
        yield [_code(name), _code(usage), *_default_and_meaning(field.default, flag.help)]


def unflagged_rows(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[Row]:
    flagged = flagged_settings()
    for name, field in model.model_fields.items():
        key = prefix + name
        if key in flagged:
            continue
        section = _section(field.annotation)
        if section is Stages:
            yield from unflagged_rows(StageConfig, f"{key}.STAGE.")
        elif section is not None:
            yield from unflagged_rows(section, f"{key}.")
        else:
            yield [_code(key), *_default_and_meaning(field.default, field.description or "")]


def _section(annotation: Any) -> type[BaseModel] | None:
    """Return the model of a key that holds more keys, even if the key is optional."""
    if type(None) in get_args(annotation):
        annotation = get_args(annotation)[0]
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return None


def _default_and_meaning(default: object, description: str) -> Row:
    """A description may end in "Default: ...", which then stands for the field's own default."""
    meaning, _, stated = description.partition(" Default: ")
    if stated:
        return [stated.removesuffix("."), meaning]
    if default is True:
        return ["yes", meaning]
    if default is False:
        return ["no", meaning]
    if isinstance(default, int | float | str):
        return [str(default), meaning]
    return ["", meaning]


def method_rows() -> Iterator[Row]:
    for owner in (quadtone.client.Client, quadtone.client.Job):
        for name, method in vars(owner).items():
            if name.startswith("_") or not inspect.isfunction(method):
                continue
            summary = (inspect.getdoc(method) or "").partition("\n\n")[0]
            call = f"{owner.__name__.lower()}.{name}{_signature(method)}"
            yield [_code(call), summary.replace("\n", " ")]


def _signature(method: Callable[..., Any]) -> str:
    """A method's parameters, without `self` and without annotations."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(bare))


def class_rows() -> Iterator[Row]:
    for name in ("Result", "Output", "Progress", "Preview", "RequestError"):
        cls = getattr(quadtone.client, name)
        members = []
        if dataclasses.is_dataclass(cls):
            members += [field.name for field in dataclasses.fields(cls)]
        for member_name, member in vars(cls).items():
            if member_name.startswith("_"):
                continue
            if isinstance(member, property):
                members.append(member_name)
            elif inspect.isfunction(member):
                members.append(member_name + _signature(member))
        yield [_code(name), ", ".join(map(_code, members))]


def rpc_rows() -> Iterator[Row]:
    for comment, name in re.findall(r"((?: *//.*\n)*) *rpc (\w+)", PROTO.read_text()):
        lines = [line.strip().removeprefix("// ") for line in comment.splitlines()]
        yield [_code(name), " ".join(lines)]


def metric_rows() -> Iterator[Row]:
    metrics = Metrics(MagicMock())  # a server with no replicas and no models
    families = [(family, family) for family in metrics.collect()]
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            [family] = metric.describe()
            families.append((family, metric))
    for family, metric in sorted(families, key=lambda pair: pair[0].name):
        name = family.name.removeprefix(f"{NAMESPACE}_")
        if family.type == "counter":
            name += "_total"
        # prometheus_client has no public name for the labels of a metric that has no samples.
        labels = ", ".join(map(_code, metric._labelnames))
        yield [_code(name), labels, f"{family.documentation}."]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _code(text: str) -> str:
    if not text:
        return ""
    return f"`{text}`"


# For each page, the rows of each table by its heading.
TABLES: dict[str, dict[str, Callable[[], Iterator[Row]]]] = {
    "api.md": {
        "| Command | Own flags | Does |": command_rows,
        "| Option | Flag | Type | Meaning |": option_rows,
        "| Model key | Flag | Default | Meaning |": lambda: flagged_rows("model"),
        "| Server key | Flag | Default | Meaning |": lambda: flagged_rows("server"),
        "| Key | Default | Meaning |": unflagged_rows,
        "| Method | Does |": method_rows,
        "| Class | Members |": class_rows,
        "| RPC | Does |": rpc_rows,
    },
    "http.md": runpy.run_path(str(DOCS / "http_tables.py"))["TABLES"],
    "server.md": {"| Metric | Labels | Meaning |": metric_rows},
}


def current(name: str) -> str:
    """Return what the page of this name should hold."""
    page = (DOCS / name).read_text()
    for heading, rows in TABLES[name].items():
        before, after = re.split(rf"(?m)^{re.escape(heading)}\n(?:\|.*\n)*", page)
        lines = [heading, re.sub(r"[^|]+", "---", heading)]
        for row in rows():
            cells = [cell.replace("|", r"\|") for cell in row]
            lines.append(f"| {' | '.join(cells)} |")
        page = before + "\n".join(lines) + "\n" + after
    return page


if __name__ == "__main__":
    for page_name in TABLES:
        (DOCS / page_name).write_text(current(page_name))
    runpy.run_path(str(DOCS / "model_tables.py"), run_name="__main__")
