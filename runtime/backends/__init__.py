"""Chooses a backend without importing more than that one needs."""

import importlib.util
import mmap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.models.base import Network

from . import cpu
from .base import Announce, Backend, BackendSpec, Spaces
from .gpu.discovery import Unusable
from .gpu.spec import backend_spec

BACKENDS = ("auto", "triton", "cpu", "reference")
_TORCH_BYTES = 280 << 20
_REFERENCE_SCRATCH = 256 << 20
_NO_TORCH = "The reference backend needs torch: pip install torch"


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def choose_backend(
    name: str, threads: int, announce: Announce | None = None, slot_memory: str = "auto"
) -> BackendSpec:
    """`slot_memory` is the user's option, which a GPU's self-check follows."""
    if name not in ("auto", "triton"):
        return _on_host(name, threads)
    before = _resident_bytes()

    def fall_back(error: Unusable) -> BackendSpec:
        if name == "triton":
            raise error
        spec = _on_host(name, threads)
        overhead = Counter(spec.overhead) + Counter(process=_resident_bytes() - before)  # torch
        return spec._replace(overhead=overhead, notes=(f"Running on the CPU. {error}", *spec.notes))

    try:
        spec = backend_spec(name == "triton", announce, slot_memory) or _on_host(name, threads)
    except Unusable as error:
        return fall_back(error)
    check = spec.check
    if not check:
        return spec

    def check_or_fall_back(networks: Sequence[Network]) -> BackendSpec:
        try:
            return check(networks)
        except Unusable as error:
            return fall_back(error)

    return spec._replace(check=check_or_fall_back)


def _on_host(name: str, threads: int) -> BackendSpec:
    if name != "reference":
        return cpu.backend_spec(threads)
    if not importlib.util.find_spec("torch"):
        raise InputError(_NO_TORCH)
    overhead = {"process": _TORCH_BYTES, "workspace": _REFERENCE_SCRATCH}
    return BackendSpec("reference", _open_reference, overhead)


def _open_reference(spaces: Spaces, reader: FileReader) -> Backend:
    from .reference import ReferenceBackend

    return ReferenceBackend(spaces, reader)
