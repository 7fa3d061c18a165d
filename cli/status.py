"""`quadtone status`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from ..api.logs import escaped
from .connect import named_server
from .display import workers_json
from .flags import Json, ServerFlags, flag
from .model_table import print_models

if TYPE_CHECKING:
    from rich.table import Table

    from ..protos.v1.api_pb2 import InfoResponse, Replica

# A longer default, such as a negative prompt, is cut short.
SHOWN_CHARACTERS = 40
SHOWN_NAMES = 3
SHOWN_LORAS = 8


def status(
    server_flags: ServerFlags,
    model: Annotated[
        str | None, flag("Show this model's defaults and LoRAs.", "NAME", "--model")
    ] = None,
    show_all: Annotated[bool, flag("List every model, however many.", None, "--all")] = False,
    as_json: Json = False,
) -> None:
    """Show what a server has loaded, and whether it is ready."""
    with named_server(server_flags).client() as client:
        info = client.info(model=model)
    if as_json:
        print(json.dumps(_as_json(info)))
    else:
        _print(info, about_one=bool(model) or len(info.models) <= 1, show_all=show_all)


def _as_json(info: "InfoResponse") -> dict[str, object]:
    from ..api.messages import plain

    return {
        "ready": info.ready,
        "draining": info.draining,
        "model": info.model,
        "family": info.family,
        "queued": info.queued,
        "running": info.running,
        "paused": info.paused,
        "jobs": info.jobs,
        "version": info.version,
        "defaults": _defaults(info),
        "restarts": dict(info.restarts),
        "loras": list(info.loras),
        "lora_count": _lora_count(info),
        "notices": list(info.notices),
        "workers": workers_json(info),
        "slowdowns": list(info.slowdowns),
        "replicas": plain(info.replicas),
        "models": plain(info.models),
    }


def _defaults(info: "InfoResponse") -> dict[str, object]:
    return {field.name: value for field, value in info.defaults.ListFields()}


def _print(info: "InfoResponse", about_one: bool, show_all: bool) -> None:
    """Print the server's state. With `about_one`, the model that was asked about is described."""
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    counts = f"{info.running} running, {info.queued} queued"
    if info.paused:
        counts += f", {info.paused} paused"
    has_several = len(info.models) > 1
    if has_several:
        console.print(f"{len(info.models)} models: {_state(info)}, {counts}")
    else:
        console.print(f"{info.model} ({info.family}): {_state(info)}, {counts}")

    models = list(info.models)
    if about_one:
        models = [model for model in models if model.name == info.model]
    if has_several or any(model.state != "loaded" and model.version for model in models):
        print_models(console, models, show_all)

    def print_list(title: str, items: list[str]) -> None:
        if items:
            console.print(escaped(f"{title}: {', '.join(items)}"))

    if about_one:
        defaults = _defaults(info).items()
        print_list("Defaults", [f"{name} {_shortened(value)}" for name, value in defaults])
        print_list("LoRAs", _lora_names(info))
    if info.jobs:
        console.print(f"Jobs: {info.jobs} queued or running")
    print_list("Restarts", [f"{part} {count}" for part, count in sorted(info.restarts.items())])
    print_list("Now", list(info.notices))
    for text in info.slowdowns:
        console.print(f"Slow: {text}", soft_wrap=True)
    for replica in info.replicas:
        title = f"{replica.pool or replica.stage} replica {replica.replica}"
        if has_several and replica.models:
            title += f" ({_some_of(replica.models)})"
        console.print(f"{title}: {_activity(replica)}")
    if info.workers:
        console.print(_worker_table(info))


def _worker_table(info: "InfoResponse") -> "Table":
    from rich.filesize import decimal
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in ("worker", "pid", "device", "weights", "memory"):
        table.add_column(title, no_wrap=True)
    table.add_column("layers")
    for worker in info.workers:
        components = sorted(worker.components.items())
        table.add_row(
            f"{worker.stage} {worker.replica}.{worker.rank}",
            str(worker.pid),
            worker.device,
            decimal(worker.weight_bytes),
            decimal(worker.memory_bytes),
            "\n".join(f"{name}: {summary}" for name, summary in components),
        )
    return table


def _lora_count(info: "InfoResponse") -> int:
    """An earlier release's server gives every name, and no count."""
    return info.lora_count or len(info.loras)


def _lora_names(info: "InfoResponse") -> list[str]:
    names = list(info.loras[:SHOWN_LORAS])
    others = _lora_count(info) - len(names)
    if others:
        names.append(f"and {others} more (quadtone lora list)")
    return names


def _state(info: "InfoResponse") -> str:
    if info.ready:
        return "ready"
    if info.draining:
        return "draining"
    return "not ready"


def _shortened(value: object) -> str:
    text = str(value)
    if len(text) > SHOWN_CHARACTERS:
        return text[:SHOWN_CHARACTERS] + "..."
    return text


def _some_of(names: Sequence[str]) -> str:
    """List a few names. Hundreds of models may share one encoder."""
    text = ", ".join(names[:SHOWN_NAMES])
    if len(names) > SHOWN_NAMES:
        text += f" and {len(names) - SHOWN_NAMES} more"
    return text


def _activity(replica: "Replica") -> str:
    text = replica.state
    if replica.request_id:
        text += f" with {replica.request_id} for {replica.seconds:.0f} s"
    if replica.steps:
        text += f", step {replica.step} of {replica.steps}"
    if replica.leaving:
        text += ", then leaving"
    return text
