"""From a config to a running deployment. All that can be checked without Ray is checked before it starts."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..api.config import Config, ConfigError
from ..api.model_info import ModelInfo
from ..gateway.credentials import Credentials
from ..kernels.backend import Target
from ..kernels.linear.choose import check_names
from ..loader.load import default_device
from ..workers.memory import check_fit
from ..workers.model import Model
from ..workers.preflight import StagePlans, preflight
from .placement import PlacementError, lay_out, shortfall
from .runtime import cluster_address, joined_ray, private_ray

if TYPE_CHECKING:
    from .deployment import Deployment

log = logging.getLogger(__name__)


def check_model(config: Config) -> ModelInfo:
    """Accounts for every tensor and checks every option, from headers alone."""
    options, target = config.model_options(), Target("cpu")
    check_names(options.activations, options.backend)
    joining = cluster_address(config.ray_address) is not None
    gpus = 0 if joining else _local_gpus(config)
    if joining:
        # The workers' devices cannot be seen from here. Each checks these, and its memory, before it reads a weight.
        options = options.model_copy(update={"backend": "auto", "attention": "auto"})
    elif gpus:
        target = Target.of(default_device())
    model = Model(options, target.kind)
    plans = preflight(model, config.meshes, target)
    if gpus:
        # The whole card, because asking what is free would leave a CUDA context on it.
        size = max(torch.cuda.get_device_properties(index).total_memory for index in range(gpus))
        for stages in (
            lay_out(config.largest_stages, gpus).sharing()
            | lay_out(config.stages, gpus, config.largest_stages).sharing()
        ):
            check_fit(_copies(plans, stages), default_device(), bool(options.offload), size)
    if not joining and (options.offload or not gpus):  # then this machine's memory holds every replica
        # Only TP ranks divide weights. Every other rank, and each of the decoder's, holds a copy.
        copies = {name: mesh.size if name == "decode" else mesh.size // mesh.tp for name, mesh in config.meshes.items()}
        every = [name for name, stage in config.largest_stages.items() for _ in range(stage.replicas * copies[name])]
        check_fit(_copies(plans, every), torch.device("cpu"))
    return replace(model.info, pins=model.pin())


@contextmanager
def launch(config: Config, model: ModelInfo, credentials: Credentials) -> Iterator["Deployment"]:
    """The deployment is starting, not yet ready."""
    show_logs = logging.getLogger("quadtone").isEnabledFor(logging.INFO)
    if address := cluster_address(config.ray_address):
        log.info("Joining the Ray cluster at %s", address)
        connection = joined_ray(address, show_logs)
    else:
        gpus = _local_gpus(config)
        layout = lay_out(config.largest_stages, gpus or None)
        cpus = max(_cores(), math.ceil(layout.total("CPU")))
        if reason := shortfall(layout, [{"CPU": cpus, "GPU": gpus}]):
            raise PlacementError(
                f"{reason}. Lower --tp, --sp, --encoder-tp, --decoder-tp, --replicas or --max-replicas"
            )
        # Here, where the user sees the progress. On a cluster, each node fetches what its own stages need.
        for source in Model(config.model_options(), pins=model.pins).sources.values():
            source.fetch()
        log.info("Starting a private Ray")
        connection = private_ray(cpus, gpus, show_logs)
    with connection:
        # Only now: Ray reads some of its settings when it is first imported.
        from .deployment import Deployment
        from .worker import import_stages, load_engine

        load = partial(load_engine, config.model_options(), pins=model.pins)
        prepare = partial(import_stages, config.model_options(), model.pins)
        with Deployment(config, model, load, credentials, prepare) as deployment:
            yield deployment


def _copies(plans: StagePlans, stages: Sequence[str]) -> StagePlans:
    """An entry for each replica of these stages."""
    counts = Counter(stages)
    return {
        f"{name} replica {n}" if count > 1 else name: plans[name]
        for name, count in counts.items()
        for n in range(count)
    }


def _local_gpus(config: Config) -> int:
    count = torch.cuda.device_count() if config.device != "cpu" and torch.cuda.is_available() else 0
    if config.device == "cuda" and not count:
        raise ConfigError("--device cuda was asked for, but torch finds no GPU on this machine")
    return count


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
