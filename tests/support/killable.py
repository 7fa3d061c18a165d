"""A gateway with fake stages in a process of its own, which a test can kill."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from quadtone.client import Client

PROGRAM = """
import json, sys
from support.serving import LocalService
with LocalService(**json.loads(sys.argv[1])) as service:
    print(service.address, flush=True)
    sys.stdin.read()
"""


@contextmanager
def killed_afterwards(**settings):
    """Yield a client of a new server, which gets SIGKILL at the end of the block."""
    folders = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, "-c", PROGRAM, json.dumps(settings, default=str)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, "the server did not start"
            with Client(address) as client:
                yield client
        finally:
            process.kill()
