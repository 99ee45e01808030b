"""How many instructions a launch would execute, from a sample of its workgroups."""

import ctypes
import math
import random
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np

from . import hip

MOST_GROUPS = 256
ENOUGH_STEPS = 200_000


class Counts(NamedTuple):
    """The mean of a workgroup, over all its waves. Each instruction has 32 lanes."""

    vector: float
    matrix: float


def count(launch_one, least_groups=2):
    """Counts the kernel that `launch_one()` launches, in a dry run that stores nothing."""
    launch = _caught(launch_one)
    binary = hip.binaries[ctypes.addressof(launch.kernel.contents)]
    rehearse = hip.load().rehearse
    rehearse.restype = ctypes.c_bool
    runs = np.zeros(binary.kernel.step_count, np.uint64)
    groups = math.prod(launch.grid)
    sampled = 0
    for group in random.Random(0).sample(range(groups), min(groups, MOST_GROUPS)):
        if not rehearse(ctypes.byref(launch), group, c_void_p(runs.ctypes.data)):
            raise RuntimeError(f"The emulator stopped {binary.name}.")
        sampled += 1
        if sampled >= least_groups and runs.sum() > ENOUGH_STEPS:
            break
    vector_steps, matrix_steps = _steps_by_unit(binary)
    return Counts(runs[vector_steps].sum() / sampled, runs[matrix_steps].sum() / sampled)


def _caught(launch_one):
    launches = []

    @CFUNCTYPE(None, POINTER(hip.Launch), c_int)
    def catch(pointer, captured):
        launches.append(hip.Launch.from_buffer_copy(pointer.contents))

    hip.set_hook(hip.load(), "on_launch", catch)
    try:
        launch_one()
    finally:
        hip.set_hook(hip.load(), "on_launch", None)
    [launch] = launches
    return launch


@cache
def _steps_by_unit(binary):
    vector_steps = []
    matrix_steps = []
    for address, step in binary.first_steps.items():
        encoded = binary.instruction(address)
        if "WMMA" in encoded.name:
            matrix_steps.append(step)
        elif encoded.format.name.startswith("VOP"):
            vector_steps.append(step)
    return vector_steps, matrix_steps
