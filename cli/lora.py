"""The `quadtone lora` commands, which manage the adapters of a running server."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..api.logs import escaped
from ..api.lora import LoraOption
from .connect import named_server
from .display import say, waiting
from .flags import Json, ModelName, ServerFlags

if TYPE_CHECKING:
    from ..client import Client
    from ..protos.v1.api_pb2 import Lora

HELP = "Add, remove, list or download the LoRAs of a running server."
NAME_HELP = "As requests give it in --use-lora."
FILES_HELP = "Each is PATH[:WEIGHT][:EXPERT]. A model with two experts may need one for each."
Owner = Annotated[
    str, typer.Option("--owner", metavar="KEY", help="For an admin: the key that it belongs to.")
]
# After one of these, every other LoRA of a folder would fail too.
FATAL_CODES = ("UNAUTHENTICATED", "PERMISSION_DENIED", "NOT_FOUND", "UNAVAILABLE")


def add(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME | FOLDER",
            help=f"{NAME_HELP} A folder alone adds each LoRA in it, named after its file.",
        ),
    ],
    server_flags: ServerFlags,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE...]", help=FILES_HELP, show_default=False)
    ] = None,
    model: ModelName = None,
) -> None:
    """Upload a LoRA or a folder of them, or replace those of the same names.

    An admin's are shared, and any other key's are its own. Accepted requests keep the version that
    they began with.
    """
    from ..client.lora_folder import find_loras

    if files:
        with named_server(server_flags).client() as client:
            _add_one(client, name, files, model)
        return
    found = find_loras(Path(os.path.expanduser(name)))
    with named_server(server_flags).client() as client:
        added = _add_each(client, found, model)
    say(f"Added {added} of {len(found)}")
    if added < len(found):
        raise typer.Exit(1)


def remove(
    server_flags: ServerFlags,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=NAME_HELP)] = None,
    model: ModelName = None,
    owner: Owner = "",
    remove_all: Annotated[
        bool, typer.Option("--all", help="Remove all of --owner's, from every model or --model.")
    ] = False,
) -> None:
    """Remove a LoRA that was added. Accepted requests still get it."""
    if remove_all == (name is not None):
        raise ValueError("give either a NAME or --all")
    if remove_all and not owner:
        raise ValueError("--all needs --owner KEY")
    with named_server(server_flags).client() as client:
        if name is None:
            say(f"Removed {_remove_all(client, owner, model)}")
        else:
            _remove_one(client, name, owner, model)
            say(f"Removed {name}")


def list_loras(
    server_flags: ServerFlags,
    model: ModelName = None,
    owner: Annotated[
        str,
        typer.Option("--owner", metavar="KEY", help="Only this key's own, or with '*' everyone's."),
    ] = "",
    as_json: Json = False,
) -> None:
    """Show the LoRAs that you may use. An admin can also show those of other keys."""
    with named_server(server_flags).client() as client:
        loras = client.loras(model=model, owner=owner)
    if as_json:
        print(json.dumps({"loras": [_to_json(lora) for lora in loras]}))
        return
    for lora in loras:
        print(_describe(lora))


def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help=NAME_HELP)],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="DIR", help="The folder for its files.")
    ],
    server_flags: ServerFlags,
    model: ModelName = None,
    owner: Owner = "",
) -> None:
    """Download one of your own LoRAs, or as an admin any that was added.

    It prints each file as `lora add` would take it.
    """
    with named_server(server_flags).client() as client, waiting("Downloading"):
        lora = client.lora(name, model=model, owner=owner)
        paths = client.download_lora(name, out, model=model, owner=owner)
    for file, path in zip(lora.files, paths, strict=False):
        option = LoraOption(None, str(path), expert=file.expert or None)
        if file.HasField("weight"):
            option = option._replace(weight=file.weight)
        print(escaped(str(option)))


def _add_one(client: "Client", name: str, files: Sequence[str], model: str | None) -> None:
    with waiting("Uploading and checking"):
        added = client.add_lora(name, *files, model=model)
    for line in added.unused:
        say(line)
    if added.notice:
        say(added.notice)
    print(_describe(added.lora))


def _add_each(client: "Client", found: Sequence[tuple[str, Path]], model: str | None) -> int:
    """Add LoRAs one after another, report those that fail, and return how many were added."""
    from ..client import RequestError

    added: dict[str, Path] = {}
    for name, path in found:
        if name in added:
            say(f"Skipped {path}: {added[name]} already has the name '{name}'")
            continue
        try:
            _add_one(client, name, [str(path)], model)
        except (RequestError, ValueError) as error:
            if isinstance(error, RequestError) and error.code().name in FATAL_CODES:
                raise
            say(f"Skipped {path}: {error}")
        else:
            added[name] = path
    return len(added)


def _remove_one(client: "Client", name: str, owner: str, model: str | None) -> None:
    notice = client.remove_lora(name, model=model, owner=owner).notice
    if notice:
        say(notice)


def _remove_all(client: "Client", owner: str, model: str | None) -> int:
    """Remove a key's LoRAs from one model or from every model, and return their number."""
    models = [model]
    if model is None:
        models = [status.name for status in client.info().models]
    count = 0
    for model_name in models:
        for lora in client.loras(model=model_name, owner=owner):
            _remove_one(client, lora.name, owner, model_name)
            count += 1
    return count


def _to_json(lora: "Lora") -> dict[str, object]:
    files = [{"name": file.name, "size": file.size, "sha256": file.sha256} for file in lora.files]
    return {"name": lora.name, "version": lora.version, "owner": lora.owner, "files": files}


def _describe(lora: "Lora") -> str:
    """Describe a LoRA in one line. Only one that was added to a running server has a version."""
    if not lora.version:
        return escaped(f"{lora.name}  from --lora")
    files = ", ".join(f"{file.name} ({file.size / 1e6:.1f} MB)" for file in lora.files)
    columns = [lora.name, lora.version, files or "damaged; add it again"]
    if lora.owner:
        columns.append(f"owned by {lora.owner}")
    return escaped("  ".join(columns))


SUBCOMMANDS: dict[str, Callable[..., None]] = {
    "add": add,
    "remove": remove,
    "list": list_loras,
    "download": download,
}
