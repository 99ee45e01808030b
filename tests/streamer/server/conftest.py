"""One engine and one server for each test file that does not define its own."""

import pytest
from serving import serving

from dsv41_stream import Engine


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=4096, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine) as clients:
        yield clients
