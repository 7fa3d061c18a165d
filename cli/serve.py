"""`quadtone serve`."""

import logging
import os
import re
import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from .flags import MODEL_HELP, ListenFlags, ModelFlags
from .signals import Terminated

if TYPE_CHECKING:
    from ..api.config import Config
    from ..cluster.deployment import Deployment
    from ..gateway.topology import Topology

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
NAMES_SHOWN = 8


def serve(
    model_flags: ModelFlags,
    listen_flags: ListenFlags,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL | NAME=MODEL...]", help=MODEL_HELP, show_default=False),
    ] = None,
) -> None:
    """Serve a model, or several named ones, over gRPC and HTTP.

    SIGTERM finishes the accepted requests first; Ctrl-C stops at once.
    """
    from ..gateway.state_folder import check_state_dir, prepare_loras, with_default_state_dir

    def read_config() -> "Config":
        return with_default_state_dir(_read_config(model_flags, listen_flags, models or []))

    config = read_config()
    logger = logging.getLogger("quadtone")
    logger.setLevel(min(logger.level, logging.INFO))

    # The quick checks come before the slow imports, so that a mistake is reported at once.
    from ..gateway.credentials import Credentials
    from ..gateway.jobs.results import check_results
    from ..gateway.server import check_ports
    from ..gateway.tracing.startup import check_tracing

    credentials = Credentials.read(config)
    check_tracing()
    check_ports(config)
    check_state_dir(config)
    check_results(config)
    if not config.models:
        log.info("Checking %s", config.model)

    from ..cluster.checks import ModelChecker
    from ..cluster.launch import launch
    from ..cluster.watch import ConfigWatch

    checker = ModelChecker(config)
    served = checker.check_start()
    prepare_loras(config, served)
    if config.state_dir is None:
        log.info("Jobs and added LoRAs will end with this server")
    else:
        log.info("Keeping jobs and added LoRAs in %s", config.state_dir)
    with launch(config, served, credentials) as deployment:
        watch = None
        config_file = model_flags.values.get("config")
        if config.watch_config and config_file:
            watch = ConfigWatch(config_file, read_config, checker.check_change, deployment)
        try:
            deployment.wait_ready(StartupLog().show, all_replicas=False)
            _announce(config, deployment)
            while True:
                deployment.check()
                if watch:
                    watch.poll()
                time.sleep(POLL_SECONDS)
        except Terminated:
            log.info("Draining")
            deployment.drain()
        except KeyboardInterrupt:
            log.info("Stopping")


def _read_config(
    model_flags: ModelFlags, listen_flags: ListenFlags, arguments: list[str]
) -> "Config":
    read = partial(model_flags.to_server_config, **listen_flags.values)
    if not arguments:
        return read()
    if all(_is_named(argument) for argument in arguments):
        return read(models=_named_models(arguments))
    if _file_has_models(model_flags):
        return read().keeping(arguments)
    if len(arguments) > 1:
        unnamed = next(argument for argument in arguments if not _is_named(argument))
        raise ValueError(f"each of several models needs a name; write NAME={unnamed}")
    return read(model=arguments[0])


def _is_named(argument: str) -> bool:
    """Tell NAME=MODEL from a model whose path has an equals sign."""
    return bool(re.match(r"[^/=]*=", argument)) and not os.path.exists(argument)


def _named_models(arguments: list[str]) -> dict[str, str]:
    models = {}
    for argument in arguments:
        name, _, source = argument.partition("=")
        if name in models:
            raise ValueError(f"the name {name} is given twice")
        models[name] = source
    return models


def _file_has_models(model_flags: ModelFlags) -> bool:
    from ..api.config import read_config_file

    flags = model_flags.values
    return bool(read_config_file(flags.get("config"), flags.get("encoding")).get("models"))


class StartupLog:
    """Logs what a starting deployment is doing, whenever that changes."""

    def __init__(self) -> None:
        self._last_line = ""

    def show(self, topology: "Topology") -> None:
        if topology.notices:
            line = "; ".join(topology.notices)
        elif topology.replicas:
            line = "Warming up"
        else:
            line = "Starting the workers"
        percent = int(topology.loaded * 10) * 10
        if 0 < percent < 100:
            line += f" ({percent}% loaded)"
        if line != self._last_line:
            log.info("%s", line)
            self._last_line = line


def _announce(config: "Config", deployment: "Deployment") -> None:
    """Log where the server listens, and a command to try it with."""
    from ..gateway.status import describe_slowdowns
    from ..protos.transport import address

    tls = deployment.credentials.tls
    host = config.host
    if host in ("0.0.0.0", "::"):
        host = "127.0.0.1"
    for text in describe_slowdowns(deployment.topology.replicas, config.device):
        log.warning("Slow: %s", text)
    models = deployment.catalog.models
    names = ", ".join(model.name for model in models[:NAMES_SHOWN])
    if len(models) > NAMES_SHOWN:
        names += f" and {len(models) - NAMES_SHOWN} more"
    log.info("Serving %s on %s", names, deployment.address)
    if config.http_port:
        scheme = "https" if tls else "http"
        log.info(
            "The page and the HTTP API are at %s://%s", scheme, address(host, config.http_port)
        )
    flags = [f"--server {address(host, deployment.port)}"]
    if len(models) > 1:
        flags.append(f"--model {models[0].name}")
    for name in models[0].info.required:
        flags.append(f"--{name.replace('_', '-')} FILE")
    if config.token_file or config.keys_file:
        flags.append("--token-file FILE")
    if tls:
        flags.append("--tls")
    log.info('Try: quadtone generate "a red circle on black" %s', " ".join(flags))
