import pytest
from ranks import Followers


@pytest.fixture(scope="session")
def followers():
    pytest.importorskip("torch")
    followers = Followers()
    yield followers
    followers.close()
