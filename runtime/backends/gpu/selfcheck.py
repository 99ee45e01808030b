"""Holds a GPU's kernels against `reference`, once for each device and version."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import triton

from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.atomic import replacing
from dsv41_stream.expert_store.folders import cache_folder
from dsv41_stream.runtime.backends.base import Announce

from .cases import CASES
from .discovery import Found, Unusable
from .targets import Tiles

RECORD_VERSION = 1


def _record_path(found: Found) -> Path:
    """A change of device, library or kernel source names a new file."""
    versions = torch.__version__, torch.version.hip, torch.version.cuda, triton.__version__
    digest = hashlib.sha256(repr((found.name, found.target.arch, versions)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder() / "gpu" / f"{found.target.arch}-{digest.hexdigest()[:16]}.json"


def remembered(found: Found) -> Found | None:
    """The device with the tiles and variants that last passed on it."""
    try:
        record: dict[str, Any] = json.loads(_record_path(found).read_bytes())
        tiles, intrinsics = Tiles(**record["tiles"]), record["intrinsics"] is True
        sound = all(type(size) is int and size > 0 and size.bit_count() == 1 for size in tiles)
        if record["version"] == RECORD_VERSION and sound:
            return found._replace(target=found.target._replace(tiles=tiles, intrinsics=intrinsics))
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _remember(found: Found) -> None:
    target, path = found.target, _record_path(found)
    record = {
        "version": RECORD_VERSION,
        "tiles": target.tiles._asdict(),
        "intrinsics": target.intrinsics,
    }
    with contextlib.suppress(OSError, StreamError):  # then the check only runs again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(record).encode())


def first_failure(found: Found) -> str | None:
    for name, case in CASES.items():
        try:
            fault = case().mismatch(found.backend, times=2)
        except (StreamError, OSError) as error:
            fault = str(error)
        if fault:
            return f"the kernel `{name}` failed its check: {fault.rstrip('.')}"
    return None


def check(found: Found) -> Found:
    """Tries the kernels with intrinsics, then without, and remembers which passed."""
    if failure := first_failure(found):
        plain = found._replace(target=found.target._replace(intrinsics=False))
        if plain == found or (failure := first_failure(plain)):
            with contextlib.suppress(OSError):
                _record_path(found).unlink()
            raise Unusable(
                f"On {found.name}, {failure}. Use the cpu backend, and please report the output "
                "of `dsv41-stream doctor`."
            )
        found = plain
    _remember(found)
    return found


def trusted(found: Found, announce: Announce | None = None) -> Found:
    if known := remembered(found):
        return known
    if announce:
        announce(f"Checking the kernels on {found.name}. This takes a few minutes, once.")
    return check(found)
