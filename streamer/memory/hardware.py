"""What Linux says of the processor and the drives, for estimates and advice."""

import os
import re
from pathlib import Path

from .host import read_text

PCIE_PAYLOAD_SHARE = 0.875  # of a link's raw rate: four lanes of PCIe 4 carry 7 GB/s
SATA_BYTES_PER_SECOND = {"0": 0.5e9, "1": 0.15e9}  # by `rotational`: an SSD, and a hard disk
_STRIX_HALO = re.compile(r"strix halo|ryzen ai max|radeon.* 80\d\dS|gfx1151", re.IGNORECASE)


def processor_name(root: Path = Path("/")) -> str:
    found = re.search(r"^model name\s*: (.*)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def is_strix_halo(*names: str) -> bool:
    """Whether any of these names of processors and GPUs is a Strix Halo's."""
    return any(map(_STRIX_HALO.search, names))


def drive_speed(path: Path, root: Path = Path("/")) -> float | None:
    """The bytes a second that the link of a file's drive allows. None for a virtual device."""
    device = path.stat().st_dev
    folder = (root / f"sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    if (folder / "partition").exists():
        folder = folder.parent
    if folder.name.startswith("sd"):
        return SATA_BYTES_PER_SECOND.get(read_text(folder / "queue/rotational"))
    controller = folder / "device/device"
    gigatransfers = re.match(r"\d+(\.\d+)?", read_text(controller / "current_link_speed"))
    lanes = read_text(controller / "current_link_width")
    if not (gigatransfers and lanes.isdecimal()):
        return None
    return float(gigatransfers[0]) * 1e9 * int(lanes) / 8 * PCIE_PAYLOAD_SHARE or None
