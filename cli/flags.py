"""Flags that several commands share. A command takes a group of them as one dataclass argument."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ..api.config import Config


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
MODEL_HELP = "A pipeline folder, a Hugging Face id, demo (the default) or demo-dense."


@dataclass
class ModelFlags:
    tp: Annotated[int | None, flag("Tensor-parallel degree of the denoiser.", "N")] = None
    encoder_tp: Annotated[int | None, flag("Tensor-parallel degree of the text encoders.", "N")] = None
    replicas: Annotated[int | None, flag("Denoiser replicas.", "N")] = None
    component: Annotated[
        list[str] | None, flag("Replace one component by a folder, a file or owner/repo[/file].", "NAME=SOURCE")
    ] = None
    quantization: Annotated[
        list[str] | None, flag("Quantize dense weights at load: fp8 or mxfp4.", "[COMPONENT=]METHOD")
    ] = None
    quantize_rest: Annotated[str | None, flag("Also quantize what a quantized checkpoint left dense.", "fp8")] = None
    ignore: Annotated[list[str] | None, flag("Keep matching layers dense.", "PATTERN")] = None
    activations: Annotated[str | None, flag("auto, 4, 8 or full.", "BITS")] = None
    backend: Annotated[str | None, flag("Force a back end.", "NAME")] = None
    lora: Annotated[
        list[str] | None, flag("Load an adapter: for every request, or named, for requests to pick.", "[NAME=]SOURCE")
    ] = None
    offload: Annotated[str | None, flag("Stream blocks from host memory.", "layers")] = None
    attention: Annotated[str | None, flag("auto or fp8.", "KIND")] = None
    compile: Annotated[bool | None, flag("Compile the transformer's blocks.", None, "--compile")] = None
    dtype: Annotated[str | None, flag("float32, bfloat16 or float16.", "TYPE")] = None
    device: Annotated[str | None, flag("auto, cpu or cuda.", "KIND")] = None
    revision: Annotated[str | None, flag("Branch, tag or commit of a Hugging Face model.", "REV")] = None
    ray_address: Annotated[str | None, flag("Join this Ray cluster, and start none.", "HOST:PORT")] = None
    config: Annotated[Path | None, flag("Settings in YAML. Flags win.", "FILE")] = None

    def given(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value not in (None, [])]

    def to_config(self, **more: Any) -> "Config":
        from ..api.config import load_config

        flags = dict(vars(self))
        return load_config(flags.pop("config"), **flags, **more)


@dataclass
class RequestFlags:
    seed: Annotated[int | None, flag("Random, and reported, when not given.", "N")] = None
    steps: Annotated[int | None, flag("Denoising steps.", "N")] = None
    size: Annotated[str | None, flag("Such as 1024x768.", "WxH")] = None
    frames: Annotated[int | None, flag("Video frames.", "N")] = None
    negative_prompt: Annotated[str | None, flag("What to steer away from.", "TEXT")] = None
    guidance: Annotated[float | None, flag("The family's usual guidance scale.", "X")] = None
    guidance_2: Annotated[float | None, flag("Guidance of the second expert.", "X")] = None
    flow_shift: Annotated[float | None, flag("Shift of the noise schedule.", "X")] = None
    max_sequence_length: Annotated[int | None, flag("Prompt tokens that are read.", "N")] = None
    first_frame: Annotated[Path | None, flag("A picture to start the video with.", "FILE")] = None
    last_frame: Annotated[Path | None, flag("A picture to end the video with.", "FILE")] = None
    count: Annotated[int | None, flag("Results, from consecutive seeds.", "N")] = None
    use_lora: Annotated[list[str] | None, flag("Apply an adapter that the server has.", "NAME[:WEIGHT]")] = None

    def options(self) -> dict[str, Any]:
        """As the client's keywords."""
        from ..client.batch.cells import parse_size

        options = {name: value for name, value in vars(self).items() if value not in (None, [])}
        if "size" in options:
            options["width"], options["height"] = parse_size(options.pop("size"))
        return options


@dataclass
class ServerFlags:
    server: Annotated[str | None, flag("A running `quadtone serve`.", "HOST:PORT")] = None
    token_file: Annotated[Path | None, flag("The server's token. QUADTONE_TOKEN also gives it.", "FILE")] = None
    tls_ca: Annotated[Path | None, flag("Use TLS, and trust this certificate.", "FILE")] = None


def flatten(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer wants it: with each dataclass argument spread into its fields."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**values, **gathered)

    return with_parameters(flat, parameters)


def with_parameters(function: Any, parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Have typer see these parameters on a wrapper that takes keywords."""
    function.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])
    function.__annotations__ = {one.name: one.annotation for one in parameters}
    return function
