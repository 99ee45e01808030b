"""The request log, ids, the alias and sampling defaults, and llama.cpp's own routes."""

import json
import logging
import re

import psutil
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from dsv41_stream import Engine, InputError
from dsv41_stream.server import create_app

SECRET = "swordfish"
MESSAGES = [{"role": "user", "content": SECRET * 20}]
GREEDY = {"prompt": "The tide", "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=256, contexts=1, threads=1, serving=True) as engine:
        yield engine


def client_of(engine, address=("10.0.0.7", 1), **options):
    """A client of the server, mounted under a prefix."""
    host = Starlette(routes=[Mount("/llm", create_app(engine, **options))])
    return TestClient(host, base_url="http://localhost/llm", client=address)


@pytest.fixture(scope="module")
def client(engine):
    return client_of(engine)


@pytest.fixture
def log(caplog):
    """Returns the lines so far, each as its fields."""
    caplog.set_level(logging.INFO, "dsv41_stream.server")

    def lines():
        texts = [each.getMessage() for each in caplog.records if each.name.startswith("dsv41")]
        assert all(text.isascii() and text.isprintable() and SECRET not in text for text in texts)
        return [dict(re.findall(r'(\w+)=("(?:\\.|[^"])*"|\S+)', text)) for text in texts]

    return lines


def test_each_request_has_one_line_with_its_figures_and_without_its_text(client, log):
    ask = {"messages": MESSAGES, "max_tokens": 4, "ignore_eos": True, "user": SECRET}
    client.post("/v1/chat/completions", json=ask)
    response = client.post("/v1/chat/completions", json=ask)
    for path in ("/health", "/metrics", "/"):
        client.get(path)
    refusal = client.post("/v1/messages", json={"messages": [{"role": SECRET, "content": "a"}]})
    assert SECRET in refusal.text

    _, line, refused = log()
    usage = response.json()["usage"]
    assert (line["id"], line["reply"]) == (response.headers["x-request-id"], response.json()["id"])
    assert (line["client"], line["api"]) == ("10.0.0.7", "/llm/v1/chat/completions")
    assert int(line["prompt_tokens"]) == usage["prompt_tokens"]
    assert int(line["reused_tokens"]) == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert (line["generated_tokens"], line["finish_reason"]) == ("4", "length")
    assert float(line["decode_tok_s"]) > 0 and 0 <= float(line["hit_rate"]) <= 1
    assert float(line["queue_seconds"]) <= float(line["seconds"]) and "prefill_tok_s" in line
    assert (refused["id"], refused["status"]) == (refusal.headers["request-id"], "400")


def test_a_client_may_choose_its_id_and_cannot_forge_a_field_or_a_line(engine, log):
    forged = 'x" status=200\nid=1 \x1b[2J\u2028'
    client = client_of(engine, (forged, 1))  # a proxy's header can name the client
    mine = client.get("/v1/models", headers={"x-request-id": "job-7"})
    other = client.get("/a%0Did=2%20status=200", headers={"x-request-id": "a status=200"})
    client.post("/completion", json=GREEDY | {"n_predict": 1, forged: 1})
    first, second, third = log()
    assert first["id"] == mine.headers["x-request-id"] == "job-7"
    assert second["id"] == other.headers["x-request-id"] and second["id"].startswith("req_")
    assert second["status"] == "404"
    assert json.loads(third["client"]) == json.loads(third["ignored"]) == forged


def test_the_alias_and_sampling_defaults_reach_every_api(engine):
    client = client_of(engine, alias="mine", temperature=0, max_tokens=2, ignore_eos=True, top_k=5)
    assert client.get("/v1/models").json()["data"][0]["id"] == "mine"
    for path, ask, field in [
        ("/v1/chat/completions", {"messages": MESSAGES}, "completion_tokens"),
        ("/v1/completions", {"prompt": "a"}, "completion_tokens"),
        ("/v1/responses", {"input": "a"}, "output_tokens"),
        ("/v1/messages", {"messages": MESSAGES}, "output_tokens"),
    ]:
        reply = client.post(path, json=ask).json()
        assert (reply["model"], reply["usage"][field]) == ("mine", 2)
    own = {"prompt": "a", "n_predict": 3, "top_k": -1}
    settings = client.post("/completion", json=own).json()["generation_settings"]
    assert (settings["n_predict"], settings["top_k"], settings["temperature"]) == (3, 0, 0)
    props = client.get("/props").json()
    assert props["model_alias"] == "mine"
    assert props["default_generation_settings"]["params"]["top_k"] == 5
    with pytest.raises(InputError, match="top_p"):
        create_app(engine, top_p=2)


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "num_predict"])
def test_a_limit_of_minus_one_outranks_every_default(engine, name):
    ask = GREEDY | {"prompt": [5] * 236, name: -1}
    reply = client_of(engine, max_tokens=2).post("/v1/completions", json=ask).json()
    assert reply["usage"]["completion_tokens"] > 16


def test_metrics_have_the_process(client):
    resident = re.search(r"^process_resident_memory_bytes (\S+)", client.get("/metrics").text, re.M)
    assert float(resident[1]) == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)


def test_props(client, engine):
    props = client.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["temperature"], props["total_slots"]) == (
        256,
        1,
        1,
    )
    assert props["bos_token"] == engine.decode(engine.prefix)
    assert props["modalities"]["vision"] is props["is_sleeping"] is False


def test_completion_gives_the_same_answer_whole_and_streamed(client, engine):
    ask = GREEDY | {"n_predict": 6, "n_probs": 2, "return_tokens": True}
    text = client.post("/v1/completions", json=ask).json()["choices"][0]["text"]
    whole = client.post("/completion", json=ask).json()
    assert (whole["content"], whole["stop"], whole["stop_type"]) == (text, True, "limit")
    assert whole["tokens_predicted"] == whole["timings"]["predicted_n"] == len(whole["tokens"]) == 6
    assert whole["prompt"].endswith("The tide") and not whole["truncated"]
    probabilities = whole["completion_probabilities"]
    assert [each["top_logprobs"][0]["id"] for each in probabilities] == whole["tokens"]

    streaming = {"stream": True, "return_progress": True, "cache_prompt": False}
    lines = client.post("/completion", json=ask | streaming).text.split("\n\n")[:-1]
    *pieces, last = (json.loads(line.removeprefix("data: ")) for line in lines)  # and no [DONE]
    assert "".join(piece["content"] for piece in pieces) == text
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
    assert pieces[0]["prompt_progress"]["total"] == whole["tokens_evaluated"]
    assert last["stop"] and not last["content"] and not any(piece["stop"] for piece in pieces)

    word = text[-1]
    fields = ["stop_type", "stopping_word", "generation_settings/n_predict", "absent"]
    stopped = client.post("/completion", json=ask | {"stop": [word], "response_fields": fields})
    assert stopped.json() == dict(zip(fields, ["word", word, 6], strict=False))


def test_completion_takes_ids_among_texts_and_has_its_own_errors(client, engine):
    def prompt_of(prompt):
        return client.post("/completion", json={"prompt": prompt, "n_predict": 0}).json()["prompt"]

    ids = engine.encode(" tide")
    assert prompt_of(["The", *ids]) == prompt_of(["The tide"]) == prompt_of("The tide")
    assert prompt_of([*ids, "s"]) == prompt_of([[*ids, "s"]]) == " tides"  # with no BOS
    ask = GREEDY | {"n_predict": 3}
    alone = client.post("/completion", json=ask).json()["content"]
    several = client.post(
        "/completion", json=ask | {"prompt": [ids, "The tide"], "n_cmpl": 2}
    ).json()
    assert [each["index"] for each in several] == [0, 1, 2, 3] and several[1]["prompt"] == " tide"
    assert several[2]["content"] == several[3]["content"] == alone
    for prompt, kind in [([5] * 300, "exceed_context_size"), ([5, [6]], "invalid_request")]:
        error = client.post("/completion", json={"prompt": prompt}).json()["error"]
        assert (error["code"], error["type"]) == (400, f"{kind}_error")
