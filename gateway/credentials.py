"""The secrets that a server starts with, and the authentication of its callers."""

import ssl
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from ..api.config import Config, ConfigError
from ..api.errors import Unauthenticated
from ..protos.transport import WRONG_TOKEN, bears, is_loopback, read_pem, read_token
from .jobs.callback_settings import CallbackSettings
from .keys import Caller, Keys, read_keys
from .shares import default_share
from .signing import Signer, read_signer


@dataclass(frozen=True)
class Credentials:
    """A server's token, TLS key, keys file and signing key.

    `quadtone serve` reads them once, so a gateway that is replaced needs only the keys file.
    """

    token: str | None = field(default=None, repr=False)
    # The private key and the certificate chain, both in PEM.
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)
    keys_file: Path | None = None
    public: bool = False  # whether other machines can call the server
    signer: Signer | None = None
    callbacks: CallbackSettings = field(default_factory=CallbackSettings)

    @classmethod
    def read(cls, config: Config) -> Self:
        """Read and check the files that the config names, or raise ConfigError."""
        token = read_token(config.token_file)
        keys_file = None
        if config.keys_file is not None:
            keys_file = config.keys_file.absolute()
            read_keys(keys_file)  # a server does not start with a broken file
        public = not is_loopback(config.host)
        if public and not (token or keys_file or config.allow_unauthenticated):
            raise ConfigError(
                f"--host {config.host} lets anyone who can reach this machine use it. "
                "Give a token with --token-file or QUADTONE_TOKEN, give --keys-file, "
                "or pass --allow-unauthenticated"
            )
        tls = None
        if config.tls_key is not None and config.tls_cert is not None:
            tls = _read_tls(config.tls_key, config.tls_cert)
        callbacks = CallbackSettings.read(config.callbacks)
        return cls(token, tls, keys_file, public, read_signer(config), callbacks)

    @property
    def required(self) -> bool:
        """Whether a caller must present the token or a key."""
        return bool(self.token or self.keys_file)

    @cached_property
    def keys(self) -> Keys | None:
        """The named keys. Each gateway reads them itself: an older copy may hold a revoked key."""
        if self.keys_file is None:
            return None
        return Keys(self.keys_file)

    def share_of(self, name: str) -> float:
        """The part of each of the server's limits that a key may take. The token is a key too."""
        if self.keys is None:
            return 1.0
        shares = self.keys.shares
        return shares.get(name) or default_share(len(shares) + bool(self.token))

    def identify(self, authorization: str) -> Caller | None:
        """Return the caller that an Authorization header stands for, if any."""
        if not self.required:
            return Caller(admin=not self.public)
        if self.token and bears(self.token, authorization):
            return Caller(admin=True)
        scheme, _, key = authorization.partition(" ")
        if self.keys is None or scheme.lower() != "bearer":
            return None
        return self.keys.find(key)

    def authenticate(self, authorization: str) -> Caller:
        """Return the caller that an Authorization header stands for, or raise Unauthenticated."""
        caller = self.identify(authorization)
        if caller is None:
            raise Unauthenticated(WRONG_TOKEN)
        return caller


def _read_tls(key_file: Path, certificate_file: Path) -> tuple[bytes, bytes]:
    """Return a private key and its certificate chain, after checking that they belong together."""
    try:
        key = read_pem(key_file)
        chain = read_pem(certificate_file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # With no password at all, OpenSSL would prompt for that of an encrypted key.
        context.load_cert_chain(certificate_file, key_file, password="")
    except OSError as error:
        raise ConfigError(
            f"{certificate_file} and {key_file} are not a PEM certificate and its key: {error}"
        ) from None
    return key, chain
