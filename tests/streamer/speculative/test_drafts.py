from array import array
from unittest.mock import Mock

import numpy as np
import pytest
from drafting import always_verify, block_after, blocks_after
from paths import SAMPLES

from dsv41_stream import Engine, InputError, ReadError
from dsv41_stream.speculative.controller import Acceptance, DraftToken
from dsv41_stream.speculative.ngram import Copier
from dsv41_stream.speculative.proposer import Proposer, merged
from dsv41_stream.tools.synth import write_model

GOLDEN = np.load(SAMPLES / "small_draft.npz")
PROMPT = (GOLDEN["tokens"][:30] % 500).tolist()


@pytest.fixture(scope="module")
def draft(models):
    return write_model(models / "draft.gguf", "small", draft=True)


@pytest.mark.parametrize("kv", ["f32", "native"])
@pytest.mark.parametrize("backend, limit", [("reference", 1e-4), ("cpu", 0.02)])
def test_the_draft_matches_the_reference_outputs(small, draft, kv, backend, limit):
    tokens, blocks = GOLDEN["tokens"].tolist(), []
    with Engine.open(small, draft=draft, kv=kv, backend=backend, context_length=64) as engine:
        context = engine.context()
        for at in GOLDEN["anchors"].tolist():
            context.feed(tokens[len(context.tokens) : at])
            blocks.append(block_after(engine, context, tokens[at]))
    proposals, confidence, logits = map(np.array, zip(*blocks, strict=True))
    want = GOLDEN[f"logits_{kv}"]
    errors = np.linalg.norm(logits - want, axis=-1) / np.linalg.norm(want, axis=-1)
    if backend == "cpu":
        assert np.median(errors) <= limit
    else:
        assert errors.max() <= limit
        np.testing.assert_array_equal(proposals, GOLDEN[f"proposals_{kv}"])
        np.testing.assert_allclose(confidence, GOLDEN[f"confidence_{kv}"], atol=limit)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_blocks_drafted_together_equal_those_drafted_alone(small, draft, backend):
    with Engine.open(small, draft=draft, backend=backend, context_length=64, contexts=4) as engine:
        contexts = [engine.context() for _ in range(4)]  # a pass of three blocks, and one of one
        anchors = [7, 100, 9, 311]
        for context, length in zip(contexts, (3, 12, 20, 29), strict=True):
            context.feed(PROMPT[-length:])
        together = blocks_after(engine, contexts, anchors)
        for context, anchor, block in zip(contexts, anchors, together, strict=True):
            alone = block_after(engine, context, anchor)
            limit = 0 if backend == "cpu" else 1e-4
            np.testing.assert_allclose(block.logits, alone.logits, atol=limit, rtol=0)
            np.testing.assert_allclose(block.confidence, alone.confidence, atol=1e-4)
            assert block.tokens == alone.tokens


def guesses_of(tokens, chance):
    return [DraftToken(token, chance) for token in tokens]


def test_a_copy_and_the_draft_model_work_together():
    acceptance = Acceptance()
    longer = merged(guesses_of([1, 2, 3, 4], 0.5), guesses_of([1, 2], 0.5), acceptance)
    assert longer == [*guesses_of([1, 2], 0.75), *guesses_of([3, 4], 0.5)]
    parted = merged(guesses_of([1, 2, 3], 0.5), guesses_of([1, 8, 9], 0.9), acceptance)
    assert [guess.token for guess in parted] == [1, 8, 9]


def test_spare_rows_go_to_the_likeliest_tokens_of_any_conversation(monkeypatch):
    always_verify(monkeypatch)
    drafts = {0: guesses_of([10, 11, 12], 0.5), 1: guesses_of([20, 21, 22, 23], 0.9)}
    monkeypatch.setattr(Proposer, "guess", lambda self, kv_id, tokens: drafts[kv_id])
    contexts = dict.fromkeys(drafts, array("i", [1, 2]))
    assert Proposer(None).propose(contexts, {0: 7, 1: 7}, 3, 2) == {1: [20, 21, 22]}
    assert Proposer(None).propose(contexts, {0: 7, 1: 2}, 3, 2) == {0: [10], 1: [20, 21]}


def test_copies_go_on_while_a_draft_model_cannot_be_read(monkeypatch):
    always_verify(monkeypatch)
    run_draft = Mock(side_effect=ReadError("unplugged"))
    proposer = Proposer(run_draft)
    for _ in range(3):
        assert proposer.propose({0: array("i", [1, 2, 3, 1, 2])}, {0: 1}, 7, 1) == {0: [3]}
    assert run_draft.call_count == 1


def test_the_drafts_memory_follows_fork_rewind_and_save(small, draft, tmp_path):
    tokens = np.random.default_rng(0).integers(512, size=200).tolist()
    with Engine.open(small, draft=draft, context_length=256, wave=32) as engine:
        with engine.context() as whole:
            whole.feed(tokens[:192], all_logits=True)
            want = block_after(engine, whole, 7).logits
        first, loaded = engine.context(), engine.context()
        first.feed(tokens)
        fork = first.fork()
        fork.rewind(192)
        fork.save(tmp_path / "saved")
        loaded.load(tmp_path / "saved")
        for context in (fork, loaded):
            np.testing.assert_array_equal(block_after(engine, context, 7).logits, want)


def test_a_saved_context_moves_between_engines_with_and_without_a_draft(small, draft, tmp_path):
    texts = []
    for saver, loader in ((draft, None), (None, draft)):
        with (
            Engine.open(small, draft=saver, context_length=64) as engine,
            engine.context() as context,
        ):
            context.feed(PROMPT)
            context.save(tmp_path / "saved")
            texts.append(list(context.generate(max_tokens=12, seed=1)))
        with (
            Engine.open(small, draft=loader, context_length=64) as engine,
            engine.context() as context,
        ):
            context.load(tmp_path / "saved")
            texts.append(list(context.generate(max_tokens=12, seed=1)))
    assert texts == texts[:1] * 4


def generated(engine, **sampling):
    with engine.context() as context:
        context.feed(PROMPT)
        tokens = list(context.generate(max_tokens=40, ignore_eos=True, **sampling))
        return tokens, context.feed([3]).tolist()


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 5, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize(
    "model", ["small", "narrow_granite", pytest.param("small_v4", marks=pytest.mark.slow)]
)
def test_guesses_spoiled_at_each_slot_give_plain_decodings_text(
    request, monkeypatch, model, sampling
):
    path = request.getfixturevalue(model)
    with Engine.open(path, draft="off", context_length=128) as engine:
        want = generated(engine, **sampling)
    text = PROMPT + want[0]
    with Engine.open(path, draft="copy", context_length=128, cache_slots=9) as engine:
        always_verify(monkeypatch)
        for spoiled in range(6):

            def guess(proposer, kv_id, tokens, spoiled=spoiled):
                ahead = text[len(tokens) : len(tokens) + 5]
                return [
                    DraftToken(abs(t - 1) if i == spoiled else t, 0.5) for i, t in enumerate(ahead)
                ]

            monkeypatch.setattr(Proposer, "guess", guess)
            before = engine.stats()
            assert generated(engine, **sampling) == want
            drafted = engine.stats().drafted_tokens - before.drafted_tokens
            accepted = engine.stats().accepted_tokens - before.accepted_tokens
            assert accepted / drafted == pytest.approx(spoiled / 5, abs=0.15)


def test_a_draft_file_changes_no_text_and_is_in_the_plan(small, draft, monkeypatch):
    with (
        Engine.open(small, draft="off", context_length=128) as plain,
        Engine.open(small, draft=draft, context_length=128) as drafted,
    ):
        always_verify(monkeypatch)
        assert generated(drafted, seed=3) == generated(plain, seed=3)
        assert drafted.stats().drafted_tokens > 100
        assert drafted.plan.slots == plain.plan.slots + 3 * 8
        assert drafted.plan.total_bytes - plain.plan.total_bytes >= draft.stat().st_size - (1 << 16)
        assert drafted.preload()


def test_copies_follow_the_longest_and_latest_match():
    def guesses(*tokens):
        return [guess.token for guess in Copier().guess(array("i", tokens))]

    assert guesses(1, 2, 3, 9, 1, 2, 4, 8, 1, 2) == [4, 8, 1, 2]
    assert guesses(5, 6, 1, 2, 3, 0, 1, 2, 4, 5, 6, 1, 2)[0] == 3
    assert guesses(1, 2, 3) == guesses(7) == []
    assert guesses(256, 512, 0, 9, 1, 2) == []  # their bytes match, between two tokens
    assert guesses(0xD800, -5, 0xDC00, 129279, 1, 2, 0xDFFF, 3, -7, 1, 2) == [0xDFFF, 3]


def test_a_copier_follows_its_tokens_past_what_it_searches(monkeypatch):
    monkeypatch.setattr("dsv41_stream.speculative.ngram.SEARCHED_TOKENS", 20)
    copier, tokens, found = Copier(), array("i"), 0
    for piece in np.random.default_rng(0).integers(4, size=(100, 3)).tolist():
        tokens.extend(piece)
        assert copier.guess(tokens) == Copier().guess(tokens[-20:])
        found += bool(copier.guess(tokens))
    assert found > 30


def test_a_wrong_draft_is_refused_by_name(small, deep, narrow_granite, draft, tmp_path):
    for target, file, cause in (
        (small, small, "not a DSpark draft"),
        (narrow_granite, draft, "takes no draft file"),
        (draft, None, "is a draft"),
        (small, write_model(tmp_path / "other.gguf", "deep", draft=True), "another model"),
        (small, tmp_path / "absent.gguf", "absent.gguf"),
    ):
        with pytest.raises(InputError, match=cause):
            Engine.open(target, draft=file)
