"""Helpers for the tests of drafts."""

from dsv41_stream.api.waiting import run
from dsv41_stream.core.job import Command
from dsv41_stream.runtime.runner.draft_runner import Anchor
from dsv41_stream.speculative.controller import DraftController


def always_verify(monkeypatch):
    """Else timings decide whether a draft is used."""
    monkeypatch.setattr(DraftController, "should_draft", lambda self: True)
    monkeypatch.setattr(DraftController, "choose", lambda self, chances: len(chances))


def blocks_after(engine, contexts, tokens):
    """The draft model's pass, for the token after each context's last."""
    sequences = [context._jobs.sequence for context in contexts]
    anchors = [Anchor(s.kv_id, len(s.tokens), t) for s, t in zip(sequences, tokens, strict=True)]
    blocks = []
    run(
        engine._thread, Command(lambda executor: blocks.extend(executor.draft(anchors)), *sequences)
    )
    return blocks


def block_after(engine, context, token):
    return blocks_after(engine, [context], [token])[0]
