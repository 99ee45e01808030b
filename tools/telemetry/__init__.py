"""`dsv41-stream telemetry`."""

import argparse
import json
import os
import re
from dataclasses import asdict, replace
from pathlib import Path

from dsv41_stream import InputError
from dsv41_stream.common.outputs import OutputKind, check_output, starting_with, writing_output
from dsv41_stream.common.sizes import parse_size
from dsv41_stream.memory import host
from dsv41_stream.tools.common.console import Progress, notice
from dsv41_stream.tools.common.flags import count

from . import report
from .advice import Choices, describe_drive
from .reading import Recording, read
from .replay import REPLAY_POLICIES, layout_of, layout_within
from .speed import Prices, fit

TEXT_POINTS = 4
PAGE_POINTS = 16
CSV = OutputKind(
    "an earlier --csv", starting_with(rb"layer,expert,uses,prefill_uses,decode_uses,misses\n")
)
PAGE = OutputKind(
    "an earlier --html", starting_with(rb"(?s)<!DOCTYPE html>.*<title>Expert cache of ")
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="what --telemetry wrote")
    add("--mem-budget", metavar="SIZE", help="replay under this budget, such as 96G")
    add("--cache-slots", type=count, metavar="N", help="replay with this many experts in memory")
    add(
        "--policy",
        choices=REPLAY_POLICIES,
        type=str.lower,
        help="replay with this policy; belady knows the future (default: the run's)",
    )
    add("--read-speed", metavar="SIZE", help="predict for a drive that reads this much a second")
    for kind, what in (("csv", "each expert's counts"), ("html", "a self-contained page")):
        usage = f"write {what} (default: beside FILE; - is stdout)"
        add(f"--{kind}", nargs="?", const=True, metavar="OUT", help=usage)
    add("--json", action="store_true", help="print one JSON object")
    add("--force", action="store_true", help="replace OUT, whatever it is")


def run(args: argparse.Namespace) -> None:
    path = Path(os.path.expanduser(args.file))
    csv_to = _target(args.csv, path, ".csv")
    html_to = _target(args.html, path, ".html")
    targets = [target for target in (csv_to, html_to, "-" if args.json else None) if target]
    if len({os.path.realpath(os.path.expanduser(target)) for target in targets}) < len(targets):
        raise InputError("Two outputs would go to one place. Give each a file of its own.")
    for target, kind in ((csv_to, CSV), (html_to, PAGE)):
        if target and target != "-":
            check_output(target, kind, force=args.force)
    budget = None if args.mem_budget is None else _size(args.mem_budget)
    drive = None if args.read_speed is None else _size(args.read_speed.removesuffix("/s"))
    recording = read(path)
    paid = fit(recording)
    prices = paid.with_drive(drive) if drive else paid
    outcome = _replay_asked(recording, prices, args, budget)
    rows = [("recorded", report.recorded(recording))]
    if any(value is not None for value in (args.cache_slots, budget, args.policy, drive)):
        rows.append(("replayed", outcome))
    notes = report.caveats(recording, prices)
    own_policy = recording.policy if recording.policy in REPLAY_POLICIES else outcome.policy
    if csv_to:
        table = "".join(f"{line}\n" for line in report.csv_lines(recording))
        _write(csv_to, CSV, table, args.force)
    if html_to:
        from .page import render

        with Progress("Replaying", "run") as progress:
            curves = report.curves(recording, prices, REPLAY_POLICIES, PAGE_POINTS, progress)
        choices = Choices(recording, paid, own_policy)
        _write(html_to, PAGE, render(recording, paid, rows, curves, choices, notes), args.force)
    if args.json:
        run = asdict(rows[0][1]) | {
            "prefill": recording.prefill,
            "decode": recording.decode,
            "read_speed": paid.read_speed,
            "mean_batch": report.mean_batch(recording),
        }
        print(json.dumps(asdict(outcome) | {"model": recording.name, "recorded": run}))
    elif "-" not in (csv_to, html_to):
        if len(rows) == 1:
            with Progress("Replaying", "run") as progress:
                curves = report.curves(recording, prices, [outcome.policy], TEXT_POINTS, progress)
            rows += [("replayed", point) for point in curves[outcome.policy]]
        print("\n".join(report.text(recording, rows)), end="\n\n")
        if about_drive := describe_drive(recording, paid):
            print(about_drive)
        print(Choices(recording, paid, own_policy).advice())
    for note in notes:
        notice(note)


def _replay_asked(
    recording: Recording, prices: Prices, args: argparse.Namespace, budget: int | None
) -> report.Outcome:
    """What was not asked for stays as it was in the run."""
    policy = args.policy or recording.policy
    if policy not in REPLAY_POLICIES:
        raise InputError(f"This release has no policy {policy[:40]!r}. Choose one with --policy.")
    if args.cache_slots is not None:
        return report.replayed(recording, prices, layout_of(recording, args.cache_slots), policy)
    if budget is None:
        return report.replayed(recording, prices, recording.layout, policy)
    outcome = report.replayed(recording, prices, layout_within(recording, budget), policy)
    return replace(outcome, budget_bytes=budget)


def _size(text: str) -> int:
    return parse_size(text, host.probe(gpu=False).total if "%" in text else 0)


def _target(given: str | bool | None, recording: Path, suffix: str) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str):
        given = re.sub(r"(\.jsonl?)?(\.zst)?$", suffix, str(recording), count=1, flags=re.I)
    if os.path.realpath(os.path.expanduser(given)) == os.path.realpath(recording):
        raise InputError(f"{given} is the recording itself. Name another file to write.")
    if not given:
        raise InputError(f"--{suffix[1:]} is empty. Name a file to write.")
    return given


def _write(target: str, kind: OutputKind, content: str, force: bool) -> None:
    if target == "-":
        print(content, end="")
        return
    with writing_output(target, kind, force=force) as file:
        file.write(content.encode(errors="replace"))
    notice(f"Wrote {target}.")
