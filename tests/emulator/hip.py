"""Python's side of `machine/hip*.c`: it decodes binaries for it, and reports its faults."""

import ctypes
import os
import struct
import sys
import traceback
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint8, c_uint32, c_void_p
from functools import cache
from typing import NamedTuple

from .operands import CONSTANTS, UnsupportedError
from .structures import Kernel


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", POINTER(Kernel)),
        ("grid", c_uint32 * 3),
        ("threads", c_uint32),
        ("lds_bytes", c_uint32),
        ("arguments", c_uint8 * 4096),
    )


class Recorded(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    arguments: tuple[int, ...]  # as signed integers; Triton appends two of its own
    captured: bool


binaries = {}  # by their kernels' addresses


@cache
def load():
    library = ctypes.CDLL(os.environ["TRITON_LIBHIP_PATH"])
    (c_uint32 * len(CONSTANTS)).in_dll(library, "constants")[:] = CONSTANTS
    c_int.in_dll(library, "ulps").value = int(os.environ.get("EMULATOR_ULPS", "0"))
    set_hook(library, "on_load", _on_load)
    set_hook(library, "on_fault", _on_fault)
    set_hook(library, "on_refusal", _on_refusal)
    set_hook(library, "holds_gil", ctypes.pythonapi.PyGILState_Check)
    return library


def counter(name):
    """One of the integers that `machine/hip.h` lists."""
    return c_int.in_dll(load(), name).value


@contextmanager
def counting(*names):
    """A dict that is filled, as the block ends, with how much each counter grew in it."""
    before = {name: counter(name) for name in names}
    grown = {}
    yield grown
    grown.update({name: counter(name) - before[name] for name in names})


@contextmanager
def recording():
    """A list that each launch is added to, unless it is a graph's replay."""
    launches = []

    @CFUNCTYPE(None, POINTER(Launch), c_int)
    def record(pointer, captured):
        launch = pointer.contents
        kernel = launch.kernel.contents
        packed = bytes(launch.arguments)
        values = []
        for i in range(kernel.argument_count):
            start = kernel.argument_offsets[i]
            end = start + kernel.argument_sizes[i]
            values.append(int.from_bytes(packed[start:end], "little", signed=True))
        name = kernel.name.decode()
        launches.append(Recorded(name, tuple(launch.grid), tuple(values), bool(captured)))

    set_hook(load(), "on_launch", record)
    try:
        yield launches
    finally:
        set_hook(load(), "on_launch", None)


def set_hook(library, name, function):
    c_void_p.in_dll(library, name).value = ctypes.cast(function, c_void_p).value


def _report(finding):
    print(f"emulator: {finding}", file=sys.stderr, flush=True)
    with open(os.environ["EMULATOR_FINDINGS"], "a") as findings:
        print(finding, file=findings)


@cache
def _decode(image):
    from .binary import Binary  # its tables take a while to import

    binary = Binary(image, load())
    address = ctypes.addressof(binary.kernel)
    binaries[address] = binary
    return address


@CFUNCTYPE(c_void_p, c_void_p)
def _on_load(address):
    # HIP is not told an ELF file's size. The table of sections comes last.
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", ctypes.string_at(address, 64), 40)
    try:
        return _decode(ctypes.string_at(address, table + entry_bytes * count))
    except UnsupportedError as error:
        _report(error)
    except Exception as error:  # it cannot be raised through C
        traceback.print_exc()
        _report(f"a binary could not be read: {error!r}")
    return None


@CFUNCTYPE(None, c_void_p, c_uint32, c_char_p)
def _on_fault(kernel, address, what):
    _report(f"{binaries[kernel].describe(address)}: {what.decode()}")


@CFUNCTYPE(None, c_char_p)
def _on_refusal(what):
    _report(what.decode())
