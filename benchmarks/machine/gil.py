"""Counts how often the calling thread really releases the GIL, whoever's code does it."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")


def preload():
    """Starts this program again with the counter in place, unless it is. Returns only then."""
    if hasattr(ctypes.PyDLL(None), "gil_releases"):
        return
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "gil.so")
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, SOURCE], check=True)
        environment = os.environ | {"LD_PRELOAD": str(library)}
        sys.exit(
            subprocess.run(sys.orig_argv, executable=sys.executable, env=environment).returncode
        )


def counter():
    """A function that gives this thread's releases so far. Calling it releases nothing."""
    process = ctypes.PyDLL(None)
    process.gil_watch_next()
    time.sleep(0)  # the next condition to be signalled is the GIL's
    process.gil_releases.restype = ctypes.c_long
    return process.gil_releases
