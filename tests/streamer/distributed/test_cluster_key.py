"""Only ranks with the same DSV41_CLUSTER_KEY get to talk."""

from contextlib import closing

import pytest
from ranks import Followers

from dsv41_stream import Engine, InputError

pytestmark = pytest.mark.slow
SIZES = {"context_length": 256, "contexts": 2, "wave": 32}
KEY = "correct horse é"
# A rank that takes any other's word, and has the key only where `knows` says so: as if it had
# copied those signatures from an earlier meeting.
TRUSTING = """
from dsv41_stream.distributed.cluster_key import ClusterKey
real, tag = ClusterKey({key!r}.encode()), ClusterKey._tag
ClusterKey._tag = lambda self, purpose, data: tag(
    real if purpose.startswith({knows!r}) else self, purpose, data
)
ClusterKey.verified = lambda self, name, signed, rank: signed[32:]
if {knows!r} != ("entry",):  # rank 0 never connects, and gloo would retry for over a minute
    from dsv41_stream.distributed import gloo
    gloo._TIMEOUT /= 5
"""


def test_ranks_with_one_key_work_and_any_other_key_is_named(followers, small):
    with Engine.open(small, **SIZES) as engine:
        expected = engine.context().feed([3, 4, 5])
    with followers.engine(3, small, keys=[KEY, f"{KEY}\r\n", KEY], **SIZES) as engine:
        assert (engine.context().feed([3, 4, 5]) == expected).all()
    for keys in ([KEY, KEY, KEY.upper()], [KEY, ""], ["", KEY]):
        with (
            pytest.raises(InputError, match=f"rank {len(keys) - 1} has another DSV41_CLUSTER_KEY"),
            followers.engine(len(keys), small, keys=keys, **SIZES),
        ):
            pass
        assert all("DSV41_CLUSTER_KEY" in ending["error"] for ending in followers.endings)


@pytest.mark.parametrize("knows", [("entry",), ("entry size", "link")], ids=["proof", "address"])
def test_a_link_needs_both_a_signed_address_and_a_fresh_proof(small, knows):
    pytest.importorskip("torch")
    with (
        closing(Followers(TRUSTING.format(key=KEY, knows=knows))) as strangers,
        pytest.raises(InputError, match="rank 1 has another DSV41_CLUSTER_KEY"),
        strangers.engine(2, small, keys=[KEY, "a guess"], **SIZES),
    ):
        pass
