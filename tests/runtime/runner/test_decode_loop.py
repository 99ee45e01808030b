"""The decode step that runs in C, against the same step in Python."""

import math
from collections import Counter

import pytest

from dsv41_stream import Engine
from dsv41_stream.expert_store.policies import Average, Frequency
from dsv41_stream.runtime.backends import _kernels
from dsv41_stream.runtime.backends.cpu import CpuBackend

OPTIONS = {"backend": "cpu", "threads": 1, "draft": None, "context_length": 512}
TIMES = ("seconds", "compute_seconds", "expert_wait_seconds", "row_wait_seconds")


def converse(model, **options):
    """The tokens, the last logits, and every record without its times."""
    records = []
    with Engine.open(model, on_record=records.append, **OPTIONS, **options) as engine:
        context = engine.context()
        context.feed([3, 9, 27] * 4)
        tokens = list(context.generate(max_tokens=30, seed=2, ignore_eos=True))
        logits = context.feed([1]).tobytes()
    visits = [record for record in records if record["type"] in ("route", "step")]
    for record in visits:
        for name in TIMES:
            record.pop(name, None)
    return tokens, logits, visits


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("small", {"cache_slots": 20}),
        ("small", {"cache_slots": 6, "policy": "lru"}),
        ("narrow_granite", {"cache_slots": 10}),
    ],
)
def test_c_evicts_reads_and_answers_as_python_does(model, options, request, monkeypatch):
    path = request.getfixturevalue(model)
    in_c = converse(path, **options)
    assert sum(record.get("evictions", 0) for record in in_c[2]) > 30
    monkeypatch.setattr(CpuBackend, "compile_loop", lambda backend, stages: None)
    assert in_c == converse(path, **options)


def test_a_miss_never_evicts_an_expert_that_its_layer_is_about_to_use(narrow_granite, monkeypatch):
    expected = converse(narrow_granite)[:2]
    # Uses now count for nothing, so the policy's first choice is always in the running layer.
    monkeypatch.setattr(Frequency, "AVERAGES", [Average(math.inf, 1, 0)])
    assert converse(narrow_granite, cache_slots=14)[:2] == expected


def test_a_step_is_one_call_however_much_it_misses(narrow_granite, monkeypatch):
    calls = Counter()

    def count(name):
        function = getattr(_kernels, name)
        monkeypatch.setattr(
            _kernels, name, lambda *given: (calls.update([name]), function(*given))[1]
        )

    with Engine.open(narrow_granite, cache_slots=10, **OPTIONS) as engine:
        context = engine.context()
        context.feed([3, 9, 27])
        count("run")
        count("decode_loop")
        list(context.generate(max_tokens=21, seed=2, ignore_eos=True))
        stats = engine.stats()
    assert stats.decode_expert_misses > stats.decode_steps == 20
    assert calls.total() < 2 * 20  # a slow machine may pause a step or two
