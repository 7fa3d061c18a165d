"""The Ray actor around one rank. torch is imported only once it loads, so the controller can import this cheaply."""

import asyncio
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from ..api.logs import configure_logs
from ..api.mesh import Mesh
from ..api.model_options import ModelOptions
from ..gateway.topology import StartFailure
from ..protos.transport import is_loopback
from ..protos.v1.api_pb2 import Worker
from ..workers.imports import long_lived_imports
from ..workers.rpc.engine import Engine
from ..workers.rpc.runner import Runner
from ..workers.rpc.server import StageServer

if TYPE_CHECKING:
    import torch

    from ..loader.files.hub import Pins
    from ..workers.parallel.group import Rendezvous, ReplicaGroup

log = logging.getLogger(__name__)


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


LoadEngine = Callable[[WorkerSpec, "ReplicaGroup | None"], Engine]


def load_engine(
    options: ModelOptions, spec: WorkerSpec, group: "ReplicaGroup | None", pins: "Pins | None" = None
) -> Engine:
    with long_lived_imports():
        import diffusers
        import torch

        from ..workers.model import Model
        from ..workers.parallel.mesh import MeshGroups
        from ..workers.stages import load_stage

    diffusers.utils.logging.set_verbosity(logging.CRITICAL)  # its warnings quote prompts
    torch.set_num_threads(spec.threads or max(1, _cores() // spec.mesh.size))
    device, axes = _use_device(spec.device), group.axes if group else MeshGroups()
    return load_stage(Model(options, device.type, pins), spec.stage, device, axes, spec.shares_device)


def _use_device(name: str) -> "torch.device":
    """torch keeps a current GPU for each thread, so this is called on the one that runs the model."""
    import torch

    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(
                "this worker was placed on a GPU that torch cannot use. Check the driver, or pass --device cpu"
            )
        torch.cuda.set_device(device)
    return device


def _cores() -> int:
    """The node's CPUs as Ray counts them, which respects a container's limit."""
    here = ray.get_runtime_context().get_node_id()
    counted = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    return min(int(counted), psutil.cpu_count(logical=False) or 1)


def _use_interface_of(host: str) -> None:
    """Left alone, gloo listens on whatever the host's name resolves to, which other nodes often cannot reach."""
    interfaces = psutil.net_if_addrs().items()
    if name := next((name for name, addresses in interfaces if any(one.address == host for one in addresses)), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        if is_loopback(host):  # elsewhere NCCL may know of a faster network
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


class RankActor:
    """The process of one rank: it loads a stage, runs it, and answers the controller's checks."""

    def __init__(self, spec: WorkerSpec, load: LoadEngine, secret: str, stall_timeout: float, log_level: int) -> None:
        configure_logs(log_level)
        self._spec, self._load, self._secret, self._stall_timeout = spec, load, secret, stall_timeout
        self._host = ray.util.get_node_ip_address()
        _use_interface_of(self._host)
        self._thread = ThreadPoolExecutor(1)  # the model is loaded and run on it, so that the actor keeps answering
        self._store: Any = None
        self._runner: Runner | None = None

    async def check(self) -> tuple[str | None, int]:
        """Why this rank must be replaced, if it must, and its memory in bytes."""
        resident = psutil.Process().memory_info().rss
        if self._runner is None:
            return None, resident
        return self._runner.fault(self._stall_timeout), self._runner.engine.device_memory() or resident

    async def open_store(self) -> "Rendezvous":
        folder = Path(ray.get_runtime_context().get_temp_dir())

        def listen() -> "Rendezvous":
            from ..workers.parallel.group import open_store

            self._store, rendezvous = open_store(self._host, self._spec.mesh.size, folder)
            return rendezvous

        return await asyncio.wrap_future(self._thread.submit(listen))

    async def start(self, rendezvous: "Rendezvous | None") -> tuple[str, Worker] | StartFailure:
        """Rank 0's address, and a description of this rank."""
        spec, address = self._spec, ""
        try:
            runner = await asyncio.wrap_future(self._thread.submit(self._build, rendezvous))
        except Exception as error:
            log.debug("loading failed", exc_info=True)
            # As text: unpickling the exception would make the controller import torch.
            message = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            return StartFailure(message, isinstance(error, ValueError) and not isinstance(error, ConnectionError))
        if spec.rank == 0:
            self._server = StageServer(runner, self._secret, self._thread)
            address = await self._server.start(self._host)
        else:
            self._thread.submit(runner.follow)
        self._runner = runner
        worker = runner.engine.describe()
        worker.MergeFrom(
            Worker(stage=spec.stage, replica=spec.replica, rank=spec.rank, pid=os.getpid(), host=self._host)
        )
        if gpus := ray.get_gpu_ids():
            worker.device = f"cuda:{gpus[0]}"  # as the node numbers it
        return address, worker

    def _build(self, rendezvous: "Rendezvous | None") -> Runner:
        spec, group = self._spec, None
        if rendezvous:
            from ..workers.parallel.group import ReplicaGroup, find_store, show_peer_gpus

            store = self._store or find_store(rendezvous, spec.mesh.size)
            if spec.device != "cpu":
                node = ray.get_runtime_context().get_node_id()
                spec = replace(spec, device=str(show_peer_gpus(store, spec.rank, spec.mesh.size, node)))
            group = ReplicaGroup(store, spec.rank, spec.mesh, _use_device(spec.device), self._stall_timeout)
        return Runner(spec.stage, self._load(spec, group), group)
