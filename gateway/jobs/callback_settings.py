"""Where an operator lets callbacks go, and the secrets that sign them."""

import base64
import string
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self
from urllib.parse import quote

from standardwebhooks import Webhook
from yarl import URL

from ...api.config import CallbackConfig, ConfigError
from ...api.errors import InvalidRequest
from ...api.logs import one_line
from ...api.text import read_text

LONGEST_URL = 2048
LARGEST_SECRET_FILE = 1 << 20
SECRET_PREFIX = "whsec_"
SHORTEST_SECRET_BYTES = 24  # as Standard Webhooks says


@dataclass(frozen=True)
class CallbackSettings:
    """The allowed prefixes, and the secrets. With no prefix, no callback is accepted."""

    prefixes: tuple[URL, ...] = ()
    secrets: tuple[bytes, ...] = field(default=(), repr=False)

    @classmethod
    def read(cls, config: CallbackConfig) -> Self:
        """Check the prefixes and read the secrets, or raise ConfigError."""
        if not config.allow or config.secret_file is None:
            return cls()
        prefixes = tuple(_parse_prefix(text) for text in config.allow)
        return cls(prefixes, _read_secrets(config.secret_file))

    def allowed_url(self, text: str) -> URL:
        """Parse a job's callback_url, or raise InvalidRequest. Only the result may be called."""
        if not self.prefixes:
            raise InvalidRequest(
                "callback_url cannot be used: this server's config has no callbacks.allow"
            )
        try:
            url = _parse_url(text)
        except ValueError as error:
            raise InvalidRequest(f"callback_url {error}") from None
        if not any(_is_under(url, prefix) for prefix in self.prefixes):
            # The prefixes are not listed, because they may be other keys' addresses.
            raise InvalidRequest("callback_url is under no prefix of this server's callbacks.allow")
        return _with_query_as_written(url, text)

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        """The headers of one try. It has a signature for each secret."""
        now = datetime.now(UTC)
        signatures = [Webhook(secret).sign(message_id, now, body) for secret in self.secrets]
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }


def _parse_url(text: str) -> URL:
    """Parse a URL as the HTTP client does, and refuse one that a server might read another way."""
    if len(text) > LONGEST_URL:
        raise ValueError(f"has {len(text)} characters; the limit is {LONGEST_URL}")
    if not text.isprintable() or " " in text or "\\" in text:
        raise ValueError("has a space, a backslash or a control character")
    try:
        url = URL(text)
    except ValueError as error:
        raise ValueError(f"is not a URL: {one_line(str(error), 100)}") from None
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ValueError("must begin with https:// or http://, and a host")
    if url.raw_user is not None or url.raw_password is not None:
        raise ValueError("may not have a user name or a password")
    for segment in _segments(url):
        # The parser has resolved each plain "..". Some servers would resolve these too.
        if segment.startswith("..") or any(character in segment for character in "/\\%"):
            raise ValueError(f"has the path segment '{one_line(segment, 40)}', which is ambiguous")
    return url.with_fragment(None)


def _with_query_as_written(url: URL, text: str) -> URL:
    """Undo the parser's decoding of a query, such as of %2F. A receiver may have signed it."""
    query = text.partition("#")[0].partition("?")[2]
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=url.raw_path,
        query_string=quote(query, safe=string.punctuation),
        encoded=True,
    )


def _parse_prefix(text: str) -> URL:
    try:
        prefix = _parse_url(text)
        if prefix.query_string or "*" in text:
            raise ValueError("is a prefix, so it cannot have a query or a *")
    except ValueError as error:
        raise ConfigError(f"an item of callbacks.allow {error}") from None
    return prefix


def _segments(url: URL) -> list[str]:
    """The decoded parts of a URL's path, without the empty one that a last slash makes."""
    segments = list(url.parts[1:])
    if segments and segments[-1] == "":
        segments.pop()
    return segments


def _is_under(url: URL, prefix: URL) -> bool:
    if (url.scheme, url.raw_host, url.port) != (prefix.scheme, prefix.raw_host, prefix.port):
        return False
    required = _segments(prefix)
    return _segments(url)[: len(required)] == required


def _read_secrets(path: Path) -> tuple[bytes, ...]:
    """Read a secret from each line. No error quotes one."""
    try:
        lines = read_text(path, LARGEST_SECRET_FILE).split()
        secrets = tuple(_parse_secret(line) for line in lines)
        if not secrets:
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read the callbacks' secret in {path}: {cause}") from None
    return secrets


def _parse_secret(line: str) -> bytes:
    encoded = line.removeprefix(SECRET_PREFIX).rstrip("=")
    padding = "=" * (-len(encoded) % 4)
    try:
        secret = base64.b64decode(encoded + padding, validate=True)
    except ValueError:
        secret = b""
    if len(secret) < SHORTEST_SECRET_BYTES:
        raise ValueError(
            f"each line must be {SHORTEST_SECRET_BYTES} bytes or more in base64, "
            "such as `openssl rand -base64 32` prints"
        )
    return secret
