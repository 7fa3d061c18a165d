"""LiteLLM itself, from the environment that .ci/run installs it in, calls a gateway.

Part of LiteLLM is native code, which no patch of Python's sockets would restrain. So it and the
gateway run in a network namespace that has only loopback.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.namespace import IN_NAMESPACE, can_make_namespace

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]
LITELLM_PYTHON = TESTS.parent / "build" / "litellm" / "bin" / "python"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder with what LiteLLM got, and with what gRPC gives for the same requests."""
    if not LITELLM_PYTHON.exists():
        pytest.skip("LiteLLM is not installed in build/litellm")
    if not can_make_namespace():
        pytest.skip("this user may not make network namespaces")
    folder = tmp_path_factory.mktemp("litellm")
    command = [sys.executable, "-m", "support.litellm_gateway", LITELLM_PYTHON, folder]
    done = subprocess.run(
        [*IN_NAMESPACE, *command], cwd=TESTS, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.parametrize("name", ["generated.png", "edited.png", "video.mp4"])
def test_litellm_gets_grpcs_results(results, name):
    assert (results / name).read_bytes() == (results / f"expected-{name}").read_bytes()


def test_litellms_health_checks_pass_for_the_models_that_are_served(results):
    errors = json.loads((results / "health.json").read_text())
    assert "'absent' is not served here" in errors.pop("absent image_generation")
    assert list(errors.values()) == [None, None, None]
