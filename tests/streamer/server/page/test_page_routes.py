"""What the server gives the page. `test_page.py` has the page itself, in a browser."""

import pytest
from chatting import user
from starlette.testclient import TestClient

from dsv41_stream import Engine
from dsv41_stream.server import create_app

ASK = {"messages": [user("Hi")], "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, cache_slots=40, threads=1) as engine:
        yield engine


def test_only_the_pages_own_files_need_no_key(engine):
    client = TestClient(create_app(engine, api_keys=["k"]))
    page = client.get("/")
    assert (
        "<title>" in page.text and "default-src 'none'" in page.headers["content-security-policy"]
    )
    assert client.get("/", headers={"if-none-match": page.headers["etag"]}).status_code == 304
    library = client.get("/page/vendor/markdown-it.esm.min.mjs")
    assert library.headers["content-type"].startswith("text/javascript")
    assert client.get("/page/%2e%2e/files.py").status_code == 404
    assert client.get("/live").status_code == 401


def test_a_server_without_keys_takes_requests_from_its_own_page_alone(engine):
    client = TestClient(create_app(engine), base_url="http://192.0.2.1:8000")
    for origin, status in [
        ("http://192.0.2.1:8000", 200),
        ("http://192.0.2.1", 403),
        ("null", 403),
    ]:
        assert (
            client.post("/chat/completions", json=ASK, headers={"origin": origin}).status_code
            == status
        )


def test_the_map_shows_each_slot_and_looking_wakes_nothing(engine):
    client = TestClient(create_app(engine, alias="tide"))
    client.post("/chat/completions", json=ASK)
    live = client.get("/live").json()
    digits = "".join(live["cache_map"])
    assert len(live["cache_map"]) == 4 and len(digits) - digits.count("0") == 40
    assert len(set(digits)) > 5 and live["model"] == "tide"
    assert live["stats"]["decode_tokens"] == engine.stats().decode_tokens > 0
    engine.sleep()
    assert client.get("/live").json()["cache_map"] is None and engine.is_sleeping
