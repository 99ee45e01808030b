"""Engines that borrow a wave's workspace from their slots."""

from contextlib import closing, contextmanager

import numpy as np

from dsv41_stream import Engine
from dsv41_stream.config import EngineConfig
from dsv41_stream.memory.tiers import Ladder
from dsv41_stream.runtime.backends import choose_backend
from dsv41_stream.runtime.graph.views import DType, Space, View
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.runner.model_runner import ModelRunner


def open_borrowing(path, *, tightest=False, on_record=None, **options):
    """With the fewest slots that can lend the wave's workspace, or a few less than all."""
    config = EngineConfig(**options)
    with closing(open_model(path, config.draft_file)) as model:
        ladder = Ladder(model, config, choose_backend(config.backend, config.thread_count))
    tier = next(tier for tier in ladder.tiers if tier.shape.borrowed)
    budget = tier.least_budget
    if not tightest:
        more_slots = tier.most_slots - tier.fewest_slots - 2
        budget += more_slots * model.experts.slot_bytes(0)
    engine = Engine.open(path, mem_budget=budget, on_record=on_record, **options)
    assert engine.plan._sizes.borrowed
    return engine


def fill_borrowed_with_nan(monkeypatch):
    borrow = ModelRunner.borrow

    @contextmanager
    def dirty(runner, size):
        with borrow(runner, size):
            if runner.networks.prefill.sizes.borrowed:
                everything = View(Space.SLOTS, DType.F32, 0, 1, size // 4, size)
                runner.backend.write(everything, np.full((1, size // 4), np.nan, np.float32))
            yield

    monkeypatch.setattr(ModelRunner, "borrow", dirty)
