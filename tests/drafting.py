"""Helpers for the tests of drafts."""

from dsv41_stream.api.waiting import run
from dsv41_stream.core.job import Command
from dsv41_stream.speculative.controller import DraftController


def always_verify(monkeypatch):
    """Else timings decide whether a draft is used."""
    monkeypatch.setattr(DraftController, "should_draft", lambda self: True)
    monkeypatch.setattr(DraftController, "choose", lambda self, draft: len(draft))


def block_after(engine, context, anchor):
    """The draft model's pass for the token after the context's last."""
    sequence = context._jobs.sequence
    blocks = []

    def draft(executor):
        blocks.append(executor.draft(sequence.kv_id, len(sequence.tokens), anchor))

    run(engine._thread, Command(draft, sequence))
    return blocks[0]
