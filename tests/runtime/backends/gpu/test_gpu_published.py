"""Every binary of the published geometry, at its full shape, against `reference`.

The binaries come from lowering the real forward passes, so a new kernel is checked unasked.
"""

from contextlib import closing

import pytest
import sparse_files

from dsv41_stream.config import EngineConfig
from dsv41_stream.executor.loading import open_configured
from dsv41_stream.runtime.backends.gpu.selfcheck.unit_trials import unit_trial
from dsv41_stream.runtime.backends.gpu.workload import Workload
from dsv41_stream.runtime.models.base import MAX_TILE, Sizes
from dsv41_stream.tools.synth.published_geometry import CONTEXT

pytestmark = pytest.mark.slow


def workload(folder, **options):
    path = sparse_files.write_model(folder)
    with closing(open_configured(path, EngineConfig(**options))) as model:
        return Workload.of(model.networks(Sizes("native", CONTEXT, MAX_TILE)))


def check(found, subtests, load, known=()):
    """All of its binaries but the `known`."""
    wanted = set(load.variants(found.target)).difference(known)
    launched = set()
    for unit in load.units(found.target):
        if wanted.isdisjoint(unit.variants):
            continue
        trial = unit_trial(unit)
        tried = load._replace(programs=[(trial.ops, unit.decoding)])
        launched.update(tried.variants(found.target))
        with subtests.test(unit.name):
            assert trial.mismatch(found.backend) is None
    assert wanted and wanted <= launched


def test_the_model(found, subtests, tmp_path):
    check(found, subtests, workload(tmp_path))


OPTIONS = {
    "revision": lambda folder: "1017",
    "draft": sparse_files.write_draft,
    "vision": sparse_files.write_encoder,
}


@pytest.mark.parametrize("option", OPTIONS)
def test_what_an_option_adds(found, subtests, tmp_path, option):
    load = workload(tmp_path, **{option: OPTIONS[option](tmp_path)})
    check(found, subtests, load, known=workload(tmp_path).variants(found.target))
