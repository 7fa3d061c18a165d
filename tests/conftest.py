import atexit
import functools
import gc
import logging
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from quadtone.workers.imports import long_lived_imports
from support.clouds import CLOUD_PREFIXES, variables_for

# Compiled code would otherwise go into the user's own cache.
os.environ.setdefault(
    "TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/quadtone-tests-{os.getuid()}"
)
# The servers that tests start would otherwise keep their jobs in the user's own state folder.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="quadtone-tests-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
# On some processors, importing bitsandbytes asks the hub for a kernel. This is no kernel.
os.environ["LOCAL_KERNELS"] = (
    f"kernels-community/quantization-bitsandbytes={Path(__file__).parent}/absent"
)
# The servers that tests start would otherwise send their spans to the user's own collector.
for name in list(os.environ):
    if name.startswith("OTEL_"):
        del os.environ[name]
# obstore would otherwise use the user's own cloud account, or ask a metadata service for one.
for name in list(os.environ):
    if name.startswith(CLOUD_PREFIXES):
        del os.environ[name]
os.environ.update(variables_for("http://127.0.0.1:1"))
# A shell's background job starts with Ctrl-C ignored, and the commands that tests interrupt would
# inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Models and traced graphs are made of many objects, and the default of 700 scans them too often.
gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with long_lived_imports():
        return (yield)


@pytest.fixture(scope="session")
def reference_data():
    """Files that other projects made, which the repository does not carry."""
    folder = os.environ.get("QUADTONE_REFERENCE_DATA")
    if not folder:
        pytest.skip("QUADTONE_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def published_data(reference_data):
    """The folder with the configs, tokenizers and tensor names of published models."""
    folder = reference_data / "published" / "data"
    if not folder.is_dir():
        pytest.fail(f"QUADTONE_REFERENCE_DATA is set, but {folder} is missing")
    return folder


@pytest.fixture(scope="session")
def published(published_data, tmp_path_factory):
    """A function that returns a published pipeline's folder: `published(name, narrow=True)`.

    Each folder is built once, so a test must not change it.
    """
    from support.published import published_folder

    @functools.cache
    def build(name, *, narrow):
        return published_folder(
            published_data, name, tmp_path_factory.mktemp("published") / name, narrow
        )

    return build


@pytest.fixture(scope="session")
def rank_pool():
    """Four processes that run a function as the ranks of a group of 2 or 4."""
    from support.ranks import RankPool

    with RankPool() as pool:
        yield pool


@pytest.fixture(scope="session")
def tiny_flux(tmp_path_factory):
    """A FLUX pipeline folder with random weights, saved by diffusers and then moved."""
    from support.flux import save_tiny_flux

    root = tmp_path_factory.mktemp("flux")
    save_tiny_flux(root / "saved")
    return (root / "saved").rename(root / "moved")


@pytest.fixture
def hub(tiny_flux, tmp_path, monkeypatch):
    """A mock hub that holds acme/flux, and an empty cache."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    from support.hub import Hub

    server = Hub()
    server.repos["acme/flux"] = tiny_flux
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in (
        settings | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    ).items():
        monkeypatch.setattr(constants, name, value)
    # Retries do not wait.
    monkeypatch.setattr(
        _http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    )
    yield server
    server.stop()


@pytest.fixture(scope="session")
def cluster():
    """One private Ray for all tests, started as the commands start theirs."""
    from quadtone.cluster.runtime import private_ray

    with private_ray(cpus=4):
        yield


@pytest.fixture
def collector():
    """An OTLP receiver, to which no variable points yet."""
    from support.collector import http_collector

    with http_collector() as collector:
        yield collector


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """Keep the garbage collector away from the imports and caches that earlier files left.

    A full collection would otherwise come to take a second.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    """A test draws the same numbers whatever ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _undo_logging_setup():
    yield
    logger = logging.getLogger("quadtone")
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def family_folder(tiny, tiny_flux):
    """Gives the folder for a name in support/meshes.py."""
    return lambda name: tiny_flux if name == "flux" else tiny(name)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns a tiny pipeline's folder, by its name in support/catalog.py.

    diffusers saved the folder, which was then moved.
    """
    from support.catalog import save_and_move

    return functools.cache(lambda name: save_and_move(name, tmp_path_factory.mktemp(name)))
