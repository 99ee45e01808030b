"""`dsv41-stream verify`: scores the engine against the answers of a model's own service."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from dsv41_stream import Engine, InputError, StreamError
from dsv41_stream.tools.common.console import Progress, notice
from dsv41_stream.tools.common.flags import count
from dsv41_stream.tools.startup import add_engine_options, open_engine, preload

from ..published import how_to_get_a_model, pulled_model
from . import published
from .answers import Case, find_cases
from .scoring import Totals, score
from .verdict import judge

Report = dict[str, Any]

_ROWS = {  # each figure's label and format
    "nll": ("Negative log likelihood", ".3f"),
    "top_token_agreement": ("Top token agrees", ".1%"),
    "overlap": ("Overlap", ".3f"),
}
_OTHER_MODELS = "For another model, name answers of its own with --answers."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, warm_start=False)
    add = parser.add_argument
    add(
        "--answers",
        metavar="FOLDER",
        help="the folder of a manifest.tsv (default: fetch the answers of DeepSeek's service "
        "that antirez/ds4 collected for this model, up to 40 MB)",
    )
    add("--cases", type=count, metavar="N", help="score only the first N cases")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.cases == 0:
        raise InputError("--cases is 0. Give 1 or more, or leave it out.")
    cases = None if args.answers is None else find_cases(args.answers, args.cases)
    if not (cases or args.model or os.environ.get("DSV41_MODEL") or pulled_model()):
        raise InputError(f"There is no V4.1 to verify. {how_to_get_a_model()} {_OTHER_MODELS}")
    with open_engine(args) as engine:
        cases = cases or _fetch(engine, args.cases)
        answers_revision = published.revision_of(cases[0])
        preload(engine)
        with Progress("Scoring", "case") as progress:
            totals = score(engine, cases, progress)
        _check_coverage(totals, engine)
        report = _report(totals, engine, answers_revision)
    if answers_revision:
        notice(published.CREDIT)
    print(json.dumps(report) if args.json else "\n".join(_describe(report)), flush=True)
    if not report["passed"]:
        raise StreamError("The verification failed.")


def _fetch(engine: Engine, most: int | None) -> list[Case]:
    revision, experts = engine.plan.revision, engine.cache_map()
    if revision is None or experts is None:
        raise InputError(
            f"This model is not V4.1 or V4, which the answers are from. {_OTHER_MODELS}"
        )
    answers = published.answers_for(revision, experts_per_layer=experts.shape[1])
    with Progress("Fetching answers", "file") as progress:
        return published.fetch_cases(answers.folder, most, progress)


def _check_coverage(totals: Totals, engine: Engine) -> None:
    """Report the cases that were skipped. Raises InputError if too little is left to judge."""
    length = f"the context length of {engine.plan.context_length:,} tokens"
    if not totals.cases:
        raise InputError(f"No case fits {length}. Raise --context-length.")
    if totals.tokens <= totals.unknown_tokens or not totals.top_tokens:
        raise InputError(
            "Most of the answers cannot be written in this model's vocabulary. Name answers "
            "that the same model gave."
        )
    if totals.too_long_cases:
        notice(f"Cases skipped because they are longer than {length}: {totals.too_long_cases}.")
    if totals.mismatched_prompts:
        notice(
            f"Prompts whose token count differs from the service's: "
            f"{totals.mismatched_prompts}. Its chat template or tokenizer differs from this one."
        )


def _report(totals: Totals, engine: Engine, answers_revision: str | None) -> Report:
    verdict = judge(totals, engine.plan.revision, answers_revision)
    stats = engine.stats()
    return {
        "nll": totals.nll / totals.tokens,
        "top_token_agreement": totals.top_agreed / totals.top_tokens,
        "overlap": totals.overlap / totals.tokens,
        "service": {
            "nll": totals.service_nll / totals.tokens,
            "top_token_agreement": 1.0,
            "overlap": totals.service_mass / totals.tokens,
        },
        "ds4": None if engine.plan.revision in published.V4_REVISIONS else published.DS4_FIGURES,
        "cases": totals.cases,
        "skipped_cases": totals.too_long_cases,
        "tokens": totals.tokens,
        "mean_batch": stats.decode_rows / (stats.decode_steps or 1),
        "backend": engine.plan.backend,
        "revision": engine.plan.revision,
        "answers_revision": answers_revision,
        "verdict": verdict.name,
        "passed": verdict.passed,
        "explanation": verdict.explanation,
    }


def _describe(report: Report) -> Iterator[str]:
    yield f"Scored {report['tokens']:,} tokens of {report['cases']} cases on {report['backend']}.\n"
    columns = {"This engine": report, "ds4": report["ds4"], "The service": report["service"]}
    shown = {title: figures for title, figures in columns.items() if figures}
    yield " " * 24 + "".join(f"{title:>13}" for title in shown)
    for key, (label, form) in _ROWS.items():
        yield f"{label:<24}" + "".join(f"{figures[key]:>13{form}}" for figures in shown.values())
    yield ""
    if report["ds4"]:
        yield "ds4's figures are for September's Q2 file of V4.1, on all of its 112 cases."
    if report["revision"] and not report["answers_revision"]:
        yield "These answers do not say which revision gave them. They are taken as this model's."
    yield report["explanation"]
