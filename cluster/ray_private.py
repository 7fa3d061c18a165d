"""Every use of Ray's private interface, so that an upgrade of Ray has one file to check."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from socket import create_server
from typing import Any

import psutil
import ray


def keep_to_loopback() -> None:
    """Ray reads this from the environment when it is first imported, which may have been before that was set."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


def never_start_by_itself() -> None:
    """Left on, a stray call after shutdown would start a Ray with the default settings."""
    ray._private.auto_init_hook.enable_auto_connect = False


@contextmanager
def without_waiting_for_agents() -> Iterator[None]:
    """The raylet dies if its agents take 15 s to write their ports to files, so those are written for them."""
    names = "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port"
    with ExitStack() as stack:
        ports = {name: stack.enter_context(create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    private: Any = ray._private
    core: Any = ray._raylet
    parameters, start_raylet = private.parameter.RayParams, private.services.start_raylet

    def start_with_port_files(*arguments: Any, **named: Any) -> Any:
        given = signature(start_raylet).bind(*arguments, **named).arguments
        for name, port in ports.items():
            core.persist_port(given["session_dir"], given["node_id"], name, port)
        return start_raylet(*arguments, **named)

    private.parameter.RayParams = lambda **given: parameters(**given | ports | {"no_monitor": True})
    private.services.start_raylet = start_with_port_files
    try:
        yield
    finally:
        private.parameter.RayParams, private.services.start_raylet = parameters, start_raylet


def free_resources() -> dict[str, dict[str, float]]:
    """By node."""
    return ray._private.state.available_resources_per_node()


def draining_nodes() -> list[str]:
    return list(ray._private.state.state.get_draining_nodes())


def autoscaler_config_file() -> str | None:
    """Of this cluster's autoscaler, if that runs on this machine. Ray publishes its limits nowhere else."""
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        if ours in (arguments := process.info["cmdline"] or []):
            for name, _, value in (argument.partition("=") for argument in arguments):
                if name == "--autoscaling-config":
                    path = os.path.expanduser(value)  # `ray up` gives it with a ~
                    return path if os.path.isabs(path) else os.path.join(process.cwd(), path)
    return None
