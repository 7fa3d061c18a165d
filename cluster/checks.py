"""Checks a config's models from their files' headers, before any weight is read. Needs no Ray."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..api.absent_stages import check_stage_settings
from ..api.catalog import Catalog, ServedModel
from ..api.config import Config, ConfigError
from ..api.mesh import Mesh
from ..api.model_entry import ModelEntry
from ..api.model_info import CheckRequests
from ..api.pools import pool_names
from ..api.shared_cards import plan_together
from ..kernels.backend import Target
from ..kernels.linear.choose import check_names
from ..loader.load import default_device
from ..workers.fit import MemoryPlanner, check_host, measures_for_stage, request_to_plan_for
from ..workers.memory import check_fit
from ..workers.model import Model
from ..workers.preflight import StagePlans, preflight
from ..workers.sharing import PartIndex
from ..workers.weight_digests import lineage_of, weight_digests
from .placement import lay_out
from .pool_plan import PoolPlan
from .runtime import cluster_address

log = logging.getLogger(__name__)

# A joined cluster's GPUs cannot be seen from here, so memory is planned for this kind. The needs
# differ little between kinds.
UNSEEN_GPU = Target("cuda", "sm90")

# By the name of a config's entry. The one model of a config without `models` has the name "".
RequestChecks = Mapping[str, CheckRequests]


class ModelChecker:
    """Accounts for every tensor, checks every option and plans memory, for one deployment.

    It remembers the parts that it has seen, so that a model that comes later shares them.
    """

    def __init__(self, config: Config, in_process: bool = False) -> None:
        self._config = config
        self._in_process = in_process
        self._is_joining = not in_process and cluster_address(config.ray_address) is not None
        self._gpus = 0
        self._target = Target("cpu")
        if self._is_joining:
            if config.device != "cpu":
                self._target = UNSEEN_GPU
        else:
            self._gpus = local_gpus(config)
            if self._gpus:
                self._target = Target.of(default_device())
        self._parts = PartIndex()

    def check_start(self, checks: RequestChecks | None = None) -> tuple[ServedModel, ...]:
        """Check the models that the deployment starts with, and that this machine can hold them.

        Memory is planned for the requests that a model's check returns, or else for its default.
        """
        config = self._config
        entries = config.entries()
        models = []
        plans = {}
        for name, entry in entries.items():
            check = (checks or {}).get(name)
            model, plans[name] = self._check_entry(config, name, entry, check)
            models.append(model)
        _check_stages(config, models)
        planned = plan_together(models)
        if not self._is_joining and not self._in_process:
            self._check_machine(dict(zip(entries, planned, strict=True)), plans)
        return planned

    def check_change(self, config: Config, running: Catalog) -> tuple[ServedModel, ...]:
        """Check an edited config. An entry with unchanged settings keeps the files that it has."""
        known = {model.name: model for model in running.models}
        models = []
        for name, entry in config.entries().items():
            model = known.get(name) if name else running.models[0]
            if model is None or not _is_unchanged(model, config, entry):
                model, _ = self._check_entry(config, name, entry, None)
            models.append(_named(model, name, entry))
        _check_stages(config, models)
        # The models that are going must fit beside the new ones for as long as they still run.
        ids = {model.id for model in models}
        going = [model for model in (*running.models, *running.retired) if model.id not in ids]
        return plan_together([*models, *going])[: len(models)]

    def _check_entry(
        self, config: Config, name: str, entry: ModelEntry, check: CheckRequests | None
    ) -> tuple[ServedModel, StagePlans]:
        options = entry.model_options()
        if name:
            log.info("Checking %s: %s", name, entry.model)
        with _naming_errors(name):
            check_names(options.activations, options.backend)
            checked = options
            if self._is_joining:
                # Each worker checks these two options, and its memory, before it reads a weight.
                checked = options.model_copy(update={"backend": "auto", "attention": "auto"})
                if self._target.kind == "cpu":
                    checked = checked.for_cluster_cpus()
            model = Model(checked, self._target.kind)
            plans = preflight(model, entry.meshes, self._target)
            requests = check(model.info) if check else ()
            needs = None
            if self._target.kind != "cpu":
                request = request_to_plan_for(model.info, requests, config.limits)
                needs = MemoryPlanner(model, plans, request).needs(plans, entry.meshes)
                needs = replace(needs, one_process=self._in_process)
            identity = self._parts.identify(model, options, entry.meshes, plans)
            info = replace(model.info, pins=model.pin(), memory=needs)
            weights = weight_digests(model)
            lineage = lineage_of(model)
        all_pools = pool_names(config.stages, entry)
        pools = {stage: all_pools[stage] for stage in info.stages}
        served = ServedModel(
            name,
            identity.id,
            info,
            options,
            identity.parts,
            pools,
            weights=weights,
            lineage=lineage,
        )
        return _named(served, name, entry), plans

    def _check_machine(
        self, models: Mapping[str, ServedModel], plans: Mapping[str, StagePlans]
    ) -> None:
        """Check that each model fits on this machine's GPUs, and the rest of it in host memory."""
        pools = PoolPlan.of(self._config, list(models.values())).pools
        cards = lay_out(pools, self._gpus or None).planned_sharing()
        for name, model in models.items():
            replicas = {stage: pools[pool].most for stage, pool in model.pools.items()}
            if model.is_listed:  # its pools may be working for other models
                replicas = dict.fromkeys(replicas, 1) | {"denoise": model.min_replicas or 1}
            copies = {
                stage: count * _copies_in_replica(stage, pools[model.pools[stage]].shape.mesh)
                for stage, count in replicas.items()
            }
            with _naming_errors(name):
                if self._gpus:
                    offloading = self._offloading_stages(model, cards)
                    check_host(_every_copy(plans[name], copies, offloading))
                else:
                    check_fit(_every_copy(plans[name], copies, copies), torch.device("cpu"))

    def _offloading_stages(self, model: ServedModel, cards: Collection[Sequence[str]]) -> list[str]:
        """Return the stages that keep weights in host memory. Raises WillNotFit if that fails."""
        needs = model.info.memory
        assert needs is not None
        # Plan with the whole card, because asking what is free would leave a CUDA context on it.
        sizes = [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(self._gpus)]
        return [
            stage
            for stage in model.info.stages
            if measures_for_stage(needs, stage, cards, max(sizes)).of(stage)
        ]


def check_models(config: Config, checks: RequestChecks | None = None) -> tuple[ServedModel, ...]:
    """Check the models of a deployment whose config will not change."""
    return ModelChecker(config).check_start(checks)


def local_gpus(config: Config) -> int:
    """Return the number of this machine's GPUs that the config allows us to use."""
    count = 0
    if config.device != "cpu" and torch.cuda.is_available():
        count = torch.cuda.device_count()
    if config.device == "cuda" and not count:
        raise ConfigError("--device cuda was asked for, but torch finds no GPU on this machine")
    return count


def _check_stages(config: Config, models: Sequence[ServedModel]) -> None:
    check_stage_settings(config, {model.entry_name: model.info.stages for model in models})


def _is_unchanged(model: ServedModel, config: Config, entry: ModelEntry) -> bool:
    pools = pool_names(config.stages, entry)
    return model.options == entry.model_options() and model.pools.items() <= pools.items()


def _named(model: ServedModel, name: str, entry: ModelEntry) -> ServedModel:
    """Give a model what its entry says beside its files and settings."""
    aliases = entry.aliases
    source = model.options.model
    if not name and source != model.info.name and not os.path.isabs(source):
        aliases = (*aliases, source)  # its Hugging Face id
    return replace(
        model,
        name=name or model.info.name,
        aliases=aliases,
        min_replicas=entry.replicas,
        max_replicas=entry.max_replicas,
        is_listed=bool(name),
    )


@contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    """Begin an error's message with the entry of `models` that it is about, if it is about one."""
    if not name:
        yield
        return
    try:
        yield
    except ConnectionError as error:
        raise ConnectionError(f"models.{name}: {error}") from error
    except (ValueError, OSError) as error:
        raise ConfigError(f"models.{name}: {error}") from error


def _copies_in_replica(stage: str, mesh: Mesh) -> int:
    """Only TP ranks divide weights. Every other rank, and each of the decoder's, holds a copy."""
    if stage == "decode":
        return mesh.size
    return mesh.size // mesh.tp


def _every_copy(
    plans: StagePlans, copies: Mapping[str, int], stages: Collection[str]
) -> StagePlans:
    """Return a plan for each copy of these stages' weights."""
    every = {}
    for stage in stages:
        if copies[stage] == 1:
            every[stage] = plans[stage]
            continue
        for number in range(copies[stage]):
            every[f"{stage} replica {number}"] = plans[stage]
    return every
