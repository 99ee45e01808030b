"""Quantized dense weights are kept from the device's memory, and read back into it."""

import pytest

from dsv41_stream import Engine
from dsv41_stream.runtime.backends.gpu.selfcheck import process
from dsv41_stream.runtime.weights import converted


@pytest.mark.slow
def test_a_second_start_has_the_first_ones_weights(small, monkeypatch):
    monkeypatch.setattr(process, "first_failure", lambda *_: None)

    def on_device():
        with Engine.open(small, backend="triton", context_length=2048, dense="q6_k") as engine:
            loaded = engine._core.loaded
            return [loaded.backend.read(m.view).tobytes() for m in loaded.model.weights.converted]

    first = on_device()
    monkeypatch.setattr(converted, "_quantize", lambda *_: pytest.fail("quantized again"))
    assert on_device() == first
