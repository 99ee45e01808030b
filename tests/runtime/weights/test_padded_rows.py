"""Dense matrices whose rows would all fall on the same memory channels are padded as they load."""

import numpy as np
import pytest
from narrow_granite import write_narrow_granite

from dsv41_stream import Engine
from dsv41_stream.runtime.gguf import tensors as weights
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import ALIASING_PITCH, Space, View
from dsv41_stream.runtime.models.base import Sizes
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.runtime.weights import converted
from dsv41_stream.tools.synth.published_geometry import published_model


def test_no_dense_matrix_of_the_published_model_has_an_aliasing_pitch():
    with published_model() as model:
        network = model.network(Sizes("native", 1024, 16))
        steps = [op for op in network.forward(network.whole_wave(1)) if isinstance(op, ops.Op)]
    views = [view for op in steps for view in op if isinstance(view, View)]
    matrices = [view for view in views if view.space is Space.DENSE and view.rows > 1]
    assert len(matrices) > 400
    assert all(view.stride % ALIASING_PITCH for view in matrices)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_padding_changes_no_bit_of_the_logits(tmp_path, monkeypatch, backend):
    path = write_narrow_granite(tmp_path / "granite.gguf", weight_type="F32", hidden_size=1024)
    monkeypatch.setattr(converted, "BUFFER_BYTES", 10 * 4096)  # so that a matrix takes several

    def logits():
        with Engine.open(path, backend=backend, context_length=16, threads=1) as engine:
            return engine.context().feed([3, 4, 5], all_logits=True)

    model = open_model(path)
    assert any(matrix.is_padded for matrix in model.weights.converted)
    model.close()
    padded = logits()
    monkeypatch.setattr(weights, "LONGEST_PADDED_ROW", 0)
    np.testing.assert_array_equal(padded, logits())
