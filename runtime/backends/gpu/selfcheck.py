"""Holds the binaries that a model will run against `reference`, once for each, and remembers it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton

from dsv41_stream.errors import StreamError
from dsv41_stream.expert_store.atomic import replacing
from dsv41_stream.expert_store.folders import cache_folder
from dsv41_stream.runtime.backends.base import Announce

from . import check_process
from .check_process import Failure
from .discovery import Found, Unusable
from .launch import Variant
from .targets import Target, Tiles
from .workload import Workload

RECORD_VERSION = 2  # version 1 has only the tiles and `intrinsics`


@dataclass
class Record:
    """What is known of one device, under one set of libraries and kernels."""

    tiles: Tiles
    intrinsics: bool = True
    passed: set[str] = field(default_factory=set)  # binaries, by `_variant_key`
    failed: dict[str, str] = field(default_factory=dict)  # reasons, by `_attempt_key`


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _variant_key(variant: Variant) -> str:
    return _digest(variant._replace(kernel=variant.kernel.__name__))


def _attempt_key(variant_keys: set[str]) -> str:
    """Another Linux kernel, or a run without graphs, gets another try."""
    return _digest((sorted(variant_keys), platform.release(), os.environ.get("DSV41_GRAPHS")))


def record_path(found: Found) -> Path:
    """A change of device, library or kernel source names a new file."""
    versions = torch.__version__, torch.version.hip, torch.version.cuda, triton.__version__
    digest = hashlib.sha256(repr((found.name, found.target.arch, versions)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder() / "gpu" / f"{found.target.arch}-{digest.hexdigest()[:16]}.json"


def read_record(found: Found) -> Record:
    """A record that is absent, damaged or of a later version knows nothing."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(record_path(found).read_bytes())
        record = Record(Tiles(**stored["tiles"]), stored["intrinsics"] is True)
        if stored["version"] == RECORD_VERSION:
            record.passed = set(map(str, stored["passed"]))
            record.failed = dict(stored["failed"])
        sound = all(type(n) is int and n > 0 and n.bit_count() == 1 for n in record.tiles)
        if sound and stored["version"] in (1, RECORD_VERSION):
            return record
    return Record(found.target.tiles)


def _write_record(found: Found, record: Record) -> None:
    stored = {
        "version": RECORD_VERSION,
        "tiles": record.tiles._asdict(),
        "intrinsics": record.intrinsics,
        "passed": sorted(record.passed),
        "failed": record.failed,
    }
    path = record_path(found)
    with contextlib.suppress(OSError, StreamError):  # then the check only runs again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(stored).encode())


def remembered(found: Found) -> Found:
    """The device with the tiles and variants that last passed on it."""
    record = read_record(found)
    target = found.target._replace(tiles=record.tiles, intrinsics=record.intrinsics)
    return found._replace(target=target)


def forget_verdicts(found: Found) -> None:
    """Tuned tiles stay."""
    _write_record(found, Record(read_record(found).tiles))


def check(found: Found, load: Workload, announce: Announce | None = None) -> Found:
    """The device as it passed: as given, or else without intrinsics. Raises Unusable."""
    record = read_record(found)
    target = found.target
    failure = _attempt(found.name, target, load, record, announce)
    if failure and failure.lasting and target.intrinsics:
        target = target._replace(intrinsics=False)
        failure = _attempt(found.name, target, load, record, announce)
    if not failure:
        record.tiles = target.tiles
        record.intrinsics = target.intrinsics
    is_news = record != read_record(found)
    if is_news:
        _write_record(found, record)
    if failure:
        when = " at an earlier start" if failure.lasting and not is_news else ""
        raise Unusable(
            f"On {found.name}{when}, {failure.reason.rstrip('.')}. `dsv41-stream doctor` looks "
            "for the cause and checks again; until then, use the cpu backend."
        )
    return found._replace(target=target)


def _attempt(
    device: str, target: Target, load: Workload, record: Record, announce: Announce | None
) -> Failure | None:
    """Tries what `record` does not know yet, and adds the verdict to it."""
    units = [set(map(_variant_key, unit.variants)) for unit in load.units(target)]
    binaries = set().union(*units)
    unproven = binaries - record.passed
    if not unproven:
        return None
    if reason := record.failed.get(_attempt_key(binaries)):
        return Failure(reason)
    if announce:
        kind = "kernels" if target.intrinsics else "slower kernels"
        announce(f"Checking the {kind} on {device} ({len(unproven)} new). This can take minutes.")
    wanted = [index for index, keys in enumerate(units) if keys & unproven]
    failure = check_process.first_failure(load, target, wanted)
    if not failure:
        record.passed |= binaries
    elif failure.lasting:
        record.failed[_attempt_key(binaries)] = failure.reason
    return failure
