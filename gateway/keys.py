"""Named API keys, from a file that holds only their hashes."""

import hashlib
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from ..api.config import ConfigError
from ..api.config_file import LARGEST_FILE
from ..api.logs import one_line
from ..api.model_options import AnyCase, ModelOptions, Repeatable
from ..api.text import read_text
from ..api.yaml_text import read_yaml

log = logging.getLogger(__name__)

FORMAT_VERSION = "1"
MOST_VALUES = 200_000  # more than a file of the largest size holds without aliases
NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class Caller:
    """Whom a transport has authenticated, and what they may do. Jobs are stored under the name."""

    name: str = "default"  # of the single token's holder, and of everyone if there is no token
    admin: bool = False
    max_queued: int | None = None  # the limit on their requests and jobs that have not ended
    priority: str = "high"  # the highest that they may ask for
    loras: frozenset[str] | None = None  # the shared adapters that they may use. None means all
    models: frozenset[str] | None = None  # the models that they may use, by name. None means all
    share: float | None = None  # of each of the server's limits. None means the default share
    add_loras: bool | None = None  # as the keys file gives it. See `may_add_loras`

    @property
    def may_add_loras(self) -> bool:
        """Whether they may add adapters of their own. By default, a list of adapters forbids it."""
        if self.add_loras is None:
            return self.loras is None
        return self.add_loras

    def may_use(self, model_name: str) -> bool:
        return self.models is None or model_name in self.models

    def sees(self, lora: str) -> bool:
        return self.loras is None or lora in self.loras


def _parse_sha256(value: object) -> str:
    """Return a hash's digits. The file name that `sha256sum` prints after them is dropped."""
    match = re.fullmatch(r"([0-9a-f]{64})(\s.*)?", str(value).strip().lower())
    if match is None:
        raise ValueError("should be the key's SHA-256, in 64 hexadecimal digits")
    return match[1]


class _Key(BaseModel):
    """One entry of the keys file."""

    model_config = ModelOptions.model_config

    sha256: Annotated[str, BeforeValidator(_parse_sha256)]
    role: Annotated[Literal["user", "admin"], AnyCase] = "user"
    max_queued: Annotated[int, Field(ge=1)] | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    priority: Annotated[Literal["high", "normal", "low"] | None, AnyCase] = None
    loras: Repeatable = ()
    add_loras: bool | None = None
    models: Repeatable = ()

    def caller(self, name: str) -> Caller:
        is_admin = self.role == "admin"
        if self.priority is not None:
            priority = self.priority
        elif is_admin:
            priority = "high"
        else:
            priority = "normal"
        loras = self._allowed("loras")
        models = self._allowed("models")
        return Caller(
            name, is_admin, self.max_queued, priority, loras, models, self.share, self.add_loras
        )

    def _allowed(self, field: str) -> frozenset[str] | None:
        """Return the names in a list. An empty list allows none, and no list (None) allows all."""
        if field not in self.model_fields_set:
            return None
        return frozenset(getattr(self, field))


class _KeysFile(BaseModel):
    model_config = ModelOptions.model_config

    keys: dict[str, _Key]


def read_keys(path: Path) -> dict[str, Caller]:
    """Return the file's callers by the hashes of their keys, or raise ConfigError.

    No error quotes a value, because that might be a key that was pasted in place of its hash.
    """
    try:
        keys = _parse_keys(read_text(path, LARGEST_FILE))
        return _callers_by_hash(keys)
    except (OSError, ValueError) as error:
        if isinstance(error, ValidationError):
            cause = _explain(error.errors()[0])
        else:
            cause = str(getattr(error, "strerror", error))
        raise ConfigError(f"cannot read the keys in {path}: {one_line(cause, 300)}") from None


def _parse_keys(text: str) -> dict[str, _Key]:
    values = read_yaml(text, MOST_VALUES)
    if not isinstance(values, dict):
        raise ValueError("it should hold `keys:`, and under that a name for each key")
    version = values.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format version {version}; upgrade Quadtone to read it")
    # Deleting the last key leaves `keys:` with nothing under it.
    if "keys" in values and values["keys"] is None:
        values["keys"] = {}
    return _KeysFile.model_validate(values).keys


def _callers_by_hash(keys: dict[str, _Key]) -> dict[str, Caller]:
    callers: dict[str, Caller] = {}
    for name, key in keys.items():
        if not NAME.fullmatch(name):
            raise ValueError(
                f"the name '{name:.20}' should have up to 64 letters, digits and . @ _ -"
            )
        if name == Caller.name:
            raise ValueError(
                f"the name '{name}' is the single token's, whose jobs this key would see"
            )
        if key.sha256 in callers:
            raise ValueError(f"{callers[key.sha256].name} and {name} have the same key")
        callers[key.sha256] = key.caller(name)
    return callers


def _explain(error: ErrorDetails) -> str:
    """Reword one of pydantic's errors, without the value that it is about."""
    place = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        known = ", ".join(_Key.model_fields)
        return f"{place} is not known here; under `keys:`, each name has {known}"
    if error["type"] == "missing":
        return f"{place} is missing"
    if error["type"] == "model_type":
        return f"{place} should hold a `sha256:` line"
    message = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{place} {message}"


class Keys:
    """The keys in a file, which is read again whenever it changes.

    While the file cannot be read, the keys stay as they were, and `fault` says why.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._callers: dict[str, Caller] = {}  # by the hash of the key
        self.shares: dict[str, float | None] = {}  # of every key, by name, as last read
        self._fault: str | None = None
        self._stamp: tuple[int, ...] | None = None  # of the file as last read. None forces a read
        self._refresh()

    @property
    def fault(self) -> str | None:
        self._refresh()
        return self._fault

    def find(self, key: str) -> Caller | None:
        """Return the caller whom a key belongs to, if any."""
        self._refresh()
        if not key:
            return None
        # A hash that was taken of a file, or through `echo`, includes the end of the line.
        for line_end in ("", "\n", "\r\n"):
            digest = hashlib.sha256((key + line_end).encode(errors="replace")).hexdigest()
            if digest in self._callers:
                return self._callers[digest]
        return None

    def _refresh(self) -> None:
        stamp = _stamp_of(self._path)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            self._callers = read_keys(self._path)
        except ConfigError as error:
            self._on_read_error(error)
            return
        self.shares = {caller.name: caller.share for caller in self._callers.values()}
        self._fault = None
        log.info("%d keys in %s", len(self._callers), self._path)

    def _on_read_error(self, error: ConfigError) -> None:
        # An OSError may pass with no change to the file, as when a busy process has run out of
        # descriptors. The file may revoke a key, so the next call must try again.
        if isinstance(error.__context__, OSError):
            self._stamp = None
        fault = f"{error}. No change to it has taken effect"
        if fault != self._fault:
            log.error("%s", fault)
        self._fault = fault


def _stamp_of(path: Path) -> tuple[int, ...]:
    """Return a value that changes whenever the file is written, replaced or deleted."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
