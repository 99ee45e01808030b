"""Chooses a backend without importing more than that one needs."""

import importlib.util

from dsv41_stream.expert_store.errors import InputError
from dsv41_stream.expert_store.readers import Reader

from .base import Backend, Offer, Spaces

BACKENDS = ("auto", "triton", "cpu", "reference")
_TORCH_BYTES = 280 << 20
_REFERENCE_SCRATCH = 256 << 20
_NO_KERNELS = (
    "The fast cpu backend is missing, because no C compiler worked during the install. Install "
    "gcc and Python's headers (Debian: build-essential python3-dev), then install again."
)
_NO_TORCH = "The reference backend needs torch: pip install torch"


def choose_backend(name: str, threads: int) -> Offer:
    notes: tuple[str, ...] = ()
    if name in ("auto", "triton"):
        from .gpu.offer import Unusable, offer

        try:
            if gpu := offer(required=name == "triton"):
                return gpu
        except Unusable as error:
            if name == "triton":
                raise
            notes = (f"Running on the CPU. {error}",)
    if name != "reference":
        if importlib.util.find_spec(f"{__name__}._kernels"):
            from . import cpu

            return cpu.offer(threads)._replace(notes=notes)
        if name == "cpu":
            raise InputError(_NO_KERNELS)
        notes = (*notes, f"Running on the slow reference backend. {_NO_KERNELS}")
    if not importlib.util.find_spec("torch"):
        raise InputError(_NO_TORCH if name == "reference" else f"{_NO_KERNELS} {_NO_TORCH}")
    overhead = {"process": _TORCH_BYTES, "workspace": _REFERENCE_SCRATCH}
    return Offer("reference", _open_reference, overhead, notes=notes)


def _open_reference(spaces: Spaces, reader: Reader) -> Backend:
    from .reference import ReferenceBackend

    return ReferenceBackend(spaces, reader)
