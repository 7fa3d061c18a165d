"""Gives each model its id, and finds the stages whose weights it shares with earlier models.

Two models share an encoder or a VAE if it has the same files of weights, the same settings and the
same fixed LoRAs. Sizes, headers and samples are compared first. A SHA-256 is taken only of files
that may still be equal, and comes from the hub where the hub has one. Denoisers are not shared.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..api.mesh import Mesh
from ..api.model_options import ModelOptions
from ..kernels.schemes import Dense
from ..loader.files.checkpoint import read_json
from ..loader.files.choice import WEIGHTS, is_index
from ..loader.files.contents import FileContent, have_same_bytes
from ..loader.files.hub import Pins, Source
from ..loader.planning.plan import Plan
from .compat.diffusers_models import wan_residual_blocks
from .families.components import Role
from .lora import components_changed_by
from .model import Model
from .preflight import StagePlans

# A config's notes of where it was read from, and what wrote it.
CONFIG_NOTES = ("_name_or_path", "_diffusers_version", "transformers_version")


@dataclass(frozen=True)
class ModelIdentity:
    """A model's id, and by stage the key of the part that it loads."""

    id: str
    parts: Mapping[str, str]


@dataclass(frozen=True)
class _KnownPart:
    key: str
    files: list[FileContent]


class PartIndex:
    """The parts of all the models that a server has checked. A key never changes once given.

    A part is what a stage loads: its weights, and the settings and adapters that act on them. All
    else, such as tokenizers and the family, stays each model's own. A denoiser is not shared.
    """

    def __init__(self) -> None:
        self._identities: dict[str, ModelIdentity] = {}
        self._parts: dict[str, list[_KnownPart]] = defaultdict(list)  # by their settings' digest

    def identify(
        self, model: Model, options: ModelOptions, meshes: Mapping[str, Mesh], plans: StagePlans
    ) -> ModelIdentity:
        """Identify a model, given its plans from `preflight` and the options that workers get."""
        stage_meshes = {stage: meshes.get(stage, Mesh()) for stage in model.family.stages}
        settings = options.model_dump(mode="json", exclude={"defaults"}, exclude_defaults=True)
        if model.enhancers.loaded:
            settings["load_enhancer"] = True  # the defaults may be what loads it
        model_id = _digest([settings, _versions(model.pin()), stage_meshes])
        if model_id in self._identities:
            return self._identities[model_id]

        parts = {}
        for stage, mesh in stage_meshes.items():
            parts[stage] = f"{model_id}/{stage}"
            if model.family.named(Role.DENOISER, stage):
                continue
            contents = _Contents(model, plans[stage])
            # The plans may have been made with another back end than the workers will use.
            digest = _digest([stage, mesh, options.backend, contents.settings])
            parts[stage] = self._find_or_add(digest, _KnownPart(parts[stage], contents.files))
        self._identities[model_id] = ModelIdentity(model_id, parts)
        return self._identities[model_id]

    def _find_or_add(self, settings_digest: str, part: _KnownPart) -> str:
        candidates = self._parts[settings_digest]
        for known in candidates:
            if have_same_bytes(known.files, part.files):
                return known.key
        candidates.append(part)
        return part.key


class _Contents:
    """All that decides what one stage loads: its files of weights, and the rest as plain data."""

    def __init__(self, model: Model, plans: Mapping[str, Plan]) -> None:
        self.settings: list[object] = []
        self.files: list[FileContent] = []
        for name, plan in sorted(plans.items()):
            self.settings.append([name, _plan_settings(plan)])
            if wan_residual_blocks(plan.model):
                # A GPU compiles this VAE, which changes how it rounds.
                self.settings.append({"compile": model.options.compile})
            for source in model.weight_sources(name):
                self._add(source)
            projector = model.sources[name].projector()
            if projector is not None and projector.location.name in plan.checkpoint.files:
                self._add(projector)
        for option in model.options.adapters:
            if components_changed_by(model, option) & plans.keys():
                self.settings.append([option.name, option.weight, option.expert])
                self._add(Source.parse(option.source, pins=model.pins))

    def _add(self, source: Source) -> None:
        for path in source.files():
            if path.suffix in WEIGHTS:
                self.files.append(FileContent.of(source, path))
            elif not is_index(path.name) and path.is_file():
                self.settings.append([path.name, _without_notes(read_json(path))])


def _plan_settings(plan: Plan) -> dict[str, object]:
    """What a component is built as, which of its tensors are read, and how they are run."""
    options = asdict(plan.options)
    if all(isinstance(layer.stored.scheme, Dense) for layer in plan.layers.values()):
        del options["activations"]
        del options["expand_weights"]
    config: Any = plan.model.config
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    return {
        "class": type(plan.model).__name__,
        "config": _without_notes(config),
        "options": options,
        "layers": {
            name: [layer.stored.scheme.name, layer.choice.problem.dtype]
            for name, layer in plan.layers.items()
        },
        "tensors": {name: tensor.dtype for name, tensor in plan.tensors.items()},
    }


def _without_notes(config: Mapping[str, object]) -> dict[str, object]:
    entries = {}
    for key, value in config.items():
        if key in CONFIG_NOTES:
            continue
        if key == "_use_default_values":
            continue  # diffusers lists these in another order in each process
        if isinstance(value, Mapping):
            value = _without_notes(value)
        entries[str(key)] = value
    return entries


def _versions(pins: Pins) -> dict[str, object]:
    """What tells one version of each pinned repository or file from another."""
    versions = {}
    for name, pin in pins.items():
        if "commit" in pin:
            versions[name] = pin["commit"]
        else:
            versions[name] = [pin["size"], pin["modified"], pin["sample"]]
    return versions


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
