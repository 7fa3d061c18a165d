"""A pipeline folder with its family and the user's options: each component's source and plan."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ..api.catalog import StageSpec
from ..api.lora import LoraOption
from ..api.model_info import ModelInfo
from ..api.model_options import DENSE, ModelOptions
from ..api.request import with_configured_defaults, with_defaults
from ..kernels.backend import Target
from ..loader.architectures import architecture_of
from ..loader.errors import CheckpointError
from ..loader.files.checkpoint import NoWeights
from ..loader.files.hub import Pins, Source
from ..loader.files.wrapped import unwrap
from ..loader.lora.digests import adapter_digests
from ..loader.planning.options import LoadOptions
from ..loader.planning.plan import Plan, make_plan
from ..loader.shard import Ranks
from .accelerate.step_cache import cacheable_blocks
from .enhancers.selection import EnhancerSelection
from .families import family_for
from .families.components import Role
from .folder import PipelineFolder
from .pipeline_index import ROOT_FILES, SETTINGS_FILE


class Model(PipelineFolder):
    """Says what a request may ask of a model, and how to load each of its components."""

    def __init__(
        self, options: ModelOptions, device_kind: str = "cpu", pins: Pins | None = None
    ) -> None:
        super().__init__(options, device_kind, pins)
        self.family = family_for(self)(self)
        for name, library_and_class in self.family.addable().items():
            is_unlisted = name in self.family.unlisted and self.own_source(name).exists()
            if (name in options.component or is_unlisted) and not self.has(name):
                self.index[name] = list(library_and_class)
        if options.load_enhancer and not self.family.can_enhance():
            raise CheckpointError(f"{self.name} has no prompt enhancer, so it cannot enhance")
        self.enhancers = EnhancerSelection(self, self.family.enhancer)
        self.components = {**self.family.components(), **self.enhancers.components}
        self.in_float32 = {name for name, component in self.components.items() if component.float32}
        self._check_option_names()
        # For the outputs' metadata. The command that checks the model takes them.
        self.weight_digests: dict[str, str] = {}
        self._adapter_digests: dict[LoraOption, dict[str, str]] = {}
        self.sources: dict[str, Source] = {}
        for name, component in self.components.items():
            if component.has_weights:
                self.sources[name] = self.source(name)
            else:
                self.sources[name] = self.helper_source(name)

    @classmethod
    def from_spec(cls, spec: StageSpec, device_kind: str) -> Self:
        """Open a model that another process has checked, perhaps on another machine."""
        model = cls(spec.options, device_kind, spec.pins)
        if spec.family not in (None, model.family.name):
            raise CheckpointError(
                f"{model.name} was checked with the family {spec.family}, and this worker would "
                f"run it with {model.family.name}. Install the same plug-ins on every node"
            )
        model.weight_digests = spec.weights
        return model

    @cached_property
    def own_adapter(self) -> LoraOption | None:
        """The adapter for a second pass, if it is the pipeline's own file and no `--lora`."""
        option = self.family.second_pass_lora()
        if option in self.options.adapters:
            return None
        return option

    @property
    def adapters(self) -> list[LoraOption]:
        """All the adapters that are loaded with the model."""
        if self.own_adapter is None:
            return list(self.options.adapters)
        return [*self.options.adapters, self.own_adapter]

    def adapter_source(self, option: LoraOption) -> Source:
        if option == self.own_adapter:
            return self.root / Path(option.source).name  # this keeps the pipeline's revision
        return Source.parse(option.source, pins=self.pins)

    def adapter_digests(self, option: LoraOption) -> dict[str, str]:
        """The digests of a `--lora` file, as it was when they were first asked for."""
        if option not in self._adapter_digests:
            self._adapter_digests[option] = adapter_digests(self.adapter_source(option))
        return self._adapter_digests[option]

    def pin(self) -> Pins:
        """Note the commits and the local files that this model and its adapters use."""
        adapters = [self.adapter_source(option) for option in self.adapters]
        inner = [unwrap(source)[0] for source in self.sources.values()]
        for name, component in self.components.items():
            if component.has_weights and self.is_partly_replaced(name):
                inner.append(self.own_source(name))
        for source in {self.root.only(ROOT_FILES), *self.sources.values(), *inner, *adapters}:
            source.pin()
        return self.pins

    def models(self, stage: str) -> list[str]:
        """The components of a stage that have weights."""
        return [
            name
            for name, part in self.components.items()
            if stage in part.stages and part.has_weights
        ]

    def helpers(self, stage: str) -> dict[str, object]:
        """Load the tokenizers, processors and schedulers of a stage."""
        for name in self.family.named(Role.TOKENIZER, stage):
            self.check_vocabulary(name)
        return {
            name: self.load_helper(name)
            for name, component in self.components.items()
            if stage in component.stages and not component.has_weights
        }

    @cached_property
    def info(self) -> ModelInfo:
        """What a request may ask of the model, and every default that it gets."""
        return with_configured_defaults(self.own_info, self.options.defaults)

    @cached_property
    def own_info(self) -> ModelInfo:
        """The family's description, with what the options and the folder's own settings change."""
        loras = tuple(lora.name for lora in self.options.adapters if lora.name)
        info = replace(self.family.describe(), loras=loras, origin=self.origin)
        info = self.enhancers.describe(info)
        if "precise_steps" not in info.refused:
            info = replace(info, optional=info.optional | {"precise_steps"})
        if self.options.cuda_graphs:
            reason = "cannot be used with --cuda-graphs, which overwrites what it keeps"
            info = replace(info, refused={**info.refused, "cache": reason})
        elif "cache" not in info.refused and self._can_cache_steps():
            info = replace(info, optional=info.optional | {"cache"})
        return self._with_saved_defaults(info)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The options that shape a result, without this machine's paths."""
        chosen = self.options.chosen()
        if self.options.component:
            chosen["component"] = {
                name: Path(source).name for name, source in self.options.component.items()
            }
        if self.options.lora:
            chosen["lora"] = [[lora.name, lora.label] for lora in self.options.adapters]
        return chosen | {"model": self.name, "dtype": str(self.dtype).removeprefix("torch.")}

    def plan(self, name: str, ranks: Ranks, target: Target, stage: str | None = None) -> Plan:
        """How to load a component. Given a stage, it leaves out what that stage does not read."""
        try:
            checkpoint = self._checkpoint(name)
            model = self._build(name, checkpoint.config, checkpoint)
            architecture = architecture_of(model)
            self.family.adapt_architecture(name, architecture)
            if self.enhancers.runs(name):
                architecture.leave_out(self.enhancers.unread(model), "not used to enhance prompts")
            elif stage:
                architecture.leave_out(
                    self.family.unread(stage, name, model), f"not read by the {stage} stage"
                )
            return make_plan(
                model, checkpoint, self.load_options(name), ranks, target, architecture
            )
        except NoWeights as error:
            flags = [f"--component {other}=FILE" for other in self.without_weights()]
            raise NoWeights(f"{name}: {error}. Give the weights with {' '.join(flags)}") from error
        except CheckpointError as error:
            raise type(error)(f"{name}: {error}{self.enhancers.advice(name)}") from error

    def projector(self, name: str) -> Source | None:
        """The `mmproj` file that a GGUF component's vision tower is read from, if it has one."""
        projector = self.sources[name].projector()
        if projector is None:
            return None
        for stage in self.components[name].stages:
            plan = self.plan(name, Ranks(), Target("cpu"), stage)
            if projector.location.name in plan.checkpoint.files:
                return projector
        return None

    def without_weights(self) -> list[str]:
        """The components whose folders hold no weights, as after a download without them."""
        names = []
        for name, component in self.components.items():
            if not component.has_weights:
                continue
            try:
                self._checkpoint(name)
            except NoWeights:
                names.append(name)
        return names

    def load_options(self, name: str) -> LoadOptions:
        options = self.options
        # A method for `transformer` also applies to `transformer_2` and `transformer_ref`.
        first_of_its_kind = re.sub("_(2|ref)$", "", name)
        method: str | None
        method = options.quantization.get(name) or options.quantization.get(first_of_its_kind)
        if method is None and self.components[name].role is Role.DENOISER:
            method = options.quantization.get("transformer")  # it stands for a UNet too
        follows_denoiser = method is None and self.components[name].role is Role.CONTROLNET
        if follows_denoiser:
            denoiser = self.family.named(Role.DENOISER)[0]
            method = self.load_options(denoiser).quantization
        if method == DENSE:
            method = None
        blockwise = self.components[name].quantized
        rest = options.quantize_rest if blockwise else None
        return LoadOptions(
            quantization=method,
            only_if_dense=follows_denoiser,
            quantize_rest=rest,
            ignore=options.ignore if method or rest else (),
            activations=options.activations,
            backend=options.backend,
            blockwise=blockwise,
            expand_weights=options.expand_weights,
        )

    def _check_option_names(self) -> None:
        quantizable = [name for name, component in self.components.items() if component.quantized]
        if "transformer" not in quantizable:
            quantizable.append("transformer")  # it stands for every denoiser
        known = list(dict.fromkeys([*self.components, *self.family.addable()]))
        known += self.enhancers.skipped_names()
        quantizable += self.enhancers.skipped_names()
        _check_names("--component", self.options.component, known)
        _check_names("--quantization", self.options.quantization, quantizable)

    def _can_cache_steps(self) -> bool:
        skeletons = (self.skeleton(name) for name in self.family.named(Role.DENOISER))
        return all(cacheable_blocks(architecture_of(skeleton)) for skeleton in skeletons)

    def _with_saved_defaults(self, info: ModelInfo) -> ModelInfo:
        defaults = self.saved_defaults()
        if "enhance" not in info.fields:
            defaults.pop("enhance", None)  # it is false, or the options ask to load no enhancer
        if not defaults:
            return info
        try:
            return with_defaults(info, defaults)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{self.folder / SETTINGS_FILE}: {error}") from error


def _check_names(flag: str, given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise CheckpointError(f"{flag} names '{name}'; choose from {', '.join(known)}")
