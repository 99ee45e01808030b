"""How much memory this process may still take, by the host's, its cgroups' and the GPU's limits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dsv41_stream.common.sizes import format_size
from dsv41_stream.errors import StreamError

GIB = 1 << 30
STRIX_HALO = "0x1586"  # the PCI id of its GPU
LEAST_CARVE_OUT = 512 << 20  # the least video memory that a Strix Halo's BIOS offers
_TTM_PAGE = 4096
GPU_MEMORY = "GPU memory"
GTT = "GTT limit"  # how much system memory AMD's driver lets the GPU use
GPU_LIMITS = (GPU_MEMORY, GTT)
FREE_THE_GPU = "Close other programs that use the GPU."
_CLOSE_PROGRAMS = "Close other programs."


@dataclass(frozen=True)
class Limit:
    """One ceiling on the memory, and what the user can do to raise it."""

    name: str
    bytes: int  # what this process may take beyond what it holds now
    remedy: str


@dataclass(frozen=True)
class Host:
    """A machine, as the planner sees it."""

    total: int  # installed memory, or a cgroup's share of it: what `80%` is a part of
    limits: tuple[Limit, ...]

    @property
    def binding(self) -> Limit:
        """The lowest limit."""
        return min(self.limits, key=lambda limit: limit.bytes)


def desktop_reserve(total: int) -> int:
    """The bytes that are left free for the desktop and the kernel's own caches."""
    return max(256 << 20, total // 24)


def probe(root: Path = Path("/"), *, gpu: bool) -> Host:
    """Read this machine's limits from `/proc` and `/sys`. With `gpu`, the GPU's counts too."""
    memory = _meminfo(root)
    total = memory["MemTotal"]
    card = amd_card(root)
    remedy = _CLOSE_PROGRAMS
    if card and _is_integrated(card):
        carve_out = _number(card / "mem_info_vram_total") or 0
        if carve_out > 4 * LEAST_CARVE_OUT:
            remedy = (
                f"The BIOS sets {format_size(carve_out)} aside as video memory: lower its UMA "
                "frame buffer size to 512 MB."
            )
    if remedy == _CLOSE_PROGRAMS and memory.get("CmaFree", 0) > total // 24:
        remedy = (
            f"{format_size(memory['CmaFree'])} is set aside for CMA and cannot be pinned: "
            "lower `cma=` on the kernel's command line, or close other programs."
        )
    limits = [
        Limit("available memory", max(0, _available(memory) - desktop_reserve(total)), remedy)
    ]
    for ceiling, limit in _cgroup_limits(root):
        if ceiling < memory["MemTotal"]:
            total = min(total, ceiling)
            limits.append(limit)
    if gpu and card:
        limits.append(_gpu_limit(root, card, memory["MemTotal"]))
    return Host(total, tuple(limits))


def of_size(size: int, *, gpu: bool = False) -> Host:
    """Describe another machine, whose system and desktop already use as much as the reserve.

    With `gpu`, it has an integrated one with the stock GTT limit.
    """
    free = max(0, size - 2 * desktop_reserve(size))
    limits = [Limit("available memory", free, "Use a machine with more memory.")]
    if gpu:
        limits.append(Limit(GTT, size // 2, _raise_gtt("ttm", size)))
    return Host(size, tuple(limits))


def evicted_ms(root: Path = Path("/")) -> int | None:
    """How long AMD's driver has kept this process's GPU work stopped; None if it does not say."""
    paths = root.glob(f"sys/class/kfd/kfd/proc/{os.getpid()}/stats_*/evicted_ms")
    return max((ms for path in paths if (ms := _number(path)) is not None), default=None)


def check_still_free(needed: int, root: Path = Path("/")) -> None:
    """Raise StreamError if `needed` more bytes are no longer free, before the machine runs out."""
    memory = _meminfo(root)
    free = _available(memory) - desktop_reserve(memory["MemTotal"]) // 4  # usage always drifts
    free = min([free, *(limit.bytes for _, limit in _cgroup_limits(root))])
    if needed > 0 and needed > free:
        raise StreamError(
            f"Another program has taken the memory: the engine needs {format_size(needed)} more, "
            f"and {format_size(max(free, 0))} is free. Close that program or lower the memory "
            "budget, then retry."
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    """None for a file that is absent or says `max`."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def _fields(path: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", read_text(path), re.MULTILINE)
    return {name: int(value) << (10 if unit else 0) for name, value, unit in lines}


def _meminfo(root: Path) -> dict[str, int]:
    memory = _fields(root / "proc/meminfo")
    if not {"MemTotal", "MemAvailable"} <= memory.keys():
        raise StreamError(f"{root / 'proc/meminfo'} cannot be read. Run on Linux, with /proc.")
    return memory


def _available(memory: dict[str, int]) -> int:
    return memory["MemAvailable"] - memory.get("CmaFree", 0)


def cgroup_folders(root: Path = Path("/")) -> Iterator[Path]:
    """This process's memory cgroups and their visible ancestors, the nearest first."""
    joined = {}  # the cgroup of this process in each hierarchy
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            joined["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        kind = fields[-3]
        options = fields[-1].split(",")
        if kind in joined and (kind == "cgroup2" or "memory" in options):
            top = fields[3]
            mount = root / fields[4].lstrip("/")
            inside = joined[kind].relative_to(top) if joined[kind].is_relative_to(top) else Path()
            yield from (mount / step for step in (inside, *inside.parents))


def _cgroup_limits(root: Path) -> Iterator[tuple[int, Limit]]:
    """Yield each cgroup's ceiling, and what is left under it. Page cache counts as free."""
    for folder in cgroup_folders(root):
        stat = _fields(folder / "memory.stat")
        if (usage := _number(folder / "memory.current")) is not None:
            ceilings = {name: _number(folder / name) for name in ("memory.max", "memory.high")}
            cached = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        else:
            usage = _number(folder / "memory.usage_in_bytes") or 0
            ceilings = {
                "memory.limit_in_bytes": _number(folder / "memory.limit_in_bytes"),
                "memory.stat": stat.get("hierarchical_memory_limit"),  # of hidden ancestors too
            }
            cached = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        found = {name: ceiling for name, ceiling in ceilings.items() if ceiling is not None}
        if found:
            name = min(found, key=found.__getitem__)
            remedy = (
                f"Raise the limit of {format_size(found[name])} in /{folder.relative_to(root)}/"
                f"{name} (`docker run --memory`, or systemd's `MemoryMax`)."
            )
            left = max(0, found[name] - max(0, usage - cached))
            yield found[name], Limit("cgroup limit", left, remedy)


def amd_card(root: Path) -> Path | None:
    """The GPU that the engine will use, if it is AMD's. NVIDIA's limits are not in `/sys`."""
    cards = [
        path.parent for path in sorted(root.glob("sys/class/drm/card*/device/mem_info_vram_total"))
    ]
    if halos := [card for card in cards if read_text(card / "device") == STRIX_HALO]:
        return halos[0]
    if (root / "proc/driver/nvidia").exists():
        return None
    return max(cards, key=lambda card: _number(card / "mem_info_vram_total") or 0, default=None)


def _is_integrated(card: Path) -> bool:
    own_chips = read_text(card / "mem_info_vram_vendor") not in ("", "unknown")
    return read_text(card / "device") == STRIX_HALO or not own_chips


def _gpu_limit(root: Path, card: Path, installed: int) -> Limit:
    vram, vram_used, gtt, gtt_used = (
        _number(card / f"mem_info_{name}") or 0
        for name in ("vram_total", "vram_used", "gtt_total", "gtt_used")
    )
    # The driver serves an integrated GPU from GTT, unless the BIOS has given it more than that.
    if not _is_integrated(card) or vram >= gtt:
        return Limit(GPU_MEMORY, vram - vram_used, FREE_THE_GPU)
    module = "amdttm" if (root / "sys/module/amdttm").exists() else "ttm"
    if pages := _number(root / f"sys/module/{module}/parameters/pages_limit"):
        gtt = min(gtt, pages * _TTM_PAGE)
    remedy = _raise_gtt(module, installed) if gtt < _useful_gtt(installed) else FREE_THE_GPU
    return Limit(GTT, max(0, gtt - gtt_used), remedy)


def _useful_gtt(installed: int) -> int:
    return (installed - desktop_reserve(installed)) // GIB * GIB


def _raise_gtt(module: str, installed: int) -> str:
    size = _useful_gtt(installed)
    return (
        f"Add `{module}.pages_limit={size // _TTM_PAGE}` ({format_size(size)}) to the kernel's "
        "command line, remove any `amdgpu.gttsize`, and reboot."
    )
