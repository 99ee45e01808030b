"""What arrives on a link is checked before it is used."""

from array import array

import msgspec
import numpy as np
import pytest

from dsv41_stream.distributed.messages import BadMessage, Begin, Run, Truncate, decode, encode
from dsv41_stream.runtime.graph.batch import Batch, Phase, Segment


def test_a_frame_carries_a_batch_and_the_size_of_its_payload():
    segment = Segment(7, 30, array("i", [5, -2]), range(3), checkpoints=(32,))
    frame = [Begin(1, [7], Batch(Phase.PREFILL, (segment,))), Run(1, [7], np.ones(9, np.uint8))]
    begin, run = decode(memoryview(encode(frame)), max_payload=9)
    [got] = begin.batch.segments
    assert begin.batch.phase is Phase.PREFILL
    assert got[:4] == (7, 30, [5, -2], [0, 1, 2]) and got.checkpoints == (32,)
    assert (type(run), run.id, run.payload.shape) == (Run, 1, (9,))


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"{}", "fields"),
        (encode([]), "sizes"),
        (encode([Truncate(1, [7], -1)]), "length"),
        (encode([Truncate(1, ["7"], 0)]), "kv_ids"),
        (msgspec.msgpack.encode([{"type": "Reboot"}]), "Reboot"),
        (encode([Run(1, [7], np.ones(10, np.uint8))]), "sizes"),
        (encode([Run(1, [7], np.ones(2, np.uint8)), Truncate(2, [7], 0)]), "sizes"),
    ],
    ids=["garbage", "empty", "range", "type", "tag", "too large", "payload not last"],
)
def test_a_bad_frame_is_refused_by_name(data, said):
    with pytest.raises(BadMessage, match=said):
        decode(memoryview(data), max_payload=9)
