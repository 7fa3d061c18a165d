"""Gives a command a server to talk to: the one that the user named, or one started for it."""

import secrets
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .display import loading_bar, waiting
from .flags import ModelFlags, ServerFlags
from .in_process import serve_in_process

if TYPE_CHECKING:
    from ..api.config import Config
    from ..api.model_info import CheckRequests
    from ..client import Client
    from ..gateway.credentials import Credentials
    from ..protos.v1.api_pb2 import InfoResponse

# The settings of a server that only the command itself uses, whatever its config file says.
PRIVATE_SERVER = {
    "host": "127.0.0.1",
    "port": 0,
    "warm_up": False,
    "spares": 0,
    "metrics_port": None,
    "http_port": None,
    "state_dir": None,
    "keep_state": False,
    "keys_file": None,
    "results": None,
}


@dataclass(frozen=True)
class Endpoint:
    """The arguments of a Client."""

    address: str
    token: str | None
    tls_ca: Path | None = None
    tls: bool = False
    tls_server_name: str | None = None

    def client(self) -> "Client":
        from ..client import Client

        return Client(**vars(self))


def named_server(flags: ServerFlags, config: "Config | None" = None) -> Endpoint:
    """The server that the flags name. The config gives the settings that they leave out."""
    from ..protos.transport import read_token

    def setting(name: str) -> Any:
        return flags.values.get(name, getattr(config, name, None))

    tls_ca = setting("tls_ca")
    if tls_ca:
        tls_ca = tls_ca.expanduser()
        if not tls_ca.is_file():
            raise ValueError(f"--tls-ca {tls_ca} is not a file")
    address = flags.values.get("server") or "127.0.0.1:50051"
    if not address.rpartition(":")[2].isdigit() or "://" in address:
        raise ValueError(f"--server '{address}' is not HOST:PORT")
    token_file = setting("token_file")
    if token_file:
        token_file = token_file.expanduser()
    return Endpoint(
        address=address,
        token=read_token(token_file),
        tls_ca=tls_ca,
        tls=bool(setting("tls")),
        tls_server_name=setting("tls_server_name"),
    )


def when_ready(client: "Client", model: str | None = None) -> "InfoResponse":
    """Wait until the server is ready, and return what it then says of itself."""
    shown = None
    with waiting("Waiting for the server") as show:
        while True:
            info = client.info(model=model)
            if info.ready:
                return info
            notices = "; ".join(info.notices) or "starting"
            if notices != shown:
                show(f"waiting until it is ready ({notices})")
                shown = notices
            time.sleep(0.5)


@dataclass
class ModelSource:
    """Where a command's requests go: to `--server`, or to a model that the command loads."""

    model: str | None
    model_flags: ModelFlags
    server_flags: ServerFlags
    in_process: bool = False

    @property
    def is_remote(self) -> bool:
        return bool(self.server_flags.values.get("server"))

    @property
    def name_on_server(self) -> str | None:
        """With `--server`, `--model` names one of its models. Otherwise it says what to load."""
        if self.is_remote:
            return self.model
        return None

    @property
    def request_options(self) -> dict[str, Any]:
        """What each request must say in order to reach the model."""
        if self.name_on_server:
            return {"model": self.name_on_server}
        return {}

    @cached_property
    def config(self) -> "Config":
        if self.is_remote:  # only its connection settings are read
            return self.model_flags.to_config()
        return self.model_flags.to_config(model=self.model)

    def load_enhancer_for(self, choices: Collection[bool | None]) -> None:
        """Have our own model load its prompt enhancer or not, as the requests' `enhance` needs."""
        if self.is_remote or self.config.load_enhancer is not None:
            return
        if True in choices:
            self.config = self.config.model_copy(update={"load_enhancer": True})
        elif None not in choices and not self.config.defaults.get("enhance"):
            self.config = self.config.model_copy(update={"load_enhancer": False})

    @contextmanager
    def connect(self, check: "CheckRequests") -> Iterator[Endpoint]:
        """Yield the server's address, after starting one if none was named.

        `check` sees a model of our own before it loads, and raises if the requests do not suit it.
        """
        if self.is_remote:
            yield self.remote()
            return
        with self.start(self.config, {"": check}) as endpoint:
            yield endpoint

    @contextmanager
    def start(self, config: "Config", checks: Mapping[str, "CheckRequests"]) -> Iterator[Endpoint]:
        """Start a server for the command alone. `checks` are by the name of the config's entry."""
        from ..gateway.credentials import Credentials
        from ..gateway.signing import read_signer
        from ..gateway.tracing.startup import check_tracing

        check_tracing()
        config = config.model_copy(update=PRIVATE_SERVER)
        credentials = Credentials(secrets.token_hex(32), signer=read_signer(config))
        start = serve_in_process if self.in_process else _deploy
        # Ray relays its workers' output, and standard output is for results.
        with redirect_stdout(sys.stderr), start(config, credentials, checks) as address:
            yield Endpoint(address, credentials.token)

    def remote(self) -> Endpoint:
        """The server that `--server` names."""
        given = []
        if self.in_process:
            given.append("--in-process")
        given += self.model_flags.given()
        refused = [flag for flag in given if flag not in ("--config", "--encoding")]
        if refused:
            raise ValueError(
                f"{', '.join(refused)} cannot be used with --server: "
                "the server has loaded its own model"
            )
        config = self.config if "--config" in given else None
        endpoint = named_server(self.server_flags, config)
        if config is not None and config.sign_cert is not None:
            _check_server_signs(endpoint)
        return endpoint


def _check_server_signs(endpoint: Endpoint) -> None:
    with endpoint.client() as client:
        if not client.info().signs_outputs:
            raise ValueError(
                f"the config has sign_cert, and the server at {endpoint.address} does not sign "
                "its outputs. Only the server can, so start it with --sign-cert"
            )


@contextmanager
def _deploy(
    config: "Config", credentials: "Credentials", checks: Mapping[str, "CheckRequests"]
) -> Iterator[str]:
    with waiting("Checking the model"):
        from ..cluster.checks import check_models
        from ..cluster.launch import launch

        models = check_models(config, checks)
    with launch(config, models, credentials) as deployment:
        with loading_bar("Starting the workers") as show:
            deployment.wait_ready(lambda topology: show(topology.loaded, topology.notices))
        yield deployment.address
