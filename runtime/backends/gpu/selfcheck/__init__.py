"""The self-check: tests each binary that a model will run against `reference`, once.

A binary that fails is replaced by a simpler form of itself (`Variant.simpler`). The GPU is given up
only if no form of some kernel passes. The tests run in a child process, one `Unit` at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from dsv41_stream.runtime.backends.base import Announce
from dsv41_stream.runtime.backends.gpu.discovery import Found, Unusable
from dsv41_stream.runtime.backends.gpu.launch import Variant
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.workload import Unit, Workload

from . import process
from .process import Failure
from .record import Record, attempt_key, read_record, write_record

MOST_HANGS = 3  # each costs minutes, so after this many all kernels do without intrinsics


def remembered(found: Found) -> Found:
    """The device with the tiles and variants that last passed on it."""
    record = read_record(found)
    target = found.target._replace(
        tiles=record.tiles, intrinsics=record.intrinsics, avoided=frozenset(record.avoided)
    )
    return found._replace(target=target)


def forget_verdicts(found: Found) -> None:
    """Makes the next check test every binary again. Tuned tiles are kept."""
    write_record(found, Record(read_record(found).tiles))


def check(found: Found, load: Workload, announce: Announce | None = None) -> Found:
    """Returns the device, set to a simpler form of each binary that failed. Raises Unusable."""
    record = read_record(found)
    try:
        target = _Search(found.name, load, record, announce).run(found.target)
    except _Failed as failed:
        failure = failed.failure
        has_changed = _save(found, record)
        when = " at an earlier start" if failure.lasting and not has_changed else ""
        raise Unusable(
            f"On {found.name}{when}, {failure.reason.rstrip('.')}. `dsv41-stream doctor` looks "
            "for the cause and checks again; until then, use the cpu backend."
        ) from None
    record.tiles = target.tiles
    record.intrinsics = target.intrinsics
    _save(found, record)
    return found._replace(target=target)


def simplified(target: Target, load: Workload) -> list[str]:
    """The names of the workload's kernels that run in a simpler form."""
    variants = load.variants(target) if target.avoided else []
    return list(dict.fromkeys(v.name for v in variants if v.key in target.avoided))


def _save(found: Found, record: Record) -> bool:
    """Writes the record if it has changed, and says whether it had."""
    has_changed = record != read_record(found)
    if has_changed:
        write_record(found, record)
    return has_changed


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

    def run(self, target: Target) -> Target:
        """Tests the binaries that the record lacks. Returns a target on which all pass."""
        record = self._record
        units = self._load.units(target)
        attempt = attempt_key(_binaries(target._replace(avoided=frozenset()), units))
        if unchecked := _binaries(target, units) - record.passed:
            if reason := record.failed.get(attempt):
                raise _Failed(Failure(reason))
            kind = "kernels" if target.intrinsics else "slower kernels"
            self._announce(
                f"Checking the {kind} on {self._device} ({len(unchecked)} new). "
                "This can take minutes."
            )
        while wanted := [
            index for index, unit in enumerate(units) if _binaries(target, [unit]) - record.passed
        ]:
            if target.intrinsics and self._hangs >= MOST_HANGS:
                record.intrinsics = False  # whatever follows, no later start waits for them again
                return self.run(target._replace(intrinsics=False))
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
        failure = process.first_failure(self._load, target, wanted)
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
            unchecked = [
                form for form in suspects if _passed_key(form, unit) not in self._record.passed
            ]
            keys = {form.key for form in unchecked or suspects}
            target = target._replace(avoided=target.avoided | keys)
            failure = self._try(target, units, [index])
        for variant in variants:
            added = _all_forms(variant) - failing.avoided
            restored = target._replace(avoided=target.avoided - added)
            if restored not in (target, failing) and not self._try(restored, units, [index]):
                target = restored
        return target


def _passed_key(binary: Variant, unit: Unit) -> str:
    """A binary's key in `Record.passed`. A pass with device slots says nothing of host slots."""
    return binary.key + (" with device slots" if unit.device_slots else "")


def _binaries(target: Target, units: Sequence[Unit]) -> set[str]:
    """The `Record.passed` keys of the binaries that these units launch."""
    return {
        _passed_key(variant.form_on(target), unit) for unit in units for variant in unit.variants
    }


def _all_forms(variant: Variant | None) -> set[str]:
    return {variant.key} | _all_forms(variant.simpler()) if variant else set()
