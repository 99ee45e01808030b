"""Which decode programs have graphs when there is not room for all."""

from contextlib import closing

import pytest

from dsv41_stream.runtime.backends.gpu.device.graphs import PATIENCE, Graphs
from dsv41_stream.runtime.backends.gpu.launch import read_probe


@pytest.fixture
def device(found, hip):
    with closing(found.open(found.target)) as opened:
        yield opened


@pytest.fixture
def launch(device):
    words = device.allocate(8192)
    yield read_probe(words.address, words.address + 4096, 4096)[0]
    words.free()


def steps(programs, count):
    for _ in range(count):
        for program in programs:
            program()


def test_a_full_cache_is_stable_until_the_batch_size_changes(device, launch, hip):
    graphs = Graphs(device, limit=3)
    one_size = [graphs.program([launch] * count) for count in range(1, 6)]
    another = [graphs.program([launch] * count) for count in range(6, 8)]
    with hip.counting("graphs", "graph_launches") as counts, hip.recording() as seen:
        steps(one_size, 1 + 2 * PATIENCE)
    assert counts == {"graphs": 3, "graph_launches": 3 * 2 * PATIENCE}
    assert sum(each.captured for each in seen) == 1 + 2 + 3  # each was captured once

    with hip.counting("graphs") as counts:
        steps(another, 1 + PATIENCE)
    assert counts == {"graphs": 0}
    with hip.counting("graph_launches") as counts:
        steps(another, 1)
    assert counts == {"graph_launches": 2}


def test_equal_programs_share_a_graph(device, launch, hip):
    graphs = Graphs(device, limit=3)
    layers = [graphs.program([launch]) for _ in range(3)]
    with hip.counting("graphs", "graph_launches") as counts:
        steps(layers, 2)
    assert counts == {"graphs": 1, "graph_launches": 5}
