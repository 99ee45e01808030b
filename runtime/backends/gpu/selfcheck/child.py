"""The self-check's child process. `process.py` starts it and reads its messages."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection

from dsv41_stream.errors import BudgetError, StreamError
from dsv41_stream.runtime.backends.gpu import discovery
from dsv41_stream.runtime.backends.gpu.device.driver import COMPILERS
from dsv41_stream.runtime.backends.gpu.launch import compile_for
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.workload import Unit

from .process import COMPILING
from .unit_check import fault_of


def _compile(parent: Connection, target: Target, units: Sequence[Unit]) -> None:
    """Fills Triton's disk cache. An error is left for the launch, which names the kernel."""
    variants = dict.fromkeys(variant for unit in units for variant in unit.variants)
    parent.send(COMPILING)
    with ThreadPoolExecutor(min(COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        for _ in as_completed(pool.submit(compile_for, target, variant) for variant in variants):
            parent.send(COMPILING)


def main(parent: Connection) -> None:
    """Tests the units that the parent asks for, and stops at the first failure.

    It sends None to ask for work, a string for each thing that it starts, the number of units that
    have passed, and a `Failure`'s fields if one fails.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ROCm would dump the GPU's memory too
    parent.send(None)
    load, target, wanted, compile_ahead = parent.recv()
    found = discovery.find()._replace(target=target)
    every_unit = load.units(target)
    units = [every_unit[index] for index in wanted]
    if compile_ahead:
        _compile(parent, target, units)
    for passed, unit in enumerate(units):
        parent.send(passed)
        parent.send(f"the kernel `{unit.name}`")
        try:
            fault = fault_of(unit, found.backend)
        except (BudgetError, OSError) as error:
            parent.send((f"the kernels could not be checked: {error}", False))
            return
        except StreamError as error:
            fault = str(error)
        if fault:
            parent.send((f"the kernel `{unit.name}` failed its check: {fault}", True))
            return


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
