"""One running service, as the process that started it holds it.

That process starts the controller and the gateway, and replaces either if it is lost. It takes no
part in serving: the gateway calls the controller directly.
"""

import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, cast

import ray
from ray.actor import ActorClass, ActorHandle
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..api.catalog import Catalog, ServedModel
from ..api.config import Config
from ..gateway.credentials import Credentials
from ..gateway.topology import Readiness, Topology
from ..gateway.tracing.settings import read_settings
from ..gateway.tracing.spans import FLUSH_SECONDS
from ..gateway.variables import gateway_variables
from ..protos.transport import address
from .capacity import Autoscaler, first_layout
from .changes import ConfigChanges, Revision
from .controller import Controller, Status
from .gateway_actor import ACTOR_LOST, GatewayActor
from .reservation import groups_of, remove_group
from .runtime import cleaned_up
from .scaling import Scaler
from .spec import DeploymentSpec
from .state import ControllerState
from .worker import LoadEngine

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25
READY_POLL_SECONDS = 0.05
# For the process of a controller or a gateway to come up.
START_TIMEOUT_SECONDS = 120
# For a killed gateway to let go of its port.
PORT_TIMEOUT_SECONDS = 30


class DeploymentError(RuntimeError):
    """The deployment cannot serve, and will not heal."""


class Deployment:
    """A context manager that runs the service. Ray must be connected.

    Every actor and placement group of the deployment dies with this process.
    """

    def __init__(
        self,
        config: Config,
        models: Sequence[ServedModel],
        load: LoadEngine,
        credentials: Credentials,
        prepare: Callable[[], object] = object,
    ) -> None:
        self.config = config
        self.credentials = credentials
        self._gateway_variables = gateway_variables()
        self._is_tracing = read_settings() is not None
        name = f"quadtone-{secrets.token_hex(4)}"
        self.spec = DeploymentSpec(
            name=name,
            config=config,
            load=load,
            prepare=prepare,
            autoscaler=Autoscaler.detect(),
            folder=Path(ray.get_runtime_context().get_temp_dir()) / name,
            log_level=logging.getLogger("quadtone").getEffectiveLevel(),
            secret=secrets.token_hex(32),
        )
        first = Revision.of(config, models)
        self._changes = ConfigChanges(first, config.heartbeat_timeout)
        self._first_state = ControllerState(
            layout=first_layout(config, first.plan.pools, self.spec.autoscaler),
            scaler=Scaler.of(first.plan.pools, config.shrink_after),
            first_models=first.plan.first_models,
        )
        self.port = config.port
        self.controller: ActorHandle | None = None
        self.gateway: ActorHandle | None = None
        # These two are for cluster/liveness.py, whose `Watched` describes them.
        self.heartbeats = 0
        self.awaited_actor = "controller"
        self._restarts: Counter[str] = Counter()
        # The controller's answer to the latest heartbeat.
        self._status = (Topology(), Readiness())
        self._crash: Exception | None = None
        self._draining = False
        self._stopping = threading.Event()
        self._watchdog = threading.Thread(target=self._run_watchdog, daemon=True)
        self._janitor = ExitStack()

    @property
    def address(self) -> str:
        return address(self.config.host, self.port)

    @property
    def topology(self) -> Topology:
        topology, _ = self._status
        return topology

    @property
    def catalog(self) -> Catalog:
        """The models that the gateway serves."""
        return self._changes.catalog

    def __enter__(self) -> Self:
        self.spec.folder.mkdir(mode=0o700, parents=True)
        self._janitor.enter_context(cleaned_up(str(self.spec.folder)))
        self._watchdog.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._watchdog.join(timeout=2)
        self._flush_spans()
        for actor in (self.gateway, self.controller):
            if actor is not None:
                ray.kill(actor)
        # Not left to the janitor, because `ray job stop` ends that too.
        shutil.rmtree(self.spec.folder, ignore_errors=True)
        self._janitor.close()
        for group in groups_of(self.spec.name):
            remove_group(group)

    def wait_ready(
        self,
        on_progress: Callable[[Topology], None] = lambda topology: None,
        all_replicas: bool = True,
    ) -> None:
        """Wait until every stage can serve, or raise the reason why one cannot.

        With `all_replicas`, also wait for every other replica that has room and has not failed.
        """
        while True:
            self.check()
            topology, readiness = self._status
            if not readiness.serving:
                _raise_start_failure(topology, readiness)
            elif not all_replicas or _has_settled(topology, readiness):
                return
            on_progress(topology)
            time.sleep(READY_POLL_SECONDS)

    def configure(self, config: Config, models: Sequence[ServedModel]) -> None:
        """Begin to change to a config's models and replicas. `status` shows a failure."""
        self._changes.propose(Revision.of(config, models))

    def reject_config(self, reason: str) -> None:
        """Have `status` show why an edit was not applied, until the next `configure`."""
        self._changes.reject(reason)

    def check(self) -> None:
        """Raise DeploymentError if the deployment has failed for good."""
        if self._crash:
            raise DeploymentError(f"the deployment has failed: {self._crash}") from self._crash

    def drain(self) -> None:
        """Refuse new requests, wait up to `drain_timeout` for the rest, and log the jobs left."""
        self._draining = True
        unended_jobs = self._drain_gateway()
        if self.config.state_outlives_server:
            if unended_jobs:
                log.info("Jobs that are kept for the next start: %d", len(unended_jobs))
        elif unended_jobs is None:
            log.warning("The gateway is lost, so every job that had not ended is dropped")
        else:
            for job_id in unended_jobs:
                log.warning("%s: dropped, because it did not end within drain_timeout", job_id)

    def _drain_gateway(self) -> list[str] | None:
        """Return the ids of the jobs that have not ended, or None if the gateway is lost."""
        gateway = self.gateway
        if gateway is None:
            return None
        timeout = self.config.drain_timeout
        try:
            reply: ray.ObjectRef[list[str]] = gateway.drain.remote(timeout)
            return ray.get(reply, timeout=timeout + 10)
        except ACTOR_LOST:
            return None

    def _flush_spans(self) -> None:
        """Have the gateway send its last spans, unless its drain has done that."""
        if not self._is_tracing or self._draining or self.gateway is None:
            return
        with suppress(*ACTOR_LOST):
            reply: ray.ObjectRef[None] = self.gateway.close_tracer.remote()
            ray.get(reply, timeout=FLUSH_SECONDS + 2)

    def _run_watchdog(self) -> None:
        try:
            while not self._stopping.is_set():
                self._keep_actors_alive()
                self._carry_changes()
                self._stopping.wait(HEARTBEAT_SECONDS)
        except Exception as error:  # noqa: BLE001 (`check` raises it in the main thread)
            self._crash = error
            # Otherwise its clients would wait for workers that nobody replaces.
            if self.gateway is not None and not self._stopping.is_set():
                ray.kill(self.gateway)

    def _keep_actors_alive(self) -> None:
        self.awaited_actor = "controller"
        self._keep_controller_alive()
        if self.controller is not None:
            self.awaited_actor = "gateway"
        self._keep_gateway_alive()
        if self.controller is not None and self.gateway is not None:
            self.heartbeats += 1

    def _keep_controller_alive(self) -> None:
        controller = self.controller
        try:
            if controller is None:
                controller = _spawn(Controller, self.spec, self._first_state)
                self._start_controller(controller)
            else:
                self._heartbeat(controller, self.config.heartbeat_timeout)
        except ACTOR_LOST:
            self._status = (self.topology.without_controller(), Readiness())
            self.controller = None
            self._discard("controller", controller)

    def _start_controller(self, controller: ActorHandle) -> None:
        # `start` must be its first call, so the main thread gets the handle only afterwards.
        started: ray.ObjectRef[None] = controller.start.remote()
        self.controller = controller
        ray.get(started, timeout=START_TIMEOUT_SECONDS)
        self._heartbeat(controller, START_TIMEOUT_SECONDS)
        if self.gateway is not None:
            self.gateway.set_controller.remote(controller)

    def _heartbeat(self, controller: ActorHandle, timeout: float) -> None:
        reply: ray.ObjectRef[Status] = controller.heartbeat.remote(self._restarts)
        self._status = ray.get(reply, timeout=timeout)

    def _keep_gateway_alive(self) -> None:
        try:
            if self.gateway is not None:
                self._changes.check_gateway(self.gateway)
            elif self.controller is not None and not self._draining:
                self._start_gateway(self.controller)
        except ACTOR_LOST:
            self._discard("gateway", self.gateway)
            self.gateway = None

    def _carry_changes(self) -> None:
        if self.controller is None or self.gateway is None or self._draining:
            return
        # The next heartbeat finds out which of them is lost.
        with suppress(*ACTOR_LOST):
            self._changes.step(self.controller, self.gateway)

    def _start_gateway(self, controller: ActorHandle) -> None:
        spec = self.spec
        # Even with no state_dir, jobs and adapters must outlive the gateway.
        state_dir = self.config.state_dir or spec.folder / "state"
        state = {"state_dir": state_dir.absolute(), "keep_state": self.config.state_outlives_server}
        config = self.config.model_copy(update=state)
        self.gateway = _spawn(
            GatewayActor,
            config,
            self._changes.catalog_for_new_gateway,
            self.credentials,
            spec.secret,
            spec.log_level,
            controller,
            self._gateway_variables,
        )
        self._changes.on_new_gateway()
        deadline = time.monotonic() + PORT_TIMEOUT_SECONDS
        while True:
            try:
                reply: ray.ObjectRef[int] = self.gateway.start.remote(self.port)
                self.port = ray.get(reply, timeout=START_TIMEOUT_SECONDS)
                return
            except RayTaskError as error:
                if time.monotonic() > deadline:
                    message = f"the gateway cannot start on {self.address}: {error.cause}"
                    raise DeploymentError(message) from None
            time.sleep(HEARTBEAT_SECONDS)

    def _discard(self, name: str, actor: ActorHandle | None) -> None:
        """Kill an actor that was found lost, since it may only be frozen, and count the restart."""
        if self._stopping.is_set() or actor is None:
            return
        log.warning("the %s died or stopped answering, and is being replaced", name)
        ray.kill(actor)
        self._restarts[name] += 1


def _spawn(actor_class: type, *arguments: object) -> ActorHandle:
    """Start an actor on this node.

    So the service keeps its address, each controller finds the last one's checkpoint, and the loss
    of a worker's node takes neither actor with it.
    """
    this_node = ray.get_runtime_context().get_node_id()
    strategy = NodeAffinitySchedulingStrategy(this_node, soft=False)
    remote_class: ActorClass[object] = ray.remote(actor_class)
    actor = remote_class.options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)
    return cast(ActorHandle, actor)


def _raise_start_failure(topology: Topology, readiness: Readiness) -> None:
    """Raise the reason, if one is known, why a replica cannot load or warm up."""
    failure = next(iter(topology.failures.values()), None)
    if failure is not None:
        if failure.bad_input:
            raise ValueError(failure.message)
        raise DeploymentError(failure.message)
    if readiness.warm_up_failure:
        raise DeploymentError(readiness.warm_up_failure)


def _has_settled(topology: Topology, readiness: Readiness) -> bool:
    """Tell whether there is no use in waiting for more replicas to become ready."""
    if topology.failures or readiness.warm_up_failure:
        return True
    if any(replica.state != "waiting" for replica in topology.pending):
        return False
    return all(replica.address in readiness.warm for replica in topology.replicas)
