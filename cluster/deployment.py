"""One running service, held by the process that started it. That process watches the controller and the gateway."""

import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..api.config import Config
from ..api.model_info import ModelInfo
from ..gateway.credentials import Credentials
from ..gateway.server import GatewayServer
from ..gateway.topology import Readiness, Topology
from ..protos.transport import address
from .capacity import place
from .controller import Blueprint, Controller
from .worker import LoadEngine

log = logging.getLogger(__name__)

TICK = 0.2
START_TIMEOUT = 120  # for the process of a controller or gateway to come up
PORT_TIMEOUT = 30  # for a killed gateway to let go of its port
LOST = (RayActorError, OutOfMemoryError, GetTimeoutError)  # the second when Ray's memory monitor has killed it


class DeploymentError(RuntimeError):
    pass


class Deployment:
    """Needs Ray to be connected. Every actor belongs to this process, and dies with it."""

    def __init__(self, config: Config, model: ModelInfo, load: LoadEngine, credentials: Credentials) -> None:
        self.config, self.model, self.credentials = config, model, credentials
        level = logging.getLogger("quadtone").getEffectiveLevel()
        name = f"quadtone-{secrets.token_hex(4)}"
        self.blueprint = Blueprint(name, config, place(config), load, level, secrets.token_hex(32))
        self.port, self.topology = config.port, Topology()
        self.controller: Any = None
        self.gateway: Any = None
        self._restarts: Counter[str] = Counter()  # with those counted by earlier controllers
        self._readiness = Readiness()
        self._crash: Exception | None = None
        self._stop, self._draining = threading.Event(), False
        self._thread = threading.Thread(target=self._supervise, daemon=True)

    @property
    def address(self) -> str:
        return address(self.config.host, self.port)

    def __enter__(self) -> Self:
        # With no state_dir, jobs are kept here, so that they outlive the gateway. This process removes it.
        self._scratch = Path(ray.get_runtime_context().get_temp_dir()) / f"{self.blueprint.name}-jobs"
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(2)
        for actor in filter(None, (self.gateway, self.controller)):
            ray.kill(actor)
        shutil.rmtree(self._scratch, ignore_errors=True)
        for index in range(len(self.blueprint.layout.groups)):
            with suppress(ValueError):  # it was never made
                ray.util.remove_placement_group(ray.util.get_placement_group(self.blueprint.group_name(index)))

    def wait_ready(self, on_change: Callable[[Topology], None] = lambda topology: None) -> None:
        """Until every replica is loaded and warmed up. One that cannot be is an error, unless others can serve."""
        notices = None
        while not (self.topology.complete and self._readiness.warm == len(self.topology.replicas)):
            self.check()
            if self._readiness.serving and (self.topology.failures or self._readiness.failure):
                return
            for failure in self.topology.failures.values():
                raise (ValueError if failure.bad_input else DeploymentError)(failure.message)
            if self._readiness.failure:
                raise DeploymentError(self._readiness.failure)
            if notices != (notices := self.topology.notices):
                on_change(self.topology)
            time.sleep(TICK / 4)

    def check(self) -> None:
        if self._crash:
            raise DeploymentError(f"the deployment has failed: {self._crash}") from self._crash

    def drain(self) -> None:
        self._draining = True
        with suppress(*LOST):
            if self.gateway:
                ray.get(self.gateway.drain.remote(self.config.drain_timeout), timeout=self.config.drain_timeout + 10)

    def _supervise(self) -> None:
        try:
            while not self._stop.is_set():
                self._tell_gateway(self._ask_controller())
                self._stop.wait(TICK)
        except Exception as error:  # noqa: BLE001
            self._crash = error
            if self.gateway and not self._stop.is_set():  # or its clients would wait on workers that nobody replaces
                ray.kill(self.gateway)

    def _ask_controller(self) -> Topology:
        patience = self.config.heartbeat_timeout
        if self.controller is None:
            self.controller, patience = _spawn(Controller, self.blueprint), START_TIMEOUT
        try:
            topology = ray.get(self.controller.topology.remote(), timeout=patience)
        except LOST:
            self._lose("controller")
            self._restarts |= Counter(self.topology.restarts)
            return Topology(notices=("the controller is being replaced",), restarts=dict(self._restarts))
        return replace(topology, restarts=dict(self._restarts + Counter(topology.restarts)))

    def _tell_gateway(self, topology: Topology) -> None:
        try:
            if self.gateway is None and not self._draining:
                self._start_gateway()
            if self.gateway is not None:
                reply = self.gateway.update.remote(topology)
                self._readiness = ray.get(reply, timeout=self.config.heartbeat_timeout)
        except LOST:
            self._readiness = Readiness()
            self._lose("gateway")
        self.topology = topology

    def _start_gateway(self) -> None:
        blueprint, deadline = self.blueprint, time.monotonic() + PORT_TIMEOUT
        config = self.config.model_copy(update={"state_dir": (self.config.state_dir or self._scratch).absolute()})
        self.gateway = _spawn(
            GatewayServer, config, self.model, self.credentials, blueprint.secret, blueprint.log_level
        )
        while True:
            try:
                self.port = ray.get(self.gateway.start.remote(self.port), timeout=START_TIMEOUT)
                return
            except RayTaskError as error:
                if time.monotonic() > deadline:
                    raise DeploymentError(f"cannot listen on {self.address}: {error.cause}") from None
                time.sleep(TICK)

    def _lose(self, part: str) -> None:
        if self._stop.is_set():
            raise DeploymentError("stopped")
        log.warning("the %s died or stopped answering, and is being replaced", part)
        ray.kill(getattr(self, part))
        setattr(self, part, None)
        self._restarts[part] += 1


def _spawn(cls: type, *args: object) -> Any:
    """On this node, so that the service keeps its address and no worker's node takes the controller with it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(cls)
    return actor.options(num_cpus=0, scheduling_strategy=here).remote(*args)
