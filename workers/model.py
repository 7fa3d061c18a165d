"""A pipeline folder with the user's options applied: where each component comes from, and its plan."""

import importlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from ..api.model_options import ModelOptions
from ..api.request import ModelInfo, with_defaults
from ..kernels.backend import Target
from ..loader.architectures import architecture_of
from ..loader.errors import CheckpointError
from ..loader.files.checkpoint import Checkpoint, read_json
from ..loader.files.hub import Source
from ..loader.load import compute_dtype
from ..loader.planning.options import LoadOptions
from ..loader.planning.plan import Plan, make_plan
from ..loader.planning.skeleton import build_skeleton
from ..loader.shard import Ranks
from .families import FAMILIES

DEMO = Path(__file__).parent.parent / "demo" / "model"
BUNDLED: dict[str, dict[str, str]] = {"demo": {"transformer": "transformer_svdquant"}, "demo-dense": {}}
INDEXES = ("model_index.json", "modular_model_index.json")
SETTINGS_FILE, SETTINGS_VERSION = "quadtone.json", 1
VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")


def is_quantizable(component: str) -> bool:
    return component.startswith(("transformer", "text_encoder"))


class Model:
    def __init__(self, options: ModelOptions, device_kind: str = "cpu") -> None:
        self.options, self.dtype = options, compute_dtype(options.dtype, device_kind)
        self.root = Source(str(DEMO)) if options.model in BUNDLED else Source.parse(options.model, options.revision)
        self.name = options.model if self.root.repo or options.model in BUNDLED else Path(self.root.path).resolve().name
        self.folder = self.root.fetch(weights=False)
        self.index = _read_index(self.folder, options.model)
        pipeline = self.index.get("_class_name")
        family = next((family for family in FAMILIES if pipeline in family.pipelines), None)
        if family is None:
            supported = ", ".join(family.pipelines[0] for family in FAMILIES)
            raise CheckpointError(f"{options.model} is a {pipeline}, which is not supported. Supported: {supported}")
        self.family = family(self)
        self._helpers: dict[str, Any] = {}
        self.sources = self._sources()

    def models(self, stage: str) -> list[str]:
        """The components of a stage that have weights."""
        return [name for name in self.family.components()[stage] if issubclass(self._class(name), nn.Module)]

    @cached_property
    def info(self) -> ModelInfo:
        info = replace(self.family.describe(), loras=tuple(name for name, _ in self.options.adapters if name))
        path = self.folder / SETTINGS_FILE
        if not path.exists():
            return info
        settings = read_json(path)
        if settings.get("format_version", SETTINGS_VERSION) != SETTINGS_VERSION:
            raise CheckpointError(
                f"{path} has format version {settings['format_version']}; upgrade Quadtone to read it"
            )
        try:
            return with_defaults(info, dict(settings.get("defaults", {})))
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{path}: {error}") from error

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The options that shape a result, without this machine's paths."""
        chosen = self.options.model_dump(include=set(ModelOptions.model_fields), exclude_defaults=True, mode="json")
        if self.options.component:
            chosen["component"] = {name: Path(source).name for name, source in self.options.component.items()}
        if self.options.lora:
            chosen["lora"] = [[name, Path(source).name] for name, source in self.options.adapters]
        return chosen | {"model": self.name, "dtype": str(self.dtype).removeprefix("torch.")}

    def skeleton(self, name: str) -> Any:
        """The component with no weights. One that is replaced by bare weights keeps the pipeline's config."""
        source = self.sources[name]
        if source == self.root / name:
            return self._build(name, {})
        return self._build(name, self._checkpoint(name).config)

    def plan(self, name: str, ranks: Ranks, target: Target, stage: str | None = None) -> Plan:
        """With a stage, of only the parts that the stage reads."""
        try:
            checkpoint = self._checkpoint(name)
            model = self._build(name, checkpoint.config)
            architecture = architecture_of(model)
            if stage:
                architecture.leave_out(self.family.unread(stage, name, model), f"not read by the {stage} stage")
            return make_plan(model, checkpoint, self.load_options(name), ranks, target, architecture)
        except CheckpointError as error:
            raise CheckpointError(f"{name}: {error}") from error

    def load_options(self, name: str) -> LoadOptions:
        options = self.options
        method = options.quantization.get(name) or options.quantization.get(name.removesuffix("_2"))
        rest = options.quantize_rest if is_quantizable(name) else None
        return LoadOptions(
            quantization=method,
            quantize_rest=rest,
            ignore=options.ignore if method or rest else (),
            activations=options.activations,
            backend=options.backend,
        )

    def load_helper(self, name: str) -> Any:
        """A component with no weights: a tokenizer, processor or scheduler."""
        if name not in self._helpers:
            folder = self.sources[name].fetch(weights=False)
            try:
                # Given a folder with no vocabulary, transformers would build an empty tokenizer.
                if "tokenizer" in name and not any(next(folder.glob(files), None) for files in VOCABULARIES):
                    raise OSError("it has no vocabulary")
                self._helpers[name] = self._class(name).from_pretrained(folder, local_files_only=True)
            except (OSError, ValueError) as error:
                raise CheckpointError(f"{name}: cannot load {folder}: {error}") from error
        return self._helpers[name]

    def _checkpoint(self, name: str) -> Checkpoint:
        return self.sources[name].open()

    def _build(self, name: str, config: dict[str, Any]) -> Any:
        if not config.keys() & {"_class_name", "model_type"}:
            config = read_json((self.root / name).fetch(weights=False) / "config.json")
        return build_skeleton(config, self.dtype, self._class(name).__name__)

    def _class(self, name: str) -> Any:
        match self.index.get(name):
            case ["diffusers" | "transformers" as library, str(class_name), *_]:
                if found := getattr(importlib.import_module(library), class_name, None):
                    return found
            case None | [None, None, *_]:
                raise CheckpointError(f"{self.options.model} has no {name}, which a {self.family.name} model needs")
        raise CheckpointError(
            f"{name} is {self.index[name][:2]}; only diffusers' and transformers' own classes are run"
        )

    def _sources(self) -> dict[str, Source]:
        """Always the folder's own subfolders: a modular index also names where each one was first loaded from."""
        names = [name for names in self.family.components().values() for name in names]
        own = BUNDLED.get(self.options.model, {})
        sources = {name: self.root / own.get(name, name) for name in names}
        quantizable = [name for name in sources if is_quantizable(name)]
        for option, known in (("component", list(sources)), ("quantization", quantizable)):
            for name in getattr(self.options, option).keys() - set(known):
                raise CheckpointError(f"--{option} names '{name}'; choose from {', '.join(known)}")
        for name, text in self.options.component.items():
            source = Source.parse(text)
            is_pipeline = not text.endswith(".safetensors") and _index_in(source.fetch(weights=False))
            sources[name] = source / name if is_pipeline else source
        return sources


def _index_in(folder: Path) -> Path | None:
    return next((folder / name for name in INDEXES if (folder / name).is_file()), None)


def _read_index(folder: Path, model: str) -> dict[str, Any]:
    if (path := _index_in(folder)) is None:
        raise CheckpointError(
            f"{model} is not a diffusers pipeline folder: it has no {INDEXES[0]}. "
            "To use a lone transformer, name its pipeline and add --component transformer=..."
        )
    return read_json(path)
