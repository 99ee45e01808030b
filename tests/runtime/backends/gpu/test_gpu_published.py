"""Every binary of the published geometry, at its full shape, against `reference`.

The binaries come from lowering the real forward pass, so a new kernel is checked unasked.
"""

import pytest

from dsv41_stream.runtime.backends.gpu.unit_trials import unit_trial
from dsv41_stream.tools.published_geometry import workload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prompt"])
def test_every_binary_agrees_with_the_reference(found, subtests, decoding):
    load = workload(decoding=[decoding])
    launched = set()
    for unit in load.units(found.target):
        trial = unit_trial(unit)
        launched.update(load._replace(stretches=[(trial.ops, decoding)]).variants(found.target))
        with subtests.test(unit.name):
            assert trial.mismatch(found.backend) is None
    assert launched == set(load.variants(found.target))
