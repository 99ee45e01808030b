"""Checks each binary that a model will run, once, and remembers the verdicts.

A binary that fails gives way to a simpler form of itself. The GPU is given up only if no form of
some kernel passes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
import triton

from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.backends.base import Announce

from . import check_process
from .check_process import Failure
from .discovery import Found, Unusable
from .launch import Variant
from .targets import Target, Tiles
from .workload import Unit, Workload

RECORD_VERSION = 3  # version 1 has only the tiles and `intrinsics`, and 2 lacks `avoided`
MOST_HANGS = 3  # each costs minutes, so after this many all kernels do without intrinsics


@dataclass
class Record:
    """What is known of one device, under one set of libraries and kernels."""

    tiles: Tiles
    intrinsics: bool = True
    passed: set[str] = field(default_factory=set)  # binaries, by `_proof`
    failed: dict[str, str] = field(default_factory=dict)  # reasons, by `_attempt_key`
    avoided: dict[str, str] = field(default_factory=dict)  # reasons, by `Variant.key`


def _attempt_key(variant_keys: set[str]) -> str:
    """Another Linux kernel, or a run without graphs, gets another try."""
    attempt = sorted(variant_keys), platform.release(), os.environ.get("DSV41_GRAPHS")
    return hashlib.sha256(repr(attempt).encode()).hexdigest()[:16]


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
        if stored["version"] >= 2:
            record.passed = set(map(str, stored["passed"]))
            record.failed = dict(stored["failed"])
        if stored["version"] >= 3:
            record.avoided = dict(stored["avoided"])
        sound = all(type(n) is int and n > 0 and n.bit_count() == 1 for n in record.tiles)
        if sound and stored["version"] in (1, 2, RECORD_VERSION):
            return record
    return Record(found.target.tiles)


def _write_record(found: Found, record: Record) -> None:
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


def remembered(found: Found) -> Found:
    """The device with the tiles and variants that last passed on it."""
    record = read_record(found)
    target = found.target._replace(
        tiles=record.tiles, intrinsics=record.intrinsics, avoided=frozenset(record.avoided)
    )
    return found._replace(target=target)


def forget_verdicts(found: Found) -> None:
    """Tuned tiles stay."""
    _write_record(found, Record(read_record(found).tiles))


def check(found: Found, load: Workload, announce: Announce | None = None) -> Found:
    """The device as it passed, with a simpler form for each binary that failed. Raises Unusable."""
    record = read_record(found)
    try:
        target = _Search(found.name, load, record, announce).prove(found.target)
    except _Failed as failed:
        failure = failed.failure
        is_news = _keep(found, record)
        when = " at an earlier start" if failure.lasting and not is_news else ""
        raise Unusable(
            f"On {found.name}{when}, {failure.reason.rstrip('.')}. `dsv41-stream doctor` looks "
            "for the cause and checks again; until then, use the cpu backend."
        ) from None
    record.tiles = target.tiles
    record.intrinsics = target.intrinsics
    _keep(found, record)
    return found._replace(target=target)


def simplified(target: Target, load: Workload) -> list[str]:
    """The names of the workload's kernels that run in a simpler form."""
    variants = load.variants(target) if target.avoided else []
    return list(dict.fromkeys(v.name for v in variants if v.key in target.avoided))


def _keep(found: Found, record: Record) -> bool:
    """Writes the record if it has changed, and says whether it had."""
    is_news = record != read_record(found)
    if is_news:
        _write_record(found, record)
    return is_news


class _Failed(Exception):
    """No form of a kernel passed, or the check itself could not run."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Search:
    """Finds the fastest forms that pass. It adds each verdict to `record`."""

    def __init__(
        self, device: str, load: Workload, record: Record, announce: Announce | None
    ) -> None:
        self._device = device
        self._load = load
        self._record = record
        self._announce = announce or (lambda text: None)
        self._hangs = 0

    def prove(self, target: Target) -> Target:
        """Tries the binaries that the record does not know yet."""
        record = self._record
        units = self._load.units(target)
        attempt = _attempt_key(_binaries(target._replace(avoided=frozenset()), units))
        if unproven := _binaries(target, units) - record.passed:
            if reason := record.failed.get(attempt):
                raise _Failed(Failure(reason))
            kind = "kernels" if target.intrinsics else "slower kernels"
            self._announce(
                f"Checking the {kind} on {self._device} ({len(unproven)} new). "
                "This can take minutes."
            )
        while wanted := [
            index for index, unit in enumerate(units) if _binaries(target, [unit]) - record.passed
        ]:
            if target.intrinsics and self._hangs >= MOST_HANGS:
                record.intrinsics = False  # whatever follows, no later start waits for them again
                return self.prove(target._replace(intrinsics=False))
            if failure := self._try(target, units, wanted):
                self._announce(f"On {self._device}, {failure.reason}. Trying a simpler form.")
                try:
                    simpler = self._simplify(target, units, wanted[failure.passed], failure)
                except _Failed as failed:
                    if failed.failure.lasting:
                        record.failed[attempt] = failed.failure.reason
                    raise
                record.avoided |= dict.fromkeys(simpler.avoided - target.avoided, failure.reason)
                target = simpler
        return target

    def _try(self, target: Target, units: Sequence[Unit], wanted: Sequence[int]) -> Failure | None:
        failure = check_process.first_failure(self._load, target, wanted)
        passed = wanted[: failure.passed] if failure else wanted
        self._record.passed |= _binaries(target, [units[index] for index in passed])
        if failure and not failure.lasting:
            raise _Failed(failure)
        self._hangs += bool(failure and failure.hung)
        return failure

    def _simplify(
        self, failing: Target, units: Sequence[Unit], index: int, first: Failure
    ) -> Target:
        """A target on which this unit passes. A trial cannot tell which of its binaries failed.

        So all the suspects are simplified until it passes, and then each is tried as it was.
        """
        unit = units[index]
        variants = dict.fromkeys(unit.variants)
        target = failing
        failure: Failure | None = first
        while failure:
            forms = [variant.form_on(target) for variant in variants]
            suspects = [form for form in forms if form.simpler()]
            if not suspects:
                raise _Failed(failure)
            unproven = [form for form in suspects if _proof(form, unit) not in self._record.passed]
            keys = {form.key for form in unproven or suspects}
            target = target._replace(avoided=target.avoided | keys)
            failure = self._try(target, units, [index])
        for variant in variants:
            added = _all_forms(variant) - failing.avoided
            restored = target._replace(avoided=target.avoided - added)
            if restored not in (target, failing) and not self._try(restored, units, [index]):
                target = restored
        return target


def _proof(binary: Variant, unit: Unit) -> str:
    """Its entry in `Record.passed`. With the slots on the device, it never met host memory."""
    return binary.key + (" with device slots" if unit.device_slots else "")


def _binaries(target: Target, units: Sequence[Unit]) -> set[str]:
    """The entries of the binaries that these units launch."""
    return {_proof(variant.form_on(target), unit) for unit in units for variant in unit.variants}


def _all_forms(variant: Variant | None) -> set[str]:
    return {variant.key} | _all_forms(variant.simpler()) if variant else set()
