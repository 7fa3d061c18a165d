"""Every use of Ray's private interface, so that an upgrade of Ray has one file to check."""

import ray


def keep_to_loopback() -> None:
    """Ray reads this from the environment when it is first imported, which may have been before that was set."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False


def never_start_by_itself() -> None:
    """Left on, a stray call after shutdown would start a Ray with the default settings."""
    ray._private.auto_init_hook.enable_auto_connect = False


def free_resources() -> list[dict[str, float]]:
    """For each node."""
    return list(ray._private.state.available_resources_per_node().values())


def autoscaler_ceiling() -> dict[str, int]:
    """The most that the cluster may grow to. Empty if it cannot grow."""
    return ray._private.state.state.get_max_resources_from_cluster_config() or {}
