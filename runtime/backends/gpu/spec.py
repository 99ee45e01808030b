"""The backend as the planner sees it. Imports torch only where there is a GPU."""

from __future__ import annotations

from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.backends.base import Announce, BackendSpec

from . import discovery
from .targets import INTERPRETER, SCRATCH_BYTES

# Allowances, not measurements: torch, the vendor's runtime and the compiler; code and graphs.
PROCESS_BYTES, INTERPRETER_BYTES, DRIVER_BYTES = 2 << 30, 600 << 20, 512 << 20
_OWN_WORK_BYTES = SCRATCH_BYTES + (2 << 20)


def backend_spec(required: bool, announce: Announce | None = None) -> BackendSpec | None:
    if not required and (discovery.interpreting() or not discovery.has_device_node()):
        return None
    try:
        found = discovery.find()
    except StreamError as error:
        if required:
            raise
        raise discovery.Unusable(str(error)) from error
    from .transfers import PINNED_BYTES

    overhead = {"process": INTERPRETER_BYTES, "workspace": _OWN_WORK_BYTES, "staging": PINNED_BYTES}
    if found.target is INTERPRETER:
        return BackendSpec("triton", found.backend, overhead)
    import torch

    from .selfcheck import trusted

    checked, free = trusted(found, announce), None
    overhead["process"] = PROCESS_BYTES + DRIVER_BYTES
    if not found.shares_memory:  # an APU reports this wrongly
        free = max(torch.cuda.mem_get_info(0)[0] - DRIVER_BYTES - _OWN_WORK_BYTES, 0)
    notes = ("The GPU's integer dot products failed their check. Slower kernels are in use.",)
    return BackendSpec(
        "triton", checked.backend, overhead, free, notes * (not checked.target.intrinsics)
    )
