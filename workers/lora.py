"""A stage's LoRA adapters, and which component of the pipeline each part of an adapter is for."""

import hashlib
import logging
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..api.logs import one_line
from ..api.lora import LoraOption
from ..api.request import lora_weights
from ..loader.errors import AdapterTooLarge, CheckpointError, listing
from ..loader.files.checkpoint import Checkpoint
from ..loader.files.stamps import Stamp
from ..loader.lora.changes import Change
from ..loader.lora.digests import adapter_digests
from ..loader.lora.file import open_adapter, read_changes
from ..loader.lora.layers import AdaptedModel
from ..loader.lora.load import Adapter, load_adapter
from ..loader.lora.match import Matched, match_changes
from ..loader.planning.plan import Plan
from ..loader.planning.report import by_reason
from ..protos.v1.api_pb2 import GenerateRequest
from .engine.interface import AdapterReport
from .families.components import Role
from .model import Model

log = logging.getLogger(__name__)

Changes = dict[str, list[Change]]  # by component

SECOND_PASS_KEY = ":second pass"  # no request can name it, since a colon ends a name there
UNCOUNTED_TEXT_BYTES = 256 << 10
EXPERTS = {"high": "transformer", "low": "transformer_2"}
# Wan2.2's LoRAs come as a file for each expert. Their keys are equal, so only their names differ.
EXPERT_IN_NAME = re.compile(r"(high|low)[ _-]?noise")
BARE_EXPERT_IN_NAME = re.compile(r"(?<![a-z])(high|low)(?![a-z])")


def check_adapters(model: Model, plans: Mapping[str, Plan]) -> None:
    """Refuse a `--lora` that does not fit, and log unused keys. `plans` has every component."""
    names = [option.name for option in model.options.adapters if option.name]
    repeated = {name for name in names if names.count(name) > 1}
    if repeated:
        raise CheckpointError(f"--lora gives the name {listing(repeated)} to more than one adapter")
    for option in model.adapters:
        with _naming(option):
            matches = match_adapter(model, option, plans).values()
            unused = {key: reason for matched in matches for key, reason in matched.unused.items()}
            unused_lines = list(by_reason("unused", unused))
            if not any(matched.changes for matched in matches):
                raise CheckpointError(
                    f"it changes nothing in this model; {'; '.join(unused_lines)}"
                )
        for line in unused_lines:
            log.warning("LoRA %s: %s", option.label, line)


@dataclass(frozen=True, eq=False)
class AdapterFile:
    """One file of an adapter, as one rank holds it."""

    option: LoraOption
    by_component: dict[str, Adapter]
    unused: dict[str, str]  # the reason for each key that is left out
    sample: str  # a checksum of part of the file, equal on every rank
    header: Mapping[str, str]  # the file's metadata

    @property
    def nbytes(self) -> int:
        """What it takes on this rank. The text that is kept with it counts only if it is long."""
        tensor_bytes = sum(adapter.nbytes for adapter in self.by_component.values())
        texts = [*self.header, *self.header.values(), *self.unused]
        text_bytes = sum(sys.getsizeof(text) for text in texts)
        return tensor_bytes + max(text_bytes - UNCOUNTED_TEXT_BYTES, 0)

    @property
    def changed_layers(self) -> int:
        adapters = self.by_component.values()
        return sum(len(adapter.branches) + len(adapter.differences) for adapter in adapters)


@dataclass(frozen=True)
class LoraChoice:
    """The adapter files that one request runs with, and their weights, under the same keys.

    It holds the files themselves, so a paused request outlives the removal of its adapter.
    """

    files: dict[str, AdapterFile] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    second_pass: "LoraChoice | None" = None  # where that pass runs with others

    def digest(self) -> str:
        chosen = [
            (file.sample, file.option.expert, self.weights[key]) for key, file in self.files.items()
        ]
        text = repr(chosen)
        if self.second_pass is not None:
            text += self.second_pass.digest()
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def without(self, left_out: AdapterFile) -> "LoraChoice":
        """The choice without a file, or any copy of it."""
        files = {key: file for key, file in self.files.items() if file.sample != left_out.sample}
        return LoraChoice(files, {key: self.weights[key] for key in files})


class Adapters:
    """The adapters of one rank of one stage.

    Those of `--lora` are always attached to the models. One that is added later is attached only
    while a request uses it, so it changes nothing for other requests, not even the compiled code.
    Likewise, the adapter that a second pass needs is attached only where it is used.
    """

    def __init__(
        self,
        model: Model,
        plans: Mapping[str, Plan],
        device: torch.device,
        takes_digests: bool = False,
    ) -> None:
        """`plans` has this stage's components, with their weights.

        Only the stage that writes the outputs' metadata takes digests, which reads whole files.
        """
        self.model = model
        self._takes_digests = takes_digests
        self._added_digests: dict[str, list[dict[str, str]]] = {}  # for each file of `added`
        self.plans = plans
        self.device = device
        compiled = model.family.named(Role.DENOISER) if model.options.compiles(device.type) else []
        self.components = {
            name: AdaptedModel(plan, device, name in compiled) for name, plan in plans.items()
        }
        self.fixed: dict[str, AdapterFile] = {}
        for index, option in enumerate(model.options.adapters):
            # No request can name an unnamed adapter by this key, since a colon ends a name there.
            key = option.name or f":{index}"
            with _naming(option):
                self.fixed[key] = self._load(option)
        self._second_pass_file = self._load_for_second_pass()
        self.added: dict[str, list[AdapterFile]] = {}  # by NAME@VERSION
        # These two are None during a change, so that running out of memory midway cannot leave a
        # mixture that passes for the last choice.
        self._attached: dict[str, AdapterFile] | None = None
        self._selected: LoraChoice | None = None
        self._is_set_aside = False
        self._attach(self.fixed)
        self._changed_count = sum(len(part.changed()) for part in self.components.values())
        self._take_fixed_digests(model)

    def use_model(self, model: Model, plans: Mapping[str, Plan]) -> None:
        """Serve a model that has the same weights, and the same fixed adapters in this stage."""
        self._take_fixed_digests(model)
        self.model = model
        self.plans = plans
        for name, component in self.components.items():
            component.plan = plans[name]

    def fixed_tensors(self) -> Iterator[Tensor]:
        """The tensors that the fixed adapters have on the device."""
        files = list(self.fixed.values())
        if self._second_pass_file is not None:
            files.append(self._second_pass_file)
        for file in files:
            for adapter in file.by_component.values():
                for branch in adapter.branches.values():
                    yield from branch.tensors()

    def set_aside(self) -> None:
        """Leave the models as they were loaded, until the next `select`, so that they can move."""
        if self._is_set_aside:
            return
        self._attach(self.fixed)
        self._attached = None
        for component in self.components.values():
            component.deselect()
        self._is_set_aside = True

    @property
    def summary(self) -> str:
        labels = []
        for option in self.model.options.adapters:
            labels.append(f"{option.name}={option.label}" if option.name else option.label)
        unused = sum(len(file.unused) for file in self.fixed.values())
        counts = f"{self._changed_count} layers"
        if unused:
            counts += f", {unused} unused"
        return f"{', '.join(labels)} ({counts})"

    def add(
        self, name: str, options: Sequence[LoraOption], max_bytes: float = math.inf
    ) -> AdapterReport:
        try:
            files = self._load_within(options, max_bytes)
        except AdapterTooLarge:
            raise CheckpointError(
                f"it takes more than {max_bytes} bytes once it is loaded, "
                "which is the key's share of lora_cache_mib"
            ) from None
        if self._takes_digests:
            sources = [self.model.adapter_source(option) for option in options]
            self._added_digests[name] = [adapter_digests(source) for source in sources]
        self.added[name] = files
        unused = {key: reason for file in files for key, reason in file.unused.items()}
        return AdapterReport(
            nbytes=sum(file.nbytes for file in files),
            changed=[file.changed_layers for file in files],
            unused=list(by_reason("unused", unused)),
        )

    def remove(self, name: str) -> None:
        del self.added[name]
        self._added_digests.pop(name, None)
        if self._attached is not None and f"{name}:0" in self._attached:
            self._attach(self.fixed)
            # The layers' combined branches would otherwise keep the adapter's memory.
            for component in self.components.values():
                component.select({})

    def choose(self, request: GenerateRequest) -> LoraChoice:
        """The files and weights that a request asks for. The models are not changed."""
        asked = lora_weights(request)
        choice = LoraChoice()
        for key, file in self.fixed.items():
            if file is self._second_pass_file and file.option.name and key not in asked:
                continue
            choice.files[key] = file
            choice.weights[key] = file.option.weight
            if file.option.name:
                choice.weights[key] *= asked.get(key, 0.0)
        for name in sorted(asked.keys() & self.added.keys()):
            for index, file in enumerate(self.added[name]):
                key = f"{name}:{index}"
                choice.files[key] = file
                choice.weights[key] = file.option.weight * asked[name]
        needed = self._second_pass_file
        if needed is None or not request.upsample:
            return choice
        second_pass = choice.without(needed)
        second_pass.files[SECOND_PASS_KEY] = needed
        second_pass.weights[SECOND_PASS_KEY] = needed.option.weight
        return LoraChoice(choice.files, choice.weights, second_pass)

    def headers(self, request: GenerateRequest) -> Iterator[Mapping[str, str]]:
        """The metadata of each file that a request uses, in any stage."""
        asked = lora_weights(request)
        # Models whose LoRAs change only their denoisers may share this stage, and its `fixed`.
        for option in self.model.options.adapters:
            if option.weight and (not option.name or asked.get(option.name)):
                yield open_adapter(self.model.adapter_source(option)).metadata
        for name, files in self.added.items():
            if asked.get(name):
                yield from (file.header for file in files)

    def select(self, choice: LoraChoice) -> None:
        """Make the models compute with this choice. That costs nothing if they already do."""
        if choice == self._selected:
            return
        self._selected = None
        if choice.files != self._attached:
            self._attach(choice.files)
        for component in self.components.values():
            component.select(choice.weights)
        self._selected = choice

    def describe(self, request: GenerateRequest) -> list[dict[str, object]]:
        """For an output's metadata: each file that a request uses, in any stage."""
        asked = lora_weights(request)
        described = []
        for option in self.model.options.adapters:
            weight = asked.get(option.name, 0.0) if option.name else 1.0
            if weight:
                described.append(_describe(option, weight, self.model.adapter_digests(option)))
        for name, weight in asked.items():
            if weight and name in self.added:
                for file, digests in zip(self.added[name], self._added_digests[name], strict=True):
                    described.append(_describe(file.option, weight, digests))
        return described

    def _take_fixed_digests(self, model: Model) -> None:
        """Take them now, because a file may be replaced before a request uses it."""
        if self._takes_digests:
            for option in model.options.adapters:
                model.adapter_digests(option)

    def _load_for_second_pass(self) -> AdapterFile | None:
        """The prompt is encoded once for both passes, so only the denoise stage has this file."""
        option = self.model.family.second_pass_lora()
        if option is None or self.plans.keys().isdisjoint(self.model.family.named(Role.DENOISER)):
            return None
        for file in self.fixed.values():
            if file.option == option:
                return file
        with _naming(option):
            return self._load(option)

    def _load_within(self, options: Sequence[LoraOption], max_bytes: float) -> list[AdapterFile]:
        files = []
        for option in options:
            file = self._load(option, max_bytes)
            files.append(file)
            max_bytes -= file.nbytes  # which also counts a long header
            if max_bytes < 0:
                raise AdapterTooLarge
        return files

    def _load(self, option: LoraOption, max_bytes: float = math.inf) -> AdapterFile:
        by_component = {}
        unused = {}
        for name, matched in match_adapter(self.model, option, self.plans).items():
            by_component[name] = load_adapter(matched, self.plans[name], self.device, max_bytes)
            max_bytes -= by_component[name].nbytes
            unused.update(matched.unused)
        source = self.model.adapter_source(option)
        paths = source.files()
        sample = " ".join(Stamp.of(path).sample for path in paths if path.is_file())
        return AdapterFile(option, by_component, unused, sample, open_adapter(source).metadata)

    def _attach(self, files: dict[str, AdapterFile]) -> None:
        self._selected = None
        self._attached = None
        self._is_set_aside = False
        for name, component in self.components.items():
            component.attach({key: file.by_component[name] for key, file in files.items()})
        self._attached = files


def _describe(
    option: LoraOption, asked_weight: float, digests: Mapping[str, str]
) -> dict[str, object]:
    described: dict[str, object] = {
        "name": option.name,
        "file": option.file_name,
        "weight": option.weight * asked_weight,
        **digests,
    }
    if option.expert:
        described["expert"] = option.expert
    return described


def match_adapter(
    model: Model, option: LoraOption, plans: Mapping[str, Plan]
) -> dict[str, Matched]:
    """What one adapter changes in each component of `plans`."""
    checkpoint = open_adapter(model.adapter_source(option))
    changes = _changes_by_component(model, checkpoint)
    denoisers = model.family.named(Role.DENOISER)
    if len(denoisers) > 1:
        file_name = next(iter(checkpoint.files))
        changes = _assign_to_denoisers(changes, denoisers, option.expert, file_name)
    elif option.expert:
        raise CheckpointError(
            f":{option.expert} chooses between two, and this model has one transformer"
        )
    for name, component_changes in changes.items():
        if name not in model.sources:
            keys = listing(change.key for change in component_changes)
            raise CheckpointError(f"this model has no {name}, for {keys}")
    return {name: match_changes(changes.get(name, ()), plan) for name, plan in plans.items()}


def components_changed_by(model: Model, option: LoraOption) -> set[str]:
    """The components that an adapter has keys for. One denoiser may stand for another."""
    checkpoint = open_adapter(model.adapter_source(option))
    return set(_changes_by_component(model, checkpoint))


def _changes_by_component(model: Model, checkpoint: Checkpoint) -> Changes:
    changes: Changes = defaultdict(list)
    for change in read_changes(checkpoint):
        candidates = change.module.components
        present = [name for name in candidates if name in model.sources]
        component = present[0] if present else candidates[-1]
        changes[component].append(change)
    return changes


def _assign_to_denoisers(
    changes: Changes, denoisers: list[str], suffix: str | None, file_name: str
) -> Changes:
    """Choose the denoisers that a file's changes are for, in a model that has two.

    The user's suffix decides, such as `:high`. Without one, a Wan2.2 file's name does, and then
    the form of its keys.
    """
    addressed = [name for name in denoisers if name in changes]
    if suffix and len(addressed) != 1:
        held = "layers of both experts" if addressed else "no layer of a transformer"
        raise CheckpointError(
            f":{suffix} is for a file with one transformer's layers, and this one has {held}"
        )
    if not suffix and addressed != ["transformer"]:
        return changes
    denoiser_changes = changes.pop(addressed[0])
    has_experts = "transformer_2" in denoisers

    choices = {}
    if has_experts:
        choices.update({word: [name] for word, name in EXPERTS.items()})
    choices.update({name: [name] for name in denoisers})
    choices["both"] = denoisers

    words = set()
    if suffix:
        words = {suffix}
    elif has_experts:
        words = experts_named(file_name)
    if not words and any(change.module.by_diffusers for change in denoiser_changes):
        words = {"transformer"}
    if len(words) != 1 or not words <= choices.keys():
        fault = f"the name {file_name} does not say which this is for"
        if suffix:
            fault = f"neither is :{suffix}"
        raise CheckpointError(
            f"the model has two transformers, and {fault}. "
            f"Put one of :{', :'.join(choices)} after it"
        )
    return changes | dict.fromkeys(choices[words.pop()], denoiser_changes)


def experts_named(file_name: str) -> set[str]:
    name = file_name.lower()
    # A bare word counts only alone. It may be the adapter's subject, as in low_poly_high_noise.
    return set(EXPERT_IN_NAME.findall(name) or BARE_EXPERT_IN_NAME.findall(name))


@contextmanager
def _naming(option: LoraOption) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"LoRA {one_line(option.source, 400)}: {error}") from error
