"""`--in-process`: the gateway and the stages in this process, joined by gRPC but with no Ray."""

import asyncio
import logging
import os
import secrets
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .display import loading_bar, waiting
from .offline import pick_device

if TYPE_CHECKING:
    from ..api.catalog import ServedModel
    from ..api.config import Config
    from ..api.model_info import CheckRequests
    from ..gateway.credentials import Credentials
    from ..gateway.topology import Replica
    from ..workers.rpc.residency import Residency


@dataclass(frozen=True)
class LocalStages:
    """The models, and the one replica of each of their pools."""

    models: tuple["ServedModel", ...]
    residencies: Mapping[tuple[str, str], "Residency"]  # by stage and pool
    device: str


@contextmanager
def serve_in_process(
    config: "Config", credentials: "Credentials", checks: Mapping[str, "CheckRequests"]
) -> Iterator[str]:
    """Serve the config's models, and yield the gateway's address. A failed stage is not replaced.

    `checks` are by entry, as for `check_models`. Of several models, each loads at its first use.
    """
    _refuse_cluster_settings(config)
    if config.models:
        stages = _empty_stages(config, checks)
    else:
        stages = _loaded_stages(config, checks.get("", lambda info: ()))
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    stack = AsyncExitStack()
    try:
        starting = _start_gateway(config, credentials, stages, stack)
        yield asyncio.run_coroutine_threadsafe(starting, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()


def _refuse_cluster_settings(config: "Config") -> None:
    if config.ray_address:
        raise ValueError("--in-process starts no Ray, so it cannot be used with --ray-address")
    for name, pool in config.pools().items():
        replicas = max(pool.least, pool.working)
        if replicas * pool.shape.mesh.size > 1:
            raise ValueError(
                f"--in-process runs one rank of each stage, and {name} is set to "
                f"{replicas} × {pool.shape.mesh}"
            )


def _loaded_stages(config: "Config", check: "CheckRequests") -> LocalStages:
    """Load the one model of a config."""
    with loading_bar("Loading the model") as show:
        from ..workers.imports import long_lived_imports

        with long_lived_imports():
            from ..api.absent_stages import check_stage_settings
            from ..api.catalog import ServedModel
            from ..workers.local import LocalPipeline
            from ..workers.model import Model
            from ..workers.rpc.residency import Residency
            from ..workers.weight_digests import weight_digests
        device = pick_device(config.device)
        options = config.model_options()
        opened = Model(options, device.type)
        check_stage_settings(config, {"": opened.family.stages})
        pipeline = LocalPipeline(opened, device, check, lambda share: show(share, ()))
        opened.weight_digests = weight_digests(opened)
    model = ServedModel.alone(opened.info, options)
    residencies = {}
    for stage, engine in pipeline.stages.items():
        residency = Residency(lambda spec, on_load, engine=engine: engine)  # type: ignore[misc]
        residency.start_with(model.spec(stage))
        residencies[stage, stage] = residency
    return LocalStages((model,), residencies, str(device))


def _empty_stages(config: "Config", checks: Mapping[str, "CheckRequests"]) -> LocalStages:
    """Check the entries of `models`, and make stages that can load any of them."""
    with waiting("Checking the models"):
        from ..workers.imports import long_lived_imports

        with long_lived_imports():
            import torch

            from ..api.memory import CACHE_SHARE, CACHE_WEIGHTS
            from ..cluster.checks import ModelChecker
            from ..workers.memory import free_memory
            from ..workers.rpc.residency import Residency
            from ..workers.stages.loader import StageLoader
        models = ModelChecker(config, in_process=True).check_start(checks)
    device = pick_device(config.device)
    stage_of_pool = {pool: stage for model in models for stage, pool in model.pools.items()}
    total_weight = sum(CACHE_WEIGHTS[stage] for stage in stage_of_pool.values())
    spare_bytes = CACHE_SHARE * free_memory(torch.device("cpu"))
    card_bytes = free_memory(device)
    residencies = {}
    for pool, stage in stage_of_pool.items():
        budget = spare_bytes * CACHE_WEIGHTS[stage] / total_weight
        if config.model_cache_gib is not None:
            budget = config.model_cache_gib * 2**30
        loader = StageLoader(stage, device, cards=[tuple(stage_of_pool)], card_bytes=card_bytes)
        residencies[stage, pool] = Residency(loader, int(budget))
    return LocalStages(models, residencies, str(device))


async def _start_gateway(
    config: "Config", credentials: "Credentials", stages: LocalStages, stack: AsyncExitStack
) -> str:
    """Start the stages' servers and the gateway, and return its address. `stack` stops them."""
    from ..api.catalog import Catalog
    from ..gateway.server import GatewayServer
    from ..gateway.topology import Topology
    from ..protos.transport import address

    secret = secrets.token_hex(32)
    replicas = await _start_stages(stages, config.host, secret, stack)
    log_level = logging.getLogger("quadtone").getEffectiveLevel()
    gateway = GatewayServer(config, Catalog(stages.models), credentials, secret, log_level)
    port = await gateway.start(config.port)
    stack.push_async_callback(gateway.update, Topology())
    stack.push_async_callback(gateway.drain, 0)
    desired = {replica.pool: 1 for replica in replicas}
    await gateway.update(Topology(replicas, complete=True, desired=desired, has_served=True))
    # Let the gateway take the replicas in, so that the first request is not shown as queued.
    await gateway.service.fleet.wait_for_warm_ups()
    return address(config.host, port)


async def _start_stages(
    stages: LocalStages, host: str, secret: str, stack: AsyncExitStack
) -> tuple["Replica", ...]:
    from ..gateway.topology import Replica
    from ..protos.v1.api_pb2 import Worker
    from ..workers.rpc.runner import Runner
    from ..workers.rpc.server import StageServer

    # The stages take turns on one thread, because they share a device and its scratch memory.
    thread = ThreadPoolExecutor(1)
    replicas: list[Replica] = []
    for (stage, pool), residency in stages.residencies.items():
        server = StageServer(Runner(stage, residency, None), secret, thread)
        address = await server.start(host)
        stack.push_async_callback(server.stop)
        worker = Worker(device=stages.device)
        if residency.engine is not None:
            worker = residency.engine.describe()
        worker.stage = stage
        worker.replica = sum(replica.stage == stage for replica in replicas)
        worker.pid = os.getpid()
        worker.host = host
        worker.takes_turns = True
        replicas.append(Replica(stage, address, (worker,), pool=pool))
    return tuple(replicas)
