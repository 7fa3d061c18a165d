"""Chooses the folder in which `quadtone serve` keeps jobs and added adapters, and checks it."""

import socket
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from ..api.catalog import ServedModel
from ..api.config import Config, ConfigError
from ..api.errors import DiskFull
from .jobs.store import JobStore
from .loras.index import LoraIndex

ADVICE = "Give another folder with --state-dir, or serve without one with --no-keep-state"


def default_state_dir(port: int) -> Path:
    """Return the user's folder for a port. It has the host's name, as hosts may share a home."""
    return platformdirs.user_state_path("quadtone") / socket.gethostname() / str(port)


def with_default_state_dir(config: Config) -> Config:
    """Give a config the default folder, unless it has its own or is to keep nothing."""
    if config.state_dir is not None or config.keep_state is False or config.port == 0:
        return config
    return config.model_copy(update={"state_dir": default_state_dir(config.port)})


def check_state_dir(config: Config) -> None:
    """Create the folder, or raise ConfigError if its jobs or adapters cannot be opened."""
    folder = config.state_dir
    if folder is None:
        return
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        JobStore(folder).close()
        LoraIndex().open(folder)
    except OSError as error:
        raise ConfigError(f"cannot keep jobs in {folder}: {error.strerror}. {ADVICE}") from None
    except ConfigError as error:
        raise ConfigError(f"{error}. {ADVICE}") from None


def prepare_loras(config: Config, models: Sequence[ServedModel]) -> None:
    """Decide which stored adapters these models get, and raise ConfigError if a name is taken.

    The default folder serves whichever model next uses its port, so there a model's adapters wait
    for its weights. In a folder that the operator chose, they pass to its successor.
    """
    if config.state_dir is None:
        return
    index = LoraIndex()
    index.open(config.state_dir)
    try:
        index.set_follows_weights(config.state_dir == default_state_dir(config.port))
    except DiskFull as error:
        raise ConfigError(f"cannot write to {index.folder}: {error}. {ADVICE}") from None
    index.check_models(models)
