"""What the server gets from the engine: batches, a prompt that outlives its client, the budget."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from chatting import Script, prose, user, wait_for
from serving import CHAT, RESPONSES, serve_command, serving

from dsv41_stream import Engine
from dsv41_stream.core.request import ChatRequest
from dsv41_stream.tools.synth import write_model

ASK = {"messages": [user("Hello")], "reasoning_effort": "none", "max_tokens": 4}
PATTERNS = {
    f"p{i}": {"type": "string", "pattern": rf"^[\p{{L}}\p{{N}}_]{{1,{64 + i}}}$"}
    for i in range(100)
}


def ways_to_give(schema):
    for strict in (False, True):
        function = {"name": "f", "parameters": schema, "strict": strict}
        yield {"tools": [{"type": "function", "function": function}]}
    yield {"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}
    yield {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    yield {"guided_json": schema}


def test_requests_share_decode_steps_and_the_metrics_say_so(small, monkeypatch):
    with (
        Engine.open(small, context_length=256, contexts=3, threads=1, draft="off") as engine,
        serving(engine) as clients,
        ThreadPoolExecutor(4) as threads,
    ):
        script = Script(engine, monkeypatch)
        script.text = prose(0, 40)
        script.gate.clear()
        asks = [ASK | {"messages": [user(str(i))], "max_tokens": 40} for i in range(4)]
        replies = [threads.submit(clients.post, CHAT, **ask) for ask in asks]
        try:
            wait_for(lambda: len(script.prompts) == 4 and clients.metrics()["requests_running",])
        finally:
            script.gate.set()
        texts = [reply.result()["choices"][0]["message"]["content"] for reply in replies]
        metrics = clients.metrics()
    assert texts == [script.text] * 4
    assert metrics["decode_rows_total",] == metrics["decode_tokens_total",] == 4 * 39
    assert 2 * 39 <= metrics["decode_steps_total",] < 3 * 39


@pytest.mark.parametrize(
    ("length", "wave"), [(1200, 64), pytest.param(12_000, 512, marks=pytest.mark.slow)]
)
def test_a_retry_after_a_hang_up_resumes_the_prompt(small, length, wave):
    ask = ASK | {"messages": [user(prose(0, length))], "seed": 1, "return_progress": True}

    def hold_at_three_quarters(record):
        """Until the server has seen the socket close, however fast the engine is."""
        if engine.stats().prefill_tokens > 0.75 * length + wave:
            wait_for(lambda: any("finish_reason=hung_up" in line for line in clients.log))

    options = {"context_length": 2 * length, "wave": wave, "on_record": hold_at_three_quarters}
    with Engine.open(small, threads=1, **options) as engine, serving(engine) as clients:
        with clients.sent(ask | {"stream": True}) as link, link.getresponse() as response:
            for line in response:
                done = re.search(rb'"processed":(\d+)', line)
                if done and int(done[1]) >= 0.75 * length:
                    break
        wait_for(lambda: not clients.metrics()["requests_running",])
        retry = clients.post(CHAT, **ask)
        assert 0.75 * length - wave <= retry["timings"]["cache_n"] < length
        assert engine.stats().prefill_tokens == retry["usage"]["prompt_tokens"]
        assert retry["choices"] == clients.post(CHAT, **ask, cache_prompt=False)["choices"]


def test_a_client_that_leaves_at_the_last_event_was_answered(small, monkeypatch):
    finish = ChatRequest.finish

    def finish_late(request, error=None):
        wait_for(lambda: any("reply=resp_" in line for line in clients.log))
        finish(request, error)

    monkeypatch.setattr(ChatRequest, "finish", finish_late)
    with Engine.open(small, context_length=256, threads=1) as engine, serving(engine) as clients:
        ask = {"input": "?", "max_output_tokens": 2, "ignore_eos": True, "stream": True}
        with clients.sent(ask, RESPONSES) as link, link.getresponse() as response:
            assert any(b"response.incomplete" in line for line in response)
    assert "generated_tokens=2 " in clients.log[-1]


def test_thousands_of_chained_refs_are_answered_or_refused(small):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)}
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": links | {"d2000": {}}}
    with (
        Engine.open(small, context_length=131072, contexts=1) as engine,
        serving(engine) as clients,
    ):
        as_text, *enforced = ways_to_give(schema)
        assert "d1999" in clients.post("/apply-template", **ASK, **as_text)["prompt"]
        for fields in enforced:
            status, reply = clients.fetch(ASK | fields)
            assert status == 400 and "64 levels" in reply["error"]["message"]


@pytest.mark.slow
def test_heavy_schemas_with_the_real_vocabulary_stay_inside_330m(shared, tmp_path):
    model = write_model(tmp_path / "real.gguf", "small", tokenizer=shared / "data/tokenizer.json")
    wide = {f"o{i}": {"properties": {f"p{i}_{j}": {} for j in range(500)}} for i in range(6)}
    asks = [ASK | fields for fields in ways_to_give({"type": "object", "properties": PATTERNS})]
    asks += [ASK | {"guided_json": {"properties": wide}, "max_tokens": 30}] * 4
    flags = ("--mem-budget", "352M", "--context-length", 8192)  # about the least that it plans
    with serve_command(model, *flags) as clients, ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(clients.fetch, asks))
        status = Path(f"/proc/{clients.pid}/status").read_text()
    model.unlink()
    assert {code for code, _ in replies} == {200}, json.dumps(replies)
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 < 330 << 20
