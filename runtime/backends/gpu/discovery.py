"""Finds the GPU. Imports torch only if there is a device node."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.expert_store.readers import FileReader
from dsv41_stream.runtime.backends.base import Announce, Backend, Spaces

from .device.graphs import DEFAULT_GRAPH_BUDGET, GraphBudget
from .targets import INTERPRETER, Target

if TYPE_CHECKING:
    from .device.base import Device

DEVICE_NODES = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")  # ROCm, CUDA, and either under WSL
# Set to 1, it stops an idle ROCm from spinning a core. That changes how all of the process's GPU
# work is waited for, so the command sets it and the library does not.
BLOCKING_WAITS = "DSV41_BLOCKING_WAITS"
_INSTALL = "Install a ROCm or CUDA build of torch, which brings Triton (see docs/start.md)."


class Unusable(StreamError):
    """There is a GPU, but the backend cannot be trusted or started on it."""


class Found(NamedTuple):
    """A GPU that has been found, but not yet opened."""

    name: str
    target: Target
    shares_memory: bool
    open: Callable[[Target], Device]

    def backend(
        self,
        spaces: Spaces,
        reader: FileReader,
        announce: Announce | None = None,
        graph_budget: GraphBudget = DEFAULT_GRAPH_BUDGET,
    ) -> Backend:
        from .backend import TritonBackend

        device = self.open(self.target)
        device.announce = announce
        backend = TritonBackend(spaces, reader, device, graph_budget)
        backend.slot_memory = "device" if backend.slots.host is None else "host"
        backend.notes = backend.slots.notes
        return backend


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def has_device_node() -> bool:
    return any(map(os.path.exists, DEVICE_NODES))


def require_triton() -> None:
    for package in ("torch", "triton"):
        if not importlib.util.find_spec(package):
            raise InputError(f"The triton backend needs {package}. {_INSTALL}")


def _torch_is_for_cpus() -> bool:
    return any(d.version.endswith("+cpu") for d in importlib.metadata.distributions(name="torch"))


def find() -> Found:
    """The device, with its shipped tiles. Raises InputError where there is none to use."""
    if not interpreting() and not has_device_node():
        raise InputError(
            f"The triton backend needs a GPU, and there is no {' or '.join(DEVICE_NODES[:2])}. "
            "Load the GPU's driver or pass the device into the container, or use the cpu backend."
        )
    require_triton()
    if not interpreting() and _torch_is_for_cpus():  # no need to pay for its import
        raise InputError(f"This torch is a CPU build, which sees no GPU. {_INSTALL}")
    try:
        return _find_interpreter() if interpreting() else _find_gpu()
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"torch or Triton did not start ({error}). {_INSTALL}") from error


def _find_interpreter() -> Found:
    from .device.base import Interpreter

    return Found("Triton's interpreter", INTERPRETER, True, Interpreter)


def _find_gpu() -> Found:
    import torch
    import triton

    from .device.driver import Gpu, ask_for_blocking_waits, loaded_runtime

    if not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} sees no GPU. {_INSTALL} On AMD, also join the groups "
            "render and video."
        )
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if version < (3, 6) or version == (3, 7):
        raise InputError(
            f"The triton backend needs Triton 3.6 or 3.8 and later, not {triton.__version__} "
            f"(3.7 miscompiles some loops). {_INSTALL}"
        )
    amd = torch.version.hip is not None
    if amd and os.environ.get(BLOCKING_WAITS) == "1":
        ask_for_blocking_waits(loaded_runtime(amd))
    if torch.cuda.current_device():  # every thread that we meet starts on the first device
        raise InputError(
            "The triton backend runs on the first visible GPU. Choose it with "
            "CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, in place of torch.cuda.set_device."
        )
    gpu = torch.cuda.get_device_properties(0)
    target = Target.named(gpu.gcnArchName.split(":")[0] if amd else f"sm_{gpu.major}{gpu.minor}")
    shares_memory = bool(gpu.is_integrated) or target.arch.startswith("gfx115")
    opener = partial(Gpu, shares_memory=shares_memory, library=loaded_runtime(amd))
    return Found(gpu.name, target, shares_memory, opener)
