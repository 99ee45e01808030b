"""What an AMD GPU needs of Linux: a kernel and firmware that work, groups, and lockable memory."""

import grp
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dsv41_stream.common.sizes import format_size
from dsv41_stream.expert_store.memory import PAGE, allocate
from dsv41_stream.memory import host
from dsv41_stream.runtime.backends.gpu.device.pinning import (
    ALLOW_IO_URING,
    RAISE_MEMLOCK,
    LongTermPin,
)

OLDEST_KERNEL = (6, 18, 4)  # that AMD names for Strix Halo
BROKEN_MES_FIRMWARE = 0x83  # the GPU's scheduler, as linux-firmware 20251125 has it
_CAP_IPC_LOCK = 14

Facts = dict[str, Any]


def facts(root: Path = Path("/")) -> Facts:
    card = host.amd_card(root)
    processor = re.search(r"^model name\s*: (.*)", host.read_text(root / "proc/cpuinfo"), re.M)
    firmware = host.read_text(card / "fw_version/mes_fw_version") if card else ""
    return {
        "kernel": platform.release(),
        "python": platform.python_version(),
        "processor": processor[1] if processor else platform.machine(),
        "cores": psutil.cpu_count(logical=False),
        "threads": psutil.cpu_count(),
        "amd_gpu": host.read_text(card / "device") if card else None,  # its PCI id
        "mes_firmware": firmware or None,
        "missing_groups": _missing_groups(root),
        "memlock_bytes": _memlock_bytes(root),
        "io_uring": _has_io_uring(),
    }


def _missing_groups(root: Path) -> list[str]:
    """The groups of the GPU's device files that this user cannot open."""
    groups = set()
    for node in (*root.glob("dev/kfd"), *root.glob("dev/dri/renderD*")):
        if not os.access(node, os.R_OK | os.W_OK):
            name = str(node.stat().st_gid)
            with suppress(KeyError):  # a container may not know the host's groups
                name = grp.getgrgid(int(name)).gr_name
            groups.add(name)
    return sorted(groups)


def _memlock_bytes(root: Path) -> int | None:
    """None where there is no limit, or the process may pass it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = re.search(r"^CapEff:\s*(\w+)", host.read_text(root / "proc/self/status"), re.M)
    exempt = capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    return None if exempt or limit == resource.RLIM_INFINITY else limit


def _has_io_uring() -> bool:
    pin = LongTermPin(allocate(PAGE, huge=False))
    pin.release()
    return ALLOW_IO_URING not in pin.remedies


def findings(system: Facts, memory_bytes: int) -> Iterator[tuple[str, str]]:
    """Problems, each with its fix."""
    if not system["amd_gpu"]:
        return
    if groups := ",".join(system["missing_groups"]):
        yield (
            "This user may not open the GPU's device files.",
            f'Run `sudo usermod -aG {groups} "$USER"` and log in again (Docker: `--group-add`).',
        )
    if system["amd_gpu"] != host.STRIX_HALO:
        return
    if tuple(map(int, re.findall(r"\d+", system["kernel"])[:3])) < OLDEST_KERNEL:
        yield (
            f"Under Linux {system['kernel']} this GPU faults or hangs in compute work, unless "
            "the distribution has added AMD's fixes.",
            f"Install Linux {'.'.join(map(str, OLDEST_KERNEL))} or later.",
        )
    if system["mes_firmware"] == f"{BROKEN_MES_FIRMWARE:#010x}":
        yield (
            f"The GPU's MES firmware is {BROKEN_MES_FIRMWARE:#x}, from linux-firmware 20251125, "
            "which breaks ROCm on this chip.",
            "Install a later linux-firmware, rebuild the initramfs, and reboot.",
        )
    memlock = system["memlock_bytes"]
    if memlock is not None and memlock < memory_bytes - host.desktop_reserve(memory_bytes):
        yield (
            f"RLIMIT_MEMLOCK is {format_size(memlock)}, so larger slots cannot be pinned.",
            RAISE_MEMLOCK,
        )
    if not system["io_uring"]:
        yield "io_uring is forbidden, so the slots cannot be pinned.", ALLOW_IO_URING


def describe(system: Facts) -> Iterator[str]:
    yield f"{'processor':<18}{system['processor']}, {system['cores']} cores"
    yield f"{'Linux':<18}{system['kernel']}"
    if system["amd_gpu"]:
        memlock = system["memlock_bytes"]
        yield f"{'MES firmware':<18}{system['mes_firmware'] or 'unknown'}"
        yield f"{'missing groups':<18}{', '.join(system['missing_groups']) or 'none'}"
        yield f"{'RLIMIT_MEMLOCK':<18}{'unlimited' if memlock is None else format_size(memlock)}"
