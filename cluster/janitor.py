"""Outlives the command, however that ends, and removes what it left: `janitor.py VARIABLE FOLDER`.

It waits for a line on its standard input, or its end. Then it kills the processes whose VARIABLE is FOLDER.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil


def clean(variable: str, folder: str) -> None:
    # Again and again, because a process may start another just before it is killed.
    while found := [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(variable) == folder  # that of a zombie is empty
    ]:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.readline()
    clean(*sys.argv[1:])
