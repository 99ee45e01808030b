"""Describes the backend to the memory planner. Imports torch only where there is a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Announce, Backend, BackendSpec, Spaces
from dsv41_stream.runtime.models.base import Network

from . import discovery
from .device.footprint import ALLOWANCE, Footprint, Meter
from .device.pinning import PINNED_BYTES
from .discovery import Found
from .targets import INTERPRETER, SCRATCH_BYTES

# Allowances, not measurements.
INTERPRETER_BYTES = 600 << 20
DRIVER_BYTES = 512 << 20  # of a discrete GPU's memory, for code and queues
_RESERVED_BYTES = SCRATCH_BYTES + (2 << 20)
_NAMED_KERNELS = 3  # in a notice
_PLAIN_KERNELS = (
    "The GPU's fastest kernels failed their check, so slower ones are in use. "
    "`dsv41-stream doctor` checks them again."
)


def _overhead(process: int) -> dict[str, int]:
    return {"process": process, "workspace": _RESERVED_BYTES, "staging": PINNED_BYTES}


def _with_footprint(spec: BackendSpec, footprint: Footprint) -> BackendSpec:
    overhead = _overhead(footprint.process_bytes)
    return spec._replace(overhead=overhead, graph_bytes=footprint.graphs.per_layer)


def backend_spec(
    required: bool, announce: Announce | None = None, slot_memory: str = "auto"
) -> BackendSpec | None:
    """The spec of this machine's GPU. None if it has none, unless the backend is `required`."""
    if not required and (discovery.interpreting() or not discovery.has_device_node()):
        return None
    meter = Meter()
    try:
        with meter.counting():
            found = discovery.find()
    except StreamError as error:
        if required:
            raise
        raise discovery.Unusable(str(error)) from error
    spec = BackendSpec(
        "triton",
        found.backend,
        _overhead(INTERPRETER_BYTES),
        device=found.name,
        shares_memory=found.shares_memory,
    )
    if found.target is INTERPRETER:  # which has no binaries to check
        return spec
    import torch

    spec = _with_footprint(spec, ALLOWANCE)
    if not found.shares_memory:  # an APU reports this wrongly
        with meter.counting():  # this starts the device
            free = torch.cuda.mem_get_info(0)[0] - DRIVER_BYTES - _RESERVED_BYTES
        spec = spec._replace(device_bytes=max(free, 0))
    return spec._replace(check=partial(_checked, spec, found, meter, announce, slot_memory))


def _checked(
    spec: BackendSpec,
    found: Found,
    meter: Meter,
    announce: Announce | None,
    slot_memory: str,
    networks: Sequence[Network],
) -> BackendSpec:
    """Runs the self-check, then replaces the allowances with what the runtime really takes."""
    from . import selfcheck
    from .workload import Workload

    load = Workload.of(networks)._replace(device_slots=slot_memory == "device")
    found = selfcheck.check(selfcheck.remembered(found), load, announce)
    notes = [] if found.target.intrinsics else [_PLAIN_KERNELS]
    if names := selfcheck.simplified(found.target, load):
        notes.append(_simplified_note(names))
    footprint = meter.footprint(partial(found.open, found.target), load.variants(found.target))
    opener = partial(found.backend, announce=announce, graph_budget=footprint.graphs)
    # The measurements may exceed the allowances, on which `dsv41-stream plan` accepted the budget.
    spec = _with_footprint(spec, footprint)._replace(graphs_give_way=True)
    return spec._replace(open=opener, notes=tuple(notes))


def _simplified_note(names: Sequence[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:_NAMED_KERNELS])
    if len(names) > _NAMED_KERNELS:
        listed += f" and {len(names) - _NAMED_KERNELS} more"
    return (
        f"These GPU kernels failed their check, and run in a slower form that passed: {listed}. "
        "`dsv41-stream doctor` checks them again."
    )


def strix_halo_spec() -> BackendSpec:
    """A Strix Halo's spec, for making its memory plan on another machine."""

    def cannot_open(spaces: Spaces, reader: FileReader) -> Backend:
        raise StreamError("This plan is for another machine.")

    spec = BackendSpec("triton", cannot_open, {}, device="Strix Halo", shares_memory=True)
    return _with_footprint(spec, ALLOWANCE)
