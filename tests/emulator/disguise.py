"""Patches torch and the backend so that they see a Strix Halo. Triton runs unchanged."""

import importlib
import os
from ctypes import c_void_p
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from wrapt import register_post_import_hook

from . import library

STARTUP = Path(__file__).resolve().parent / "startup"
PROPERTIES = SimpleNamespace(name="Emulator", gcnArchName="gfx1151:xnack-", is_integrated=1)


def environment(findings):
    """The variables of an emulated process. Faults are also written to the file `findings`."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "TRITON_LIBHIP_PATH": str(library.build()),
        "EMULATOR_FINDINGS": str(findings),
        "DSV41_CHECK_SECONDS": os.environ.get("DSV41_CHECK_SECONDS", "3600"),
    }


def _disguise_torch(patch, torch):
    from . import hip

    hip.load()  # as a ROCm build does
    patch(torch.version, "hip", "7.1")
    patch(torch.cuda, "is_available", lambda: True)
    patch(torch.cuda, "current_device", lambda: 0)
    patch(torch.cuda, "get_device_properties", lambda index: PROPERTIES)


def _disguise_discovery(patch, discovery):
    patch(discovery, "DEVICE_NODES", (os.devnull,))
    patch(discovery, "_torch_is_for_cpus", lambda: False)


def _disguise_driver(patch, driver):
    from . import hip

    def read_speed(device, address, size, passes=1):
        """Made up, since a clock would only time the emulator. A cache serves later passes."""
        return 6e9 if passes > 1 and hip.load().is_cached(c_void_p(address)) else 1e9

    patch(driver.Gpu, "read_speed", read_speed)
    patch(driver.Gpu, "used_bytes", lambda device: hip.counter("driver_kib") << 10)


DISGUISES = {
    "torch": _disguise_torch,
    "dsv41_stream.runtime.backends.gpu.discovery": _disguise_discovery,
    "dsv41_stream.runtime.backends.gpu.device.driver": _disguise_driver,
}


def on_import():
    """Patches each module when it is imported, so a process that needs no torch loads none."""
    for name, disguise in DISGUISES.items():
        register_post_import_hook(partial(disguise, setattr), name)


def for_test(monkeypatch, findings):
    """Patches the modules now, until `monkeypatch` is undone."""
    for name, value in environment(findings).items():
        monkeypatch.setenv(name, value)
    for name, disguise in DISGUISES.items():
        disguise(monkeypatch.setattr, importlib.import_module(name))
