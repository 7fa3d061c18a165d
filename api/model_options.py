"""What the user asks of a model. Light to import: no torch."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _lower(value: object) -> object:
    return str(value).strip().lower() if isinstance(value, str | int) else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def assignments(bare: str | None) -> BeforeValidator:
    """Reads `NAME=VALUE`, a list of those, or a mapping. `bare` is the name for a value that comes alone."""

    def parse(value: object) -> object:
        if not isinstance(items := _listed(value), list):
            return value
        result: dict[str, str] = {}
        for item in map(str, items):
            name, assigned = item.split("=", 1) if "=" in item else (bare, item)
            if not name or not assigned:
                raise ValueError(f"'{item}' is not NAME=VALUE")
            if result.setdefault(name.strip(), assigned.strip()) != assigned.strip():
                raise ValueError(f"{name} is given twice, as {result[name.strip()]} and as {assigned}")
        return result

    return BeforeValidator(parse)


def _dtype(value: object) -> object:
    name = _lower(value)
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "auto": None}.get(str(name), name)


AnyCase = BeforeValidator(_lower)


class ModelOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    model: str = "demo"
    revision: str | None = None
    component: Annotated[dict[str, str], assignments(None)] = {}
    quantization: Annotated[dict[str, Annotated[Literal["fp8", "mxfp4"], AnyCase]], assignments("transformer")] = {}
    quantize_rest: Annotated[Literal["fp8"] | None, AnyCase] = None
    ignore: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    activations: Annotated[Literal["auto", "4", "8", "full"], AnyCase] = "auto"
    backend: Annotated[str, AnyCase] = "auto"
    lora: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    offload: Annotated[Literal["layers"] | None, AnyCase] = None
    attention: Annotated[Literal["auto", "fp8"], AnyCase] = "auto"
    compile: bool = False
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, BeforeValidator(_dtype)] = None

    @property
    def adapters(self) -> list[tuple[str | None, str]]:
        """Each LoRA's name and source. One with no name applies to every request."""
        found = (re.fullmatch(r"(?:([\w.-]+)=)?(.*)", item, re.DOTALL) for item in self.lora)
        return [(match[1], match[2]) for match in found if match]
