"""Reads and checks the files of `--sign-cert` and `--sign-key`. It needs the `signing` extra."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from ..api.config import ConfigError

CURVE_ALGORITHMS = {"secp256r1": "es256", "secp384r1": "es384", "secp521r1": "es512"}
MIN_RSA_BITS = 2048


@dataclass(frozen=True)
class Chain:
    """The signing certificate, followed by those of the authorities above it."""

    certificates: list[x509.Certificate]

    @property
    def pem(self) -> bytes:
        return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in self.certificates)

    @property
    def valid_from(self) -> datetime:
        return max(certificate.not_valid_before_utc for certificate in self.certificates)

    @property
    def expires_at(self) -> datetime:
        return min(certificate.not_valid_after_utc for certificate in self.certificates)


@dataclass(frozen=True)
class Key:
    pem: bytes = field(repr=False)  # in PKCS #8, the only form that the C2PA library reads
    algorithm: str


def read_chain(path: Path) -> Chain:
    name = f"--sign-cert {path}"
    data = _read(name, path)
    try:
        chain = Chain(x509.load_pem_x509_certificates(data))
    except ValueError:
        raise ConfigError(f"{name} is not a certificate in PEM") from None
    first = chain.certificates[0]
    if first.issuer == first.subject:
        raise ConfigError(
            f"{name} begins with a self-signed certificate, which C2PA does not accept; "
            "begin it with one that an authority issued"
        )
    for certificate, issuer in pairwise(chain.certificates):
        try:
            certificate.verify_directly_issued_by(issuer)
        except (ValueError, TypeError, InvalidSignature):
            raise ConfigError(
                f"{name} is not a chain: each certificate must be followed by its issuer's"
            ) from None
    now = datetime.now(UTC)
    if now > chain.expires_at:
        raise ConfigError(f"{name} expired on {chain.expires_at:%Y-%m-%d}")
    if now < chain.valid_from:
        raise ConfigError(f"{name} is not valid until {chain.valid_from:%Y-%m-%d %H:%M} UTC")
    return chain


def read_key(path: Path, chain: Chain) -> Key:
    name = f"--sign-key {path}"
    data = _read(name, path)
    try:
        key = load_pem_private_key(data, password=None)
    except TypeError:
        raise ConfigError(f"{name} is encrypted; give a key without a password") from None
    except (ValueError, UnsupportedAlgorithm):
        raise ConfigError(f"{name} is not a private key in PEM") from None
    if key.public_key() != chain.certificates[0].public_key():
        raise ConfigError(f"{name} is not the key of the first certificate in --sign-cert")
    algorithm = _algorithm(key)
    if algorithm is None:
        raise ConfigError(
            f"{name} is not a kind of key that C2PA accepts; "
            f"use P-256, P-384, P-521, Ed25519, or RSA of at least {MIN_RSA_BITS} bits"
        )
    return Key(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), algorithm)


def _algorithm(key: object) -> str | None:
    if isinstance(key, ec.EllipticCurvePrivateKey):
        return CURVE_ALGORITHMS.get(key.curve.name)
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "ed25519"
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= MIN_RSA_BITS:
        return "ps256"
    return None


def _read(name: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
