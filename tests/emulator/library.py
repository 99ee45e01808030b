"""Compiles `machine/` into a library that passes for HIP's, and keeps it in Triton's cache."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "machine"
FLAGS = (
    *("-O3", "-march=native", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-fno-semantic-interposition"),
    *("-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),  # exact, yet free to vectorize
    "-D__HIP_PLATFORM_AMD__",
)


@cache
def build():
    """The library's path."""
    native = subprocess.check_output(["gcc", "-march=native", "-Q", "--help=target"])
    flags = [*FLAGS, "-mprefer-vector-width=512"] if b"-mprefer-vector-width" in native else FLAGS
    digest = hashlib.sha256(native + " ".join(flags).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    triton_cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
    folder = triton_cache.absolute() / f"emulator-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libamdhip64.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(flags, folder / "unfinished")
            (folder / "unfinished").rename(library)
    return library


def _compile(flags, output):
    triton = Path(importlib.util.find_spec("triton").origin).parent
    headers = triton / "backends" / "amd" / "include"
    sources = sorted(SOURCES.glob("*.c"))
    subprocess.run(["gcc", *flags, "-isystem", headers, *sources, "-lm", "-o", output], check=True)
