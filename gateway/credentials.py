"""The secrets that a server starts with, and who a caller is."""

import ssl
from dataclasses import dataclass, field
from typing import Self

from ..api.config import Config, ConfigError
from ..api.errors import Unauthenticated
from ..protos.transport import WRONG_TOKEN, bears, is_loopback, read_token


@dataclass(frozen=True)
class Caller:
    """Whom a transport has authenticated. Jobs are stored under the name."""

    name: str = "default"  # of the single token's holder, and of everyone where there is no token


@dataclass(frozen=True)
class Credentials:
    """Read once by the command, so that a gateway that is replaced needs no file."""

    token: str | None = field(default=None, repr=False)
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)  # the key and the certificate chain

    def identify(self, authorization: str) -> Caller | None:
        """From the header of that name."""
        return Caller() if self.token is None or bears(self.token, authorization) else None

    def authenticate(self, authorization: str) -> Caller:
        if caller := self.identify(authorization):
            return caller
        raise Unauthenticated(WRONG_TOKEN)

    @classmethod
    def read(cls, config: Config) -> Self:
        token = read_token(config.token_file)
        if not (token or is_loopback(config.host) or config.allow_unauthenticated):
            raise ConfigError(
                f"--host {config.host} lets anyone who can reach this machine use it. Give a token with --token-file "
                "or QUADTONE_TOKEN, or pass --allow-unauthenticated"
            )
        if config.tls_cert is None or config.tls_key is None:
            return cls(token)
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key, password="")
        except OSError as error:
            raise ConfigError(
                f"{config.tls_cert} and {config.tls_key} are not a PEM certificate and its key: {error}"
            ) from None
        return cls(token, (config.tls_key.read_bytes(), config.tls_cert.read_bytes()))
