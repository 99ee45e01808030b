"""Engram's rows, fetched a wave ahead."""

import numpy as np
import pytest

from dsv41_stream import Engine
from dsv41_stream.errors import ReadError
from dsv41_stream.runtime.runner import table_rows
from dsv41_stream.runtime.runner.table_rows import TableRows

TOKENS = np.random.default_rng(0).integers(3, 500, size=96).tolist()
OPTIONS = {"mem_budget": "1G", "context_length": 128, "backend": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def in_one_wave(small):
    with Engine.open(small, wave=128, **OPTIONS) as engine:
        return engine.context().feed(TOKENS)


@pytest.mark.parametrize("ahead_fails", [False, True])
def test_later_waves_find_their_rows_fetched(small, in_one_wave, ahead_fails, monkeypatch):
    monkeypatch.setattr(table_rows, "GATHER_ROWS", 50)  # so that threads share a wave
    found = []
    fetch_wave = TableRows._fetch_wave

    def watched(self, table, segment):
        ahead = self._ahead.get(table)
        if ahead:
            ahead.wait(60)
        fetched = fetch_wave(self, table, segment)
        if table == 0:
            found.append(fetched is ahead)
        return fetched

    def fail_ahead(self, table, segment, fetch_ahead=TableRows._fetch_ahead):
        def unreadable(*arguments):
            raise ReadError("The drive is asleep.")

        with monkeypatch.context() as patch:
            patch.setattr(self._caches[table], "gather_into", unreadable)
            fetch_ahead(self, table, segment)
            self._ahead[table].wait(60)

    monkeypatch.setattr(TableRows, "_fetch_wave", watched)
    if ahead_fails:
        monkeypatch.setattr(TableRows, "_fetch_ahead", fail_ahead)
    with Engine.open(small, wave=32, **OPTIONS) as engine:
        assert np.array_equal(engine.context().feed(TOKENS), in_one_wave)
    assert found == [False, not ahead_fails, not ahead_fails]
