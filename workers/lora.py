"""The adapters of one rank of one stage, and which component of the pipeline each part of an adapter is for."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from ..api.lora import LoraOption
from ..api.request import lora_weights
from ..loader.errors import CheckpointError, listing
from ..loader.files.hub import Source
from ..loader.lora.changes import Change
from ..loader.lora.file import read_changes
from ..loader.lora.layers import AdaptedModel
from ..loader.lora.load import load_adapter
from ..loader.lora.match import Matched, match_changes
from ..loader.planning.plan import Plan
from ..loader.planning.report import by_reason
from ..protos.v1.api_pb2 import GenerateRequest
from .model import Model

log = logging.getLogger(__name__)

EXPERTS = {"high": ("transformer",), "low": ("transformer_2",), "both": ("transformer", "transformer_2")}
# Wan2.2's LoRAs come as two files with equal keys, one for each expert. Only their names tell them apart.
EXPERT, BARE_EXPERT = re.compile(r"(high|low)[ _-]?noise"), re.compile(r"(?<![a-z])(high|low)(?![a-z])")


def check_adapters(model: Model, plans: Mapping[str, Plan]) -> None:
    """`plans` has every component of the pipeline. Keys that are rightly left out are listed in the log."""
    names = [option.name for option in model.options.adapters if option.name]
    if twice := {name for name in names if names.count(name) > 1}:
        raise CheckpointError(f"--lora gives the name {listing(twice)} to more than one adapter")
    for option in model.options.adapters:
        with _naming(option):
            parts = match_adapter(model, option, plans).values()
            unused = {key: reason for part in parts for key, reason in part.unused.items()}
            if not any(part.changes for part in parts):
                raise CheckpointError(f"it changes nothing in this model; {'; '.join(by_reason('unused', unused))}")
        for line in by_reason("unused", unused):
            log.warning("LoRA %s: %s", option.label, line)


class Adapters:
    """Those of `--lora` at first. Others may be added and removed between requests."""

    def __init__(self, model: Model, plans: Mapping[str, Plan], device: torch.device) -> None:
        """`plans` has this stage's components, already filled."""
        self.model, self.plans, self.device = model, plans, device
        fixed_shape = model.options.compiles(device.type) and "transformer" in plans  # no other stage is compiled
        self.components = {name: AdaptedModel(plan, device, fixed_shape) for name, plan in plans.items()}
        self.options: dict[str, LoraOption] = {}
        self.unused: dict[str, set[str]] = {}
        self.selected: dict[str, float] | None = None
        for index, option in enumerate(model.options.adapters):
            # A request cannot name an unnamed adapter: the colon ends a name there.
            self.add(option.name or f":{index}", option)

    @property
    def summary(self) -> str:
        files = (f"{option.name}=" * bool(option.name) + option.label for option in self.options.values())
        changed = sum(len(component.changed()) for component in self.components.values())
        unused = sum(map(len, self.unused.values()))
        return f"{', '.join(files)} ({changed} layers{f', {unused} unused' if unused else ''})"

    def add(self, name: str, option: LoraOption) -> None:
        """All of it is read before any model is touched."""
        with _naming(option):
            parts = match_adapter(self.model, option, self.plans)
            loaded = {key: load_adapter(part, self.plans[key], self.device) for key, part in parts.items()}
        self.selected = None
        for key, adapter in loaded.items():
            self.components[key].add(name, adapter)
        self.options[name], self.unused[name] = option, {key for part in parts.values() for key in part.unused}

    def remove(self, name: str) -> None:
        del self.options[name], self.unused[name]
        self.selected = None
        for component in self.components.values():
            component.remove(name)

    def select(self, request: GenerateRequest) -> None:
        """Called before every request."""
        asked = lora_weights(request)
        weights = {name: o.weight * (asked.get(name, 0.0) if o.name else 1.0) for name, o in self.options.items()}
        if weights == self.selected:
            return
        self.selected = None  # running out of memory midway must not leave a mixture that passes for the last choice
        for component in self.components.values():
            component.select(weights)
        self.selected = weights


def match_adapter(model: Model, option: LoraOption, plans: Mapping[str, Plan]) -> dict[str, Matched]:
    """What one adapter changes in each component of `plans`."""
    checkpoint = Source.parse(option.source, pins=model.pins).open()
    if checkpoint.fetch and len(checkpoint.files) == 1:
        checkpoint.fetch()  # it is small, and its alphas would take a request each
    changes: dict[str, list[Change]] = defaultdict(list)
    for change in read_changes(checkpoint):
        wanted = change.module.components
        changes[next((name for name in wanted if name in model.sources), wanted[-1])].append(change)
    if "transformer_2" in model.sources:
        changes = _among_experts(changes, option.expert, next(iter(checkpoint.files)))
    elif option.expert:
        raise CheckpointError(f":{option.expert} chooses among two experts, and this model has one transformer")
    for name in changes.keys() - model.sources.keys():
        raise CheckpointError(f"this model has no {name}, for {listing(change.key for change in changes[name])}")
    return {name: match_changes(changes.get(name, ()), plan) for name, plan in plans.items()}


def _among_experts(changes: dict[str, list[Change]], expert: str | None, file_name: str) -> dict[str, list[Change]]:
    """The user's word decides, then the file's name, then its keys."""
    given = [name for name in EXPERTS["both"] if name in changes]
    if expert and len(given) != 1:
        held = "layers of both experts" if given else "no layer of a transformer"
        raise CheckpointError(f":{expert} is for a file with one expert's layers, and this one has {held}")
    if not expert and given != ["transformer"]:
        return changes
    own = changes.pop(given[0])
    expert = expert or _expert_named(file_name, any(change.module.by_diffusers for change in own))
    return changes | dict.fromkeys(EXPERTS[expert], own)


def _expert_named(file_name: str, keys_name_the_first: bool) -> str:
    # A bare word may be part of the adapter's subject, as in low_poly_high_noise.
    named = set(EXPERT.findall(file_name.lower()) or BARE_EXPERT.findall(file_name.lower()))
    if not named and keys_name_the_first:
        return "high"
    if len(named) != 1:
        raise CheckpointError(
            f"the model has two experts, and the name {file_name} does not say which this is for. "
            "Add :high, :low or :both after it"
        )
    return named.pop()


@contextmanager
def _naming(option: LoraOption) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"LoRA {option.source}: {error}") from error
