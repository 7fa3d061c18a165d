"""The Ray actor that runs one rank.

torch is imported only when a stage loads, so that the controller can import this module cheaply.
"""

import asyncio
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import psutil
import ray

from ..api.catalog import StageSpec
from ..api.logs import configure_logs
from ..api.memory import Tenants
from ..api.mesh import Mesh
from ..api.model_options import ModelOptions
from ..gateway.topology import StartFailure
from ..protos.transport import is_loopback
from ..protos.v1.api_pb2 import Worker
from ..workers.engine.interface import Engine, OnLoad
from ..workers.imports import long_lived_imports
from ..workers.rpc.residency import Residency
from ..workers.rpc.runner import Runner
from ..workers.rpc.server import StageServer
from .cores import limit_spinning, rank_threads, use_batch_scheduling

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from ..loader.files.hub import Pins
    from ..workers.parallel.group import Rendezvous, ReplicaGroup

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class WorkerSpec:
    """Which rank of which replica a worker is, and what it runs on."""

    stage: str
    replica: int
    rank: int
    mesh: Mesh
    device: str
    threads: int | None
    shares_device: bool
    # The GPU to use, given only to a spare, because a spare sees all of its node's GPUs.
    gpu: str | None = None
    # Each combination of pools that may share a GPU.
    cards: tuple[Tenants, ...] = ()
    # The model to load as it starts. Without one, it waits for the gateway to name one.
    first_model: StageSpec | None = None
    cache_bytes: int = 0  # of host memory, for the models that it is not running
    load_timeout: float = math.inf  # for each switch


@dataclass(frozen=True)
class StartedRank:
    """A rank that has loaded its stage."""

    worker: Worker
    address: str  # empty except for rank 0, which alone listens


@dataclass(frozen=True)
class Health:
    """A rank's answer to the controller's check."""

    fault: str | None  # why it must be replaced
    memory_bytes: int
    share_loaded: float  # of its layers
    stopping: bool  # it is still busy with a request that was cancelled
    gpu: str | None  # the node's id for its GPU
    switching: bool = False  # it is changing its model, and so may be slow to answer


LoadEngine = Callable[[WorkerSpec, "ReplicaGroup | None", StageSpec, OnLoad], Engine]


class RankActor:
    """The process of one rank. It loads a stage, runs it, and answers the controller's checks."""

    def __init__(self, secret: str, stall_timeout: float, log_level: int) -> None:
        configure_logs(log_level)
        limit_spinning()
        self._secret = secret
        self._stall_timeout = stall_timeout
        self._load_timeout = math.inf
        self._gpu = next((str(gpu) for gpu in ray.get_gpu_ids()), None)
        self._share_loaded = 0.0
        self._host = ray.util.get_node_ip_address()
        _use_interface_of(self._host)
        # The model is loaded and run on this thread, so that the actor keeps answering.
        self._model_thread = ThreadPoolExecutor(1)
        self._store: dist.Store | None = None
        self._runner: Runner | None = None
        self._server: StageServer | None = None

    async def check(self) -> Health:
        fault = None
        device_memory = None
        if self._runner is not None:
            fault = self._runner.fault(self._stall_timeout, self._load_timeout)
            engine = self._runner.residency.engine
            if engine is not None:
                device_memory = engine.device_memory()
        return Health(
            fault=fault,
            memory_bytes=device_memory or psutil.Process().memory_info().rss,
            share_loaded=self._share_loaded,
            stopping=self._server is not None and self._server.stopping,
            gpu=self._gpu,
            switching=self._runner is not None and self._runner.is_switching,
        )

    async def prepare(self, imports: Callable[[], object]) -> None:
        """Do the imports of a spare, or of a rank that starts empty."""
        await self._on_model_thread(imports)

    async def open_store(self, size: int) -> "Rendezvous":
        """On rank 0, open the store at which a group's ranks meet, and say how to find it."""
        folder = Path(ray.get_runtime_context().get_temp_dir())

        def listen() -> "Rendezvous":
            from ..workers.parallel.group import open_store

            self._store, rendezvous = open_store(self._host, size, folder)
            return rendezvous

        return await self._on_model_thread(listen)

    async def start(
        self, spec: WorkerSpec, load: LoadEngine, rendezvous: "Rendezvous | None"
    ) -> StartedRank | StartFailure:
        """Load the stage. Rank 0 then serves the gateway, and the other ranks follow rank 0."""
        self._gpu = spec.gpu or self._gpu
        self._load_timeout = spec.load_timeout
        try:
            runner = await self._on_model_thread(lambda: self._load(spec, load, rendezvous))
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            return _start_failure(error)
        worker = self._describe(runner.residency.engine, spec)
        address = ""
        if spec.rank == 0:
            self._server = StageServer(runner, self._secret, self._model_thread)
            address = await self._server.start(self._host)
        else:
            self._model_thread.submit(runner.follow)
        self._runner = runner
        return StartedRank(worker, address)

    async def _on_model_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._model_thread, work)

    def _load(self, spec: WorkerSpec, load: LoadEngine, rendezvous: "Rendezvous | None") -> Runner:
        """Choose this rank's device, join the other ranks if there are any, and load the stage."""
        group = None
        if rendezvous:
            from ..workers.parallel.group import ReplicaGroup, find_store, show_peer_gpus

            store = self._store or find_store(rendezvous, spec.mesh.size)
            if spec.device == "cpu":
                use_batch_scheduling()
            else:
                node = ray.get_runtime_context().get_node_id()
                own_gpu = show_peer_gpus(store, spec.rank, spec.mesh.size, node, spec.gpu)
                spec = replace(spec, device=str(own_gpu))
            device = _use_device(spec.device)
            group = ReplicaGroup(store, spec.rank, spec.mesh, device, self._stall_timeout)
        elif spec.gpu:
            from ..workers.parallel.group import visible_gpu

            spec = replace(spec, device=str(visible_gpu(spec.gpu)))
        residency = Residency(partial(load, spec, group), spec.cache_bytes, group)
        if spec.first_model is not None:
            residency.start_with(spec.first_model, self._on_load)
        return Runner(spec.stage, residency, group)

    def _on_load(self, share: float) -> None:
        self._share_loaded = share

    def _describe(self, engine: Engine | None, spec: WorkerSpec) -> Worker:
        worker = Worker(device=spec.device)
        if engine is not None:
            worker = engine.describe()
        worker.stage = spec.stage
        worker.replica = spec.replica
        worker.rank = spec.rank
        worker.pid = os.getpid()
        worker.host = self._host
        if self._gpu:
            worker.device = f"cuda:{self._gpu}"
        return worker


def import_stages(options: ModelOptions, pins: "Pins | None" = None) -> None:
    """Import all that loading this model will need. This is a spare's work."""
    with long_lived_imports():
        from ..workers.model import Model
        from ..workers.parallel import group  # noqa: F401
        from ..workers.stages import load_stage  # noqa: F401

        # diffusers and transformers import a model's modules only when it is first named.
        # This model may since have been removed from the config, and its files deleted.
        with suppress(ValueError, OSError):
            Model(options, "cpu", pins)


def load_engine(
    worker: WorkerSpec,
    group: "ReplicaGroup | None",
    spec: StageSpec,
    on_load: OnLoad,
    joined: bool = False,
) -> Engine:
    """Load one rank's share of a model's stage. This is the real `LoadEngine`.

    `joined` says that the cluster is not a private one on a single machine.
    """
    _import_loader()
    import torch

    from ..workers.parallel.mesh import MeshGroups
    from ..workers.stages.loader import StageLoader

    torch.set_num_threads(worker.threads or rank_threads(_node_cpus(), worker.mesh.size))
    device = _use_device(worker.device)
    axes = MeshGroups()
    if group is not None:
        axes = group.axes
    if joined and device.type == "cpu":
        spec = replace(spec, options=spec.options.for_cluster_cpus())
    load = StageLoader(worker.stage, device, axes, worker.shares_device, worker.cards)
    return load(spec, on_load)


@cache
def _import_loader() -> None:
    """This runs only once, or the models loaded by then would be kept for ever with the imports."""
    with long_lived_imports():
        import diffusers

        from ..workers.stages import loader  # noqa: F401

    diffusers.utils.logging.set_verbosity(logging.CRITICAL)  # its warnings quote prompts


def _start_failure(error: Exception) -> StartFailure:
    """Describe an error as text, since unpickling it could make the controller import torch."""
    if isinstance(error, ValueError):
        return StartFailure(str(error), bad_input=not isinstance(error, ConnectionError))
    return StartFailure(f"{type(error).__name__}: {error}")


def _use_device(name: str) -> "torch.device":
    """Make a device the current one. Call it on the model's thread: torch keeps one per thread."""
    import torch

    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(
                "this worker was placed on a GPU that torch cannot use. Check the driver, or pass "
                "--device cpu"
            )
        torch.cuda.set_device(device)
    return device


def _node_cpus() -> int:
    """Return the number of CPUs that Ray was told this node has."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    return int(node["Resources"].get("CPU", 1))


def _use_interface_of(host: str) -> None:
    """Have the collectives use the network interface that has this address.

    Left alone, gloo listens on whatever the host's name resolves to, which other nodes often cannot
    reach.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            # Between hosts, NCCL may know of a faster network.
            if is_loopback(host):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
            return
