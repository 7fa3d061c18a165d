"""The models that a server offers, as plain data. Light to import: no torch, no Ray."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import TypeAdapter

from .memory import MemoryNeeds
from .model_info import ModelInfo
from .model_options import ModelOptions

# Programs that were written for OpenAI send these. They stand for the default model.
OPENAI_NAMES = re.compile(r"dall-e-[23]|(gpt-image|chatgpt-image|sora)-[\w.-]+")


@dataclass(frozen=True)
class StageSpec:
    """All that a worker needs in order to load one stage of a model."""

    model_id: str
    part: str
    options: ModelOptions
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: MemoryNeeds | None = None
    family: str | None = None  # that the model was checked with, which may be a plug-in's
    weights: dict[str, str] = field(default_factory=dict)  # as in ServedModel

    def to_json(self) -> bytes:
        return _STAGE_SPEC.dump_json(self)

    @staticmethod
    def from_json(data: bytes) -> "StageSpec":
        return _STAGE_SPEC.validate_json(data)


_STAGE_SPEC = TypeAdapter(StageSpec)


@dataclass(frozen=True)
class ServedModel:
    """One entry of a config, after its files have been checked."""

    name: str
    # It changes with the files and with the settings that they are loaded with.
    id: str
    info: ModelInfo
    options: ModelOptions
    # By stage: a key for the weights that it loads. Stages with equal keys share one copy.
    parts: Mapping[str, str]
    # By stage: the pool of replicas that runs it.
    pools: Mapping[str, str]
    aliases: tuple[str, ...] = ()
    # So many denoisers are kept for it. With 0 it is also unloaded when idle.
    min_replicas: int | None = None
    max_replicas: int | None = None  # the most denoisers that work for it at once
    is_listed: bool = True  # under `models:`. If not, it is the only model of its config
    # By component or fixed adapter: a digest of its content. See api/weights.py.
    weights: Mapping[str, str] = field(default_factory=dict)
    # Models that have one of these digests in common are taken for one, and get the same LoRAs.
    lineage: tuple[str, ...] = ()

    @classmethod
    def alone(cls, info: ModelInfo, options: ModelOptions, id: str = "only") -> Self:
        """The model of a server that has no other."""
        parts = {stage: f"{id}/{stage}" for stage in info.stages}
        pools = {stage: stage for stage in info.stages}
        return cls(info.name, id, info, options, parts, pools, is_listed=False)

    @property
    def is_on_demand(self) -> bool:
        return self.min_replicas == 0

    @property
    def entry_name(self) -> str:
        """The name of its entry in the config. The one model of a config has the name ""."""
        if self.is_listed:
            return self.name
        return ""

    @property
    def source_names(self) -> list[str]:
        """What other servers would call a model that has been given no name.

        These are the id or the path that it was loaded by, and the repository that it is a copy of.
        They are not listed as aliases, since a path is not for callers to learn.
        """
        if self.is_listed:
            return []
        return [name for name in (self.options.model, self.info.origin) if name]

    def spec(self, stage: str) -> StageSpec:
        info = self.info
        part = self.parts[stage]
        weights = dict(self.weights)
        return StageSpec(self.id, part, self.options, info.pins, info.memory, info.family, weights)


@dataclass(frozen=True)
class Catalog:
    """What a gateway serves, and so what it must pass on to its replacement."""

    models: tuple[ServedModel, ...]  # the default first
    # Models that have lost their names, and on which accepted jobs are still to finish.
    retired: tuple[ServedModel, ...] = ()
