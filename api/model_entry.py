"""The settings of one model of a config, and the rules for its names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .mesh import Mesh
from .model_options import ModelOptions
from .stage_config import Count, Stages

# A name is safe in a URL, a metric's label, a log and a file's name.
NAME = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
NAME_RULE = (
    "use up to 63 letters, digits, dots, hyphens and underscores, "
    "with a letter or a digit at each end"
)
# These keys describe one model, so the entries of `models` do not inherit them.
OWN_KEYS = ("model", "revision", "component", "lora", "aliases", "defaults")


def _split_aliases(value: object) -> object:
    if isinstance(value, str):
        return [alias.strip() for alias in value.split(",")]
    return value


def _check_alias(alias: str) -> str:
    """An alias may also have the form of a Hugging Face id, which other servers use as a name."""
    if not re.fullmatch(f"({NAME}/)?{NAME}", alias):
        raise ValueError(f"{alias!r:.80} cannot be an alias; {NAME_RULE}")
    return alias


class ModelSettings(ModelOptions):
    """What both the top level of a config and an entry of `models` can say about a model."""

    aliases: Annotated[
        tuple[Annotated[str, AfterValidator(_check_alias)], ...],
        BeforeValidator(_split_aliases),
        Field(description="Other names that a request may use."),
    ] = ()
    stages: Stages = Stages()

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for name, stage in self.stages.items():
            if name == "denoise":
                continue
            if stage.mesh != Mesh(stage.tp):
                raise ValueError(
                    f"stages.{name} takes only tp: sp and cfg_parallel divide the denoiser"
                )
            if stage.replicas == 0:
                raise ValueError(
                    f"stages.{name}.replicas cannot be 0; "
                    "give the denoiser `replicas: 0`, and the other stages start on demand with it"
                )
        if self.cuda_graphs and self.stages.denoise.sp > 1:
            raise ValueError(
                "--cuda-graphs cannot be used with --sp: "
                "a graph would replay another request's exchange"
            )
        return self

    @property
    def meshes(self) -> dict[str, Mesh]:
        return {name: stage.mesh for name, stage in self.stages.items()}

    def model_options(self) -> ModelOptions:
        """The workers' settings. Local paths are absolute, as workers may start elsewhere."""
        values = self.model_dump(include=set(ModelOptions.model_fields))
        values["component"] = {name: _absolute(source) for name, source in self.component.items()}
        values["lora"] = [
            str(lora._replace(source=_absolute(lora.source))) for lora in self.adapters
        ]
        if self.model not in ("demo", "demo-dense"):
            values["model"] = _absolute(self.model)
        return ModelOptions(**values)


class ModelEntry(ModelSettings):
    """One entry of `models`."""

    max_replicas: Count | None = None  # the most denoisers that work for it at once

    @model_validator(mode="after")
    def _check_entry(self) -> Self:
        if "model" not in self.model_fields_set or not self.model.strip():
            raise ValueError("it has no `model`; give a folder, a Hugging Face id or demo")
        for name, stage in self.stages.items():
            if name != "denoise" and stage.given_replicas is not None:
                raise ValueError(
                    f"models share their {name} replicas, "
                    f"so stages.{name}.replicas belongs at the top level"
                )
        if self.max_replicas and self.max_replicas < (self.replicas or 0):
            raise ValueError(f"max_replicas {self.max_replicas} is below replicas {self.replicas}")
        return self

    @property
    def replicas(self) -> int | None:
        """The denoisers that are kept for it. None shares the pool, and 0 loads on demand."""
        return self.stages.denoise.given_replicas

    def inheriting(self, top: ModelSettings) -> "ModelEntry":
        """Return this entry, with the top level's value for each key that it does not set.

        The top level's numbers of replicas are those of the pools. Only `replicas: 0` is inherited.
        """
        values = top.model_dump(include=set(ModelOptions.model_fields), exclude_unset=True)
        values |= self.model_dump(exclude_unset=True)
        stages = {}
        for name, stage in self.stages.items():
            inherited = getattr(top.stages, name).model_dump(exclude_unset=True)
            if inherited.get("replicas"):
                del inherited["replicas"]
            stages[name] = inherited | stage.model_dump(exclude_unset=True)
        values["stages"] = stages
        return ModelEntry(**values)


def check_names(models: Mapping[str, ModelEntry]) -> None:
    """Refuse a name that is not plain, and names or aliases that differ at most in their case."""
    owners: dict[str, str] = {}
    for name, entry in models.items():
        if not re.fullmatch(NAME, name):
            raise ValueError(f"{name!r:.80} cannot be a model's name; {NAME_RULE}")
        for text in (name, *entry.aliases):
            owner = owners.get(text.lower())
            if owner == name:
                raise ValueError(f"'{text}' is given twice for {name}")
            if owner is not None:
                raise ValueError(f"'{text}' names both {owner} and {name}")
            owners[text.lower()] = name


def _absolute(source: str) -> str:
    path = os.path.expanduser(source)  # Path's own methods raise on an unknown user or a long name
    return str(Path(path).absolute()) if os.path.exists(path) else source
