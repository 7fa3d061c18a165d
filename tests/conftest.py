import functools
import logging
import os
import tempfile
from pathlib import Path

import pytest

# Compiled code would otherwise go into the user's own cache.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/quadtone-tests-{os.getuid()}")
# On some processors, importing bitsandbytes asks the hub for a kernel. This is no kernel.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={Path(__file__).parent}/absent"


@pytest.fixture(scope="session")
def reference_data():
    """Files that other projects made, which the repository does not carry."""
    folder = os.environ.get("QUADTONE_REFERENCE_DATA")
    if not folder:
        pytest.skip("QUADTONE_REFERENCE_DATA is not set")
    return Path(folder)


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


@pytest.fixture(scope="session")
def cluster():
    """One private Ray for all tests, started as the commands start theirs."""
    from quadtone.cluster.runtime import private_ray

    with private_ray(cpus=4):
        yield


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
    """Gives, by its name in support/catalog.py, a pipeline folder that diffusers saved and that was then moved."""
    from support.catalog import save_and_move

    return functools.cache(lambda name: save_and_move(name, tmp_path_factory.mktemp(name)))
