"""The LoRAs of one rank of one stage."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

import torch

from ..api.request import lora_weights
from ..loader.errors import CheckpointError, listing
from ..loader.files.hub import Source
from ..loader.lora.file import Pair, read_pairs
from ..loader.lora.layers import Adapted, attach
from ..loader.lora.match import match_pairs
from ..loader.planning.plan import Plan
from ..protos.v1.api_pb2 import GenerateRequest

if TYPE_CHECKING:
    from .model import Model

# Wan2.2's LoRAs come as two files with equal keys, one for each expert. Only their names tell them apart.
EXPERT, BARE_EXPERT = re.compile(r"(high|low)[ _-]?noise"), re.compile(r"(?<![a-z])(high|low)(?![a-z])")


def check_adapters(model: "Model", plans: Mapping[str, Plan]) -> None:
    """`plans` has every component of the pipeline."""
    names = [name for name, _ in model.options.adapters if name]
    if twice := {name for name in names if names.count(name) > 1}:
        raise CheckpointError(f"--lora gives the name {listing(twice)} to more than one adapter")
    for _, source in model.options.adapters:
        _read(model, source, plans)


class Adapters:
    def __init__(self, model: "Model", plans: Mapping[str, Plan], device: torch.device) -> None:
        """`plans` has this stage's components, already filled."""
        # A request cannot name an unnamed adapter: the colon ends a name there.
        sources = {name or f":{index}": source for index, (name, source) in enumerate(model.options.adapters)}
        adapters = {name: _read(model, source, plans) for name, source in sources.items()}
        self.fixed_shape = model.options.compile and "transformer" in plans  # no other stage is compiled
        self.layers: list[Adapted] = []
        changed = 0
        for component, plan in plans.items():
            own = {name: parts[component] for name, parts in adapters.items()}
            self.layers += attach(plan, own, device, self.fixed_shape)
            changed += len({layer for pairs in own.values() for layer in pairs})
        self.always = {name: 1.0 for name in sources if name.startswith(":")}
        files = (f"{name}=" * bool(name) + PurePath(source).name for name, source in model.options.adapters)
        self.summary = f"{', '.join(files)} ({changed} layers)"
        self.weights: dict[str, float] | None = None

    def select(self, request: GenerateRequest) -> None:
        """Called before every request."""
        if (weights := self.always | lora_weights(request)) == self.weights:
            return
        self.weights = None  # running out of memory midway must not leave a mixture that passes for the last choice
        for layer in self.layers:
            layer.select(weights, self.fixed_shape)
        self.weights = weights


def _read(model: "Model", source: str, plans: Mapping[str, Plan]) -> dict[str, dict[str, Pair]]:
    """One adapter's pairs, by component of `plans` and by layer."""
    try:
        checkpoint = Source.parse(source).open()
        if checkpoint.fetch and len(checkpoint.files) == 1:
            checkpoint.fetch()  # it is small, and its alphas would take a request each
        pairs = read_pairs(checkpoint)
        if "transformer_2" in model.sources and {"transformer", "transformer_2"} & {p.component for p in pairs} == {
            "transformer"
        }:
            expert = _expert(next(iter(checkpoint.files)), any(p.up.key.startswith("transformer.") for p in pairs))
            pairs = [replace(p, component=expert) if p.component == "transformer" else p for p in pairs]
        if stray := [pair for pair in pairs if pair.component not in model.sources]:
            raise CheckpointError(f"this model has no {stray[0].component}, for {listing(p.up.key for p in stray)}")
        return {name: match_pairs((p for p in pairs if p.component == name), plan) for name, plan in plans.items()}
    except CheckpointError as error:
        raise CheckpointError(f"LoRA {source}: {error}") from error


def _expert(file_name: str, keys_name_the_first: bool) -> str:
    # A bare word may be part of the adapter's subject, as in low_poly_high_noise.
    named = set(EXPERT.findall(file_name.lower()) or BARE_EXPERT.findall(file_name.lower()))
    if not named and keys_name_the_first:
        return "transformer"
    if len(named) != 1:
        raise CheckpointError(
            f"the model has two experts, and the name {file_name} does not say which this is for. "
            "Put either high_noise or low_noise in it; to change both, give a copy under each name"
        )
    return "transformer" if named == {"high"} else "transformer_2"
