import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .connect import ModelSource
from .display import progress_bars, say, workers_json
from .flags import MODEL_HELP, InProcess, Json, ModelFlags, RequestFlags, ServerFlags

if TYPE_CHECKING:
    from ..api.model_info import ModelInfo


def generate(
    prompt: Annotated[str, typer.Argument(help="What to draw.")],
    request_flags: RequestFlags,
    model_flags: ModelFlags,
    server_flags: ServerFlags,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=".png, .jpg, .webp, .mp4 or .safetensors. Default: out.*"),
    ] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)] = None,
    in_process: InProcess = False,
    as_json: Json = False,
) -> None:
    """Make a picture or a video, with a running server or with workers started for the purpose."""
    from ..client import Client
    from ..client.exchange import build_request
    from ..client.result import format_for, numbered

    options = request_flags.options()
    if output:
        options["format"] = format_for(output)
    request = build_request(prompt, options)
    _check_writable(numbered(output or Path("out.png"), min(max(request.count, 1), 2))[0])

    def check(info: "ModelInfo") -> None:
        from ..api.request import resolve

        resolve(request, info)

    with (
        ModelSource(model, model_flags, server_flags, in_process).connect(check) as server,
        Client(server.address, server.token, server.tls_ca) as client,
    ):
        with progress_bars(request.count) as show:
            result = client.generate(prompt, on_progress=show, **options)
        paths = result.save(output or f"out.{result.outputs[0].format}")
        workers = workers_json(client.info()) if as_json else []
    for path, one in zip(paths, result.outputs, strict=True):
        say(f"Wrote {path} (seed {one.seed}, {one.timings['total']:.2f} s)")
    if as_json:
        outputs = list(map(str, paths))
        print(json.dumps({"seed": result.seed, "outputs": outputs, "timings": result.timings, "workers": workers}))


def _check_writable(path: Path) -> None:
    """Before the work is done, not after."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"cannot write {path}: {folder} is not a folder that can be written to")
