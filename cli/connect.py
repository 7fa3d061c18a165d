"""Gives a command a server to talk to: the one that the user named, or one started for the command alone."""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .display import waiting
from .flags import ModelFlags, ServerFlags

if TYPE_CHECKING:
    from ..api.request import ModelInfo


@dataclass(frozen=True)
class Endpoint:
    """The arguments of a Client."""

    address: str
    token: str | None
    tls_ca: Path | None = None


def named_server(flags: ServerFlags, config_file: Path | None = None) -> Endpoint:
    from ..protos.transport import read_token

    token_file, tls_ca = flags.token_file, flags.tls_ca
    if config_file:
        from ..api.config import load_config

        config = load_config(config_file, token_file=token_file, tls_ca=tls_ca)
        token_file, tls_ca = config.token_file, config.tls_ca
    if tls_ca and not tls_ca.is_file():
        raise ValueError(f"--tls-ca {tls_ca} is not a file")
    address = flags.server or "127.0.0.1:50051"
    if not address.rpartition(":")[2].isdigit() or "://" in address:
        raise ValueError(f"--server '{address}' is not HOST:PORT")
    return Endpoint(address, read_token(token_file), tls_ca)


@contextmanager
def endpoint(
    model: str | None, model_flags: ModelFlags, server_flags: ServerFlags, check: Callable[["ModelInfo"], object]
) -> Iterator[Endpoint]:
    """`check` sees the model before Ray starts, and raises if the command's requests do not suit it."""
    if server_flags.server:
        if given := [flag for flag in ["--model"] * bool(model) + model_flags.given() if flag != "--config"]:
            raise ValueError(f"{', '.join(given)} cannot be used with --server: the server has loaded its own model")
        yield named_server(server_flags, model_flags.config)
        return

    private = {"host": "127.0.0.1", "port": 0, "metrics_port": None, "warm_up": False}
    config = model_flags.to_config(model=model).model_copy(update=private)
    # Ray relays its workers' output, and standard output is for results.
    with redirect_stdout(sys.stderr):
        with waiting("Checking the model"):
            from ..cluster.launch import check_model, launch
            from ..gateway.server import Credentials

            info = check_model(config)
        check(info)
        credentials = Credentials(secrets.token_hex(32))
        with launch(config, info, credentials) as deployment:
            with waiting("Starting the workers") as show:
                deployment.wait_ready(lambda topology: show("; ".join(topology.notices)))
            yield Endpoint(deployment.address, credentials.token)
