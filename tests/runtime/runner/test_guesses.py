"""From four rows up, a decode step prefetches one expert for each next layer."""

import shutil

import pytest
from drives import break_descriptors
from narrow_granite import write_narrow_granite
from recordings import OPTIONS, counted, records, replayed, tokens

from dsv41_stream import Engine
from dsv41_stream.expert_store.arena import SlotLayout
from dsv41_stream.expert_store.cache import ExpertCache
from dsv41_stream.expert_store.fetch import ExpertFetch
from dsv41_stream.expert_store.policies import Lru
from dsv41_stream.runtime.backends import _kernels
from dsv41_stream.runtime.backends.cpu import CpuBackend
from dsv41_stream.runtime.weights import mirror_check
from dsv41_stream.speculative.proposer import Proposer


@pytest.fixture(scope="module")
def granite(models):
    return write_narrow_granite(models / "guesses.gguf", num_local_experts=64)


@pytest.fixture(autouse=True)
def four_rows(monkeypatch):
    """Every step verifies three draft tokens, whatever the clock says."""
    monkeypatch.setattr(Proposer, "propose", propose_three)


def propose_three(proposer, contexts, max_drafted, *others):
    return {kv_id: tokens(3, len(ids))[: max_drafted[kv_id]] for kv_id, ids in contexts.items()}


def talk(engine, count=24):
    with engine.context() as context:
        context.feed(tokens(6))
        answer = list(context.generate(max_tokens=count, seed=1, ignore_eos=True))
        return answer, context.feed([1]).tobytes()


def run(model, path, **options):
    with Engine.open(model, draft="copy", telemetry=path, **OPTIONS | options) as engine:
        answer = talk(engine)
    return answer, counted(engine), records(path, "guess")


def test_c_and_python_guess_alike_and_a_replay_counts_what_they_did(granite, tmp_path, monkeypatch):
    want, _, unneeded = run(granite, tmp_path / "all.jsonl")
    assert not unneeded  # every expert has a slot
    path = tmp_path / "c.jsonl"
    in_c = answer, counts, guesses = run(granite, path, cache_slots=90)
    assert answer == want and counts == replayed(path)
    assert sum(len(guess["read"]) for guess in guesses) > 10
    assert run(granite, tmp_path / "other.jsonl", cache_slots=130)[1] == replayed(path, 130)
    monkeypatch.setattr(CpuBackend, "compile_loop", lambda backend, stages: None)
    assert run(granite, tmp_path / "python.jsonl", cache_slots=90) == in_c


def test_guesses_are_not_read_while_most_are_wrong():
    cache = ExpertCache(SlotLayout.of([4096] * 2, 512, 1, 8), 512, Lru(1024, 512), lambda *_: ())

    def step(guessed, used):
        first = ExpertFetch(cache, 0, [0], [4], 4, decoding=True)
        first.guess_next([guessed])
        list(first)
        was_read = bool(cache.resident(1, [guessed]))
        second = ExpertFetch(cache, 1, [used], [4], 4, decoding=True)
        assert [lease.experts for lease in second] == [[used]] and second.missed == [used]
        return was_read

    wrong = [step(number, number + 100) for number in range(50)]
    right = [step(number, number) for number in range(200, 250)]
    assert wrong[0] and not wrong[-1] and not right[0] and right[-1]
    cache.check_invariants()


def test_only_a_layer_that_reads_nothing_makes_a_second_guess():
    cache = ExpertCache(SlotLayout.of([4096] * 2, 64, 1, 8), 64, Lru(128, 64), lambda *_: ())
    for ranked, read in [([1, 2, 3], [1]), ([1, 4, 5, 6], [1, 4, 5])]:  # 0 misses only at first
        first = ExpertFetch(cache, 0, [0], [1], 1, decoding=True)
        first.guess_next(ranked, when_idle=2)
        list(first)
        assert cache.resident(1, ranked) == read
        second = ExpertFetch(cache, 1, read[-1:], [1], 1, decoding=True)
        assert [lease.experts for lease in second] == [second.missed] == [read[-1:]]


def test_a_gpu_gets_the_resident_experts_before_any_read_starts():
    events = []

    def fill(layer, expert, slot):
        events.append(("read", expert))
        return ()

    def run(lease):
        events.append(("run", *lease.experts))

    cache = ExpertCache(SlotLayout.of([4096], 64, 1, 8), 64, Lru(64, 64), fill)
    list(ExpertFetch(cache, 0, [1, 3], [1, 1], 1, decoding=True))
    events.clear()
    for lease in ExpertFetch(cache, 0, [1, 2, 3], [1, 1, 1], 1, decoding=True, queue=run):
        run(lease)
    assert events == [("run", 1, 3), ("read", 2), ("run", 2)]
    assert not cache.pinned


@pytest.mark.parametrize("io", ["direct", "mmap"])
def test_a_mirror_reads_half_of_each_miss_until_it_fails(
    granite, tmp_path, io, monkeypatch, caplog
):
    monkeypatch.setattr(mirror_check, "_speed", lambda files, kind: 1e9)
    options = OPTIONS | {"draft": "copy", "cache_slots": 90, "io": io}
    with Engine.open(granite, **options) as engine:
        want = talk(engine)
        bytes_read = engine.stats().bytes_read
    copy = shutil.copy(granite, tmp_path / "copy.gguf")
    with Engine.open(granite, mirrors=[copy], **options) as engine:
        context = engine.context()
        context.feed(tokens(6))
        with monkeypatch.context() as patch:
            calls = []
            patch.setattr(_kernels, "run", lambda *a, run=_kernels.run: calls.append(run(*a)))
            list(context.generate(max_tokens=24, seed=1, ignore_eos=True))
        assert io == "mmap" or not calls  # every layer ran in the loop in C
        assert (context.tokens[6:], context.feed([1]).tobytes()) == want
        assert engine.stats().bytes_read == bytes_read

        # Only a decode step can meet the fault, and only if it reads from the mirror.
        caplog.clear()
        context.close()
        context = engine.context()
        context.feed(tokens(6))
        _, drive = engine._core.loaded.reader.mirrors.drives
        break_descriptors(*drive.copies.values())
        answer = list(context.generate(max_tokens=24, seed=1, ignore_eos=True))
        assert "Reading without the mirror" in caplog.text
        assert (answer, context.feed([1]).tobytes()) == want
