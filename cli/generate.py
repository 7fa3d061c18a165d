"""`quadtone generate`: one request, and its files."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .connect import ModelSource
from .display import Slowdowns, progress_bars, say, workers_json
from .flags import InProcess, Json, ModelFlags, ModelOrName, RequestFlags, ServerFlags, flag
from .outputs import check_writable, parse_destination, save_preview, save_result

if TYPE_CHECKING:
    from ..api.model_info import ModelInfo
    from ..protos.v1.api_pb2 import GenerateRequest


def generate(
    request_flags: RequestFlags,
    model_flags: ModelFlags,
    server_flags: ServerFlags,
    prompt: Annotated[
        str | None, typer.Argument(help="What to draw. --like may give it.", show_default=False)
    ] = None,
    output_name: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help=".png, .jpg, .webp, .mp4 or .safetensors, here or in a bucket. Default: out.*",
        ),
    ] = None,
    like_file: Annotated[
        str | None,
        flag("Take an earlier output's settings, and say what then differs.", "FILE", "--like"),
    ] = None,
    model: ModelOrName = None,
    in_process: InProcess = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Submit a job to --server, and print its id.")
    ] = False,
    callback_url: Annotated[
        str | None, flag("With --detach, have the server call this when the job ends.", "URL")
    ] = None,
    job_metadata: Annotated[
        list[str] | None, flag("With --detach, text for the job to carry.", "NAME=TEXT")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a picture or a video, with a running server or with workers started for it."""
    from ..api.object_path import ObjectPath, parse_path
    from ..client.exchange import build_request
    from ..client.result import format_for

    output = parse_destination(output_name) if output_name else None
    source = ModelSource(model, model_flags, server_flags, in_process)
    options = request_flags.options_for_own_files() | source.request_options
    like = None
    if like_file:
        from .like import Like

        like = Like.read(parse_path(like_file))
        given = request_flags.options() | source.request_options
        prompt, options = like.request(prompt, given)
        like.configure(source, given)
        output = output or like.default_output()
    if prompt is None:
        raise ValueError("the prompt is missing; give one, or give --like FILE")
    if output:
        options["format"] = format_for(output)
    request = build_request(prompt, options)
    if detach and not source.is_remote:
        raise ValueError(
            "--detach needs --server: a model that the command loads ends with the command"
        )
    if detach and isinstance(output, ObjectPath):
        raise ValueError(
            "with --detach, nothing would be written to the bucket. "
            "Give the URL to `quadtone job get -o`, or start the server with --results"
        )
    if (callback_url or job_metadata) and not detach:
        raise ValueError("--callback-url and --job-metadata need --detach, which makes a job")
    metadata = _parse_job_metadata(job_metadata or [])
    if not detach:
        check_writable(output, request.count)

    def check(info: "ModelInfo") -> list["GenerateRequest"]:
        from ..api.request import resolve
        from ..gateway.signing import check_signable

        if source.config.sign_cert and request.format:
            check_signable(request.format)
        return [resolve(request, info)]

    source.load_enhancer_for([options.get("enhance")])
    with source.connect(check) as server, server.client() as client:
        if detach:
            job = client.submit(prompt, callback_url=callback_url, metadata=metadata, **options)
            if like:
                say(f"With --detach, the output is not compared with {like.path}")
            print(json.dumps({"id": job.id}) if as_json else job.id)
            return
        slowdowns = Slowdowns(client, source.name_on_server)
        with progress_bars(request.count, on_accepted=slowdowns.show) as show:
            on_preview = partial(save_preview, (output or Path("out")).with_suffix(".preview.jpg"))
            result = client.generate(prompt, on_progress=show, on_preview=on_preview, **options)
        report = save_result(result, output)
        if like:
            report["like"] = like.report(result.data)
        slowdowns.show()  # only now has the model been compiled, or not
        workers = workers_json(client.info()) if as_json else []
    if as_json:  # while a model of our own runs, standard output is redirected
        print(json.dumps(report | {"workers": workers}))


def _parse_job_metadata(items: list[str]) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not equals:
            raise ValueError(f"--job-metadata {item!r:.80} is not NAME=TEXT")
        if name in metadata:
            raise ValueError(f"--job-metadata gives {name!r:.80} twice")
        metadata[name] = text
    return metadata
