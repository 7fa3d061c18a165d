"""What the user asks of a model. Light to import: no torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .lora import LoraOption
from .options import STAGES
from .request_defaults import DefaultValue, read_defaults

EVERY_STAGE = "all"
DENSE = "none"  # the method for a component that would otherwise follow the transformer
DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "auto": None}


@dataclass(frozen=True)
class Flag:
    """In a setting's annotation, makes it a command-line flag too. A `bool` takes no value."""

    help: str
    metavar: str | None = None
    group: Literal["model", "server"] = "model"  # only `serve` has the server's flags


def _lower(value: object) -> object:
    return str(value).strip().lower() if isinstance(value, str | int) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def assignments(bare: str | None) -> BeforeValidator:
    """A validator that reads `NAME=VALUE`, a list of those, or a mapping.

    `bare` is the name for a value that comes alone.
    """

    def parse(value: object) -> object:
        items = _listed(value)
        if not isinstance(items, list):
            return value
        result: dict[str, str] = {}
        for item in map(str, items):
            name = bare
            assigned = item
            if "=" in item:
                name, assigned = item.split("=", 1)
            if not name or not assigned:
                raise ValueError(f"'{item}' is not NAME=VALUE")
            earlier = result.setdefault(name.strip(), assigned.strip())
            if earlier != assigned.strip():
                raise ValueError(f"{name} is given twice, as {earlier} and as {assigned}")
        return result

    return BeforeValidator(parse)


def _dtype(value: object) -> object:
    name = _lower(value)
    return DTYPE_ALIASES.get(str(name), name)


def _by_stage(settings: dict[str, str]) -> dict[str, str]:
    """Check the settings of `offload`, and replace "all" by each stage."""
    by_stage: dict[str, str] = {}
    for name, value in settings.items():
        setting = value.lower()
        if setting != "layers":
            raise ValueError(f"'{value}' is not a way to offload; give layers, or STAGE=layers")
        if name.lower() == EVERY_STAGE:
            by_stage |= dict.fromkeys(STAGES, setting)
        elif name.lower() in STAGES:
            by_stage[name.lower()] = setting
        else:
            raise ValueError(f"'{name}' is not a stage; choose from {', '.join(STAGES)}")
    return by_stage


AnyCase = BeforeValidator(_lower)
Repeatable = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class ModelOptions(BaseModel):
    """The settings that every worker loads its models with."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    model: Annotated[
        str, Field(description="A pipeline folder, a Hugging Face id, demo or demo-dense.")
    ] = "demo"
    revision: Annotated[
        str | None, Flag("Branch, tag or commit of a Hugging Face model.", "REV")
    ] = None
    component: Annotated[
        dict[str, str],
        assignments(None),
        Flag("Replace one component by a folder, a file or owner/repo[/file].", "NAME=SOURCE"),
    ] = {}
    load_enhancer: Annotated[
        bool | None,
        Flag("Load the prompt enhancer. Default: if it is on by default, or is a --component."),
    ] = None
    quantization: Annotated[
        dict[str, Annotated[Literal["fp8", "int8", "mxfp4", "none"], AnyCase]],
        assignments("transformer"),
        Flag("Quantize dense weights at load: fp8, int8, mxfp4 or none.", "[COMPONENT=]METHOD"),
    ] = {}
    quantize_rest: Annotated[
        Literal["fp8"] | None,
        AnyCase,
        Flag("Also quantize what a quantized checkpoint left dense.", "fp8"),
    ] = None
    ignore: Annotated[Repeatable, Flag("Keep matching layers dense.", "PATTERN")] = ()
    activations: Annotated[
        Literal["auto", "4", "8", "full"],
        AnyCase,
        Flag("Bits for activations: auto, 4, 8 or full.", "BITS"),
    ] = "auto"
    backend: Annotated[str, AnyCase, Flag("Force a back end.", "NAME")] = "auto"
    lora: Annotated[
        Repeatable,
        Flag(
            "Load an adapter: for every request, or named, for requests to pick. "
            "For Wan2.2, add :high, :low or :both.",
            "[NAME=]SOURCE[:WEIGHT]",
        ),
    ] = ()
    offload: Annotated[
        dict[str, str],
        AfterValidator(_by_stage),
        assignments(EVERY_STAGE),
        Flag(
            "Stream blocks from host memory, in one stage or in all. Default: only if needed.",
            "[STAGE=]layers",
        ),
    ] = {}
    tile_above: Annotated[
        int | None,
        Field(ge=1),
        Flag("Decode frames of more pixels in tiles. Default: the model's.", "PIXELS"),
    ] = None
    attention: Annotated[
        Literal["auto", "fp8", "int8", "sparse"],
        AnyCase,
        Flag("auto, fp8, int8, or sparse for video.", "KIND"),
    ] = "auto"
    compile: Annotated[
        bool | None,
        Flag("Compile the transformer's blocks, and Wan's VAE on a GPU. Default: on a GPU."),
    ] = None
    expand_weights: Annotated[
        bool, Flag("Keep 4-bit weights that run as 8-bit expanded: faster, but larger.")
    ] = False
    cuda_graphs: Annotated[bool, Flag("Launch each compiled block as a CUDA graph.")] = False
    metadata: Annotated[
        bool | None, Flag("Write the seed and settings into each output. Default: yes.")
    ] = None
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        BeforeValidator(_dtype),
        Flag("float32, bfloat16 or float16.", "TYPE"),
    ] = None
    defaults: Annotated[
        dict[str, DefaultValue],
        BeforeValidator(read_defaults),
        Field(description="Options for the requests that do not set them."),
    ] = {}

    def for_cluster_cpus(self) -> Self:
        """The options for the CPUs of a joined cluster, where the default dtype is float32.

        Its nodes may differ in their bfloat16 instructions, and all stages must use one dtype.
        """
        return self.model_copy(update={"dtype": self.dtype or "float32"})

    @model_validator(mode="after")
    def _check_cuda_graphs(self) -> Self:
        if self.cuda_graphs and self.compile is False:
            raise ValueError(
                "--cuda-graphs records compiled blocks, so it cannot be used with --no-compile"
            )
        if self.cuda_graphs and "denoise" in self.offload:
            raise ValueError(
                "--cuda-graphs cannot be used with --offload for denoise, "
                "which moves the weights that a graph reads"
            )
        if self.cuda_graphs and self.attention == "sparse":
            raise ValueError(
                "--cuda-graphs cannot be used with --attention sparse, "
                "whose kernels change from step to step"
            )
        return self

    def compiles(self, device_kind: str) -> bool:
        if self.cuda_graphs:
            return True
        if self.compile is None:
            return device_kind != "cpu"
        return self.compile

    def chosen(self) -> dict[str, Any]:
        """The options that were set and may shape a result. Compiling counts only if asked for."""
        # The defaults are left out, because each resolved request holds those that it took.
        names = set(ModelOptions.model_fields) - {"cuda_graphs", "offload", "defaults"}
        names.remove("load_enhancer")  # a request's own `enhance` says whether it had an effect
        if not self.compile:
            names.remove("compile")
        if self.metadata is not False:
            names.remove("metadata")
        return self.model_dump(include=names, exclude_defaults=True, mode="json")

    @property
    def adapters(self) -> list[LoraOption]:
        return [LoraOption.parse(item) for item in self.lora]
