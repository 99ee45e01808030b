"""The self-check's verdicts, and tuned tiles, stored in the cache folder for later starts."""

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

from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.backends.gpu.discovery import Found
from dsv41_stream.runtime.backends.gpu.targets import Tiles

RECORD_VERSION = 3  # version 1 has only the tiles and `intrinsics`, and 2 lacks `avoided`


@dataclass
class Record:
    """What is known of one device, under one set of libraries and kernels."""

    tiles: Tiles
    intrinsics: bool = True
    passed: set[str] = field(default_factory=set)  # binaries, by `_passed_key`
    failed: dict[str, str] = field(default_factory=dict)  # reasons, by `attempt_key`
    avoided: dict[str, str] = field(default_factory=dict)  # reasons, by `Variant.key`


def attempt_key(variant_keys: set[str]) -> str:
    """The key of a failed check. Another Linux kernel, or graphs turned off, gets a new one."""
    attempt = sorted(variant_keys), platform.release(), os.environ.get("DSV41_GRAPHS")
    return hashlib.sha256(repr(attempt).encode()).hexdigest()[:16]


def record_path(found: Found) -> Path:
    """The record's file. Its name depends on the device, the libraries and our source."""
    versions = torch.__version__, torch.version.hip, torch.version.cuda, triton.__version__
    digest = hashlib.sha256(repr((found.name, found.target.arch, versions)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return cache_folder() / "gpu" / f"{found.target.arch}-{digest.hexdigest()[:16]}.json"


def read_record(found: Found) -> Record:
    """The stored record, or an empty one if it is absent, damaged or of a later version."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(record_path(found).read_bytes())
        record = Record(Tiles(**stored["tiles"]), stored["intrinsics"] is True)
        if stored["version"] >= 2:
            record.passed = set(map(str, stored["passed"]))
            record.failed = dict(stored["failed"])
        if stored["version"] >= 3:
            record.avoided = dict(stored["avoided"])
        sound = all(type(n) is int and n > 0 and n.bit_count() == 1 for n in record.tiles)
        if sound and stored["version"] in (1, 2, RECORD_VERSION):
            return record
    return Record(found.target.tiles)


def write_record(found: Found, record: Record) -> None:
    stored = {
        "version": RECORD_VERSION,
        "tiles": record.tiles._asdict(),
        "intrinsics": record.intrinsics,
        "passed": sorted(record.passed),
        "failed": record.failed,
        "avoided": record.avoided,
    }
    path = record_path(found)
    with contextlib.suppress(OSError, StreamError):  # then the check only runs again
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(stored).encode())
