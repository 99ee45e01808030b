"""The APIs' other fields and routes: logprobs, choices, streamed calls, grammars, tokens."""

import json

import numpy as np
import pytest
from chatting import END, SCHEMA, TOOLS, Answer, Script, assistant, prose, user, wait_for
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, serving

from dsv41_stream import Engine
from dsv41_stream.server.apis.custom_tools import CustomInputStream

ASK = {"messages": [user("Hello")], "reasoning_effort": "none", "max_tokens": 8}
TEXT = 'say "é"\n\\ 潮 😀'
FUNCTION = {"type": "function", "name": "tides", "parameters": SCHEMA}


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, context_length=4096, threads=1, wave=64) as engine:
        yield engine


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine, keep_alive=600) as clients:
        yield clients


@pytest.fixture
def script(engine, monkeypatch):
    return Script(engine, monkeypatch)


def call_of(name, parameter, value):
    return (
        f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{name}">\n'
        f'<｜DSML｜ parameter name="{parameter}" string="true">{value}</｜DSML｜ parameter>\n'
        f"</｜DSML｜ invoke>\n</｜DSML｜ calls>{END}"
    )


def content_of(reply):
    return reply["choices"][0]["message"]["content"]


def scores(engine, tokens):
    with engine.context() as context:
        return context.score(tokens)


def test_an_echo_scores_each_prompt_as_the_library_does(engine, clients):
    prompts = [[0, *engine.encode(prose(seed, length))] for seed, length in enumerate((150, 3))]
    ask = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    reply = clients.post(COMPLETIONS, **ask)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    assert reply["usage"]["prompt_tokens"] == 155
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs = choice["logprobs"]
        first, *rest, generated = logprobs["token_logprobs"]
        assert first is None and choice["text"].startswith(engine.decode(prompt))
        np.testing.assert_allclose(rest, scores(engine, prompt), atol=1e-5)
        assert generated == max(logprobs["top_logprobs"][-1].values())
        for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[
            :-1
        ]:
            assert choice["text"].startswith(token, offset)
    chunks = [event["choices"][0] for event in clients.events(COMPLETIONS, **ask)]
    streamed = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
    assert streamed == [
        v for choice in reply["choices"] for v in choice["logprobs"]["token_logprobs"]
    ]


def test_an_echo_of_text_leaves_out_the_added_bos(clients):
    choice = clients.post(COMPLETIONS, prompt="12", echo=True, logprobs=0, max_tokens=0)["choices"][
        0
    ]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("12", [0, 0, 1])


def test_chat_logprobs_are_the_models_own(engine, clients):
    ask = ASK | {"logprobs": True, "top_logprobs": 3, "seed": 1, "ignore_eos": True}
    entries = clients.post(CHAT, **ask)["choices"][0]["logprobs"]["content"]
    prompt = clients.post("/tokenize", **ASK)["tokens"]
    end = Answer(
        engine.chat(ASK["messages"], think="off", max_tokens=8, seed=1, ignore_eos=True)
    ).end
    expected = scores(engine, [*prompt, *end.tokens])[-8:]
    np.testing.assert_allclose([entry["logprob"] for entry in entries], expected, atol=1e-5)
    spelled = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert spelled.decode(errors="replace") == engine.decode(end.tokens)
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    chunks = [event["choices"][0]["logprobs"] for event in clients.events(CHAT, **ask)]
    assert [entry for chunk in chunks if chunk for entry in chunk["content"]] == entries


def test_responses_give_logprobs_for_the_text_alone(clients, script):
    script.text = f"Hm.</think>Yes 潮.{END}"
    reply = clients.openai.responses.create(model="any", input="?", top_logprobs=1)
    logprobs = reply.output[1].content[0].logprobs
    assert b"".join(bytes(entry.bytes) for entry in logprobs).decode() == "Yes 潮."


def test_n_answers_differ_and_prefill_the_prompt_once(engine, clients):
    ask = ASK | {"messages": [user(prose(5, 100))], "ignore_eos": True}
    before = engine.stats()
    reply = clients.post(CHAT, **ask, n=3, seed=10)
    after = engine.stats()
    assert after.prefill_tokens - before.prefill_tokens < 120
    assert after.decode_steps - before.decode_steps < 2 * 7  # not 7 for each choice
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert texts == [content_of(clients.post(CHAT, **ask, seed=seed)) for seed in (10, 11, 12)]
    assert len(set(texts)) == 3 and reply["usage"]["completion_tokens"] == 24
    with clients.openai.chat.completions.stream(
        model="any", messages=ask["messages"], n=3, seed=10, extra_body=ask
    ) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [choice.message.content for choice in choices] == texts
    assert clients.fetch(ASK | {"n": 2}, MESSAGES)[0] == 400


def test_one_bad_prompt_refuses_the_whole_list(clients):
    status, reply = clients.fetch({"prompt": ["1", prose(0, 5000)], "stream": True}, COMPLETIONS)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_bias_and_penalties_reach_the_sampler(engine, clients):
    (seven,) = engine.encode("7")
    biased = ASK | {"temperature": 0, "logit_bias": {str(seven): 50}}
    assert content_of(clients.post(CHAT, **biased)) == "7" * 8
    for penalty in (
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
        "repeat_penalty",
    ):
        assert content_of(clients.post(CHAT, **biased, **{penalty: 100})).count("7") <= 1
    ollama = ASK | {"max_tokens": None, "options": {"num_predict": 2, "logit_bias": [[seven, 99]]}}
    assert content_of(clients.post(CHAT, **ollama)) == "77"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"guided_choice": ["high tide"]}),
        (CHAT, {"structured_outputs": {"regex": "high tide"}}),
        (CHAT, {"response_format": {"type": "regex", "regex": "high tide"}}),
        (COMPLETIONS, {"grammar": 'root ::= "high" " " "tide"'}),
        (CHAT, {"guided_json": '{"const": "high tide"}'}),
        (CHAT, {"format": {"const": "high tide"}}),
        (
            COMPLETIONS,
            {"response_format": {"type": "json_schema", "schema": {"const": "high tide"}}},
        ),
        (
            MESSAGES,
            {
                "output_config": {
                    "format": {"type": "json_schema", "schema": {"const": "high tide"}}
                }
            },
        ),
    ],
)
def test_each_clients_way_to_constrain_an_answer(clients, path, fields):
    reply = clients.post(path, **ASK | {"max_tokens": 60, "prompt": "1", "seed": 0}, **fields)
    assert "high tide" in json.dumps(reply.get("choices") or reply["content"])


def test_a_thinking_budget_ends_the_reasoning(clients, engine):
    thinking = {"type": "enabled", "budget_tokens": 5}
    bias = {str(engine.encode("7")[0]): 99}
    reply = clients.post(MESSAGES, **ASK, thinking=thinking, logit_bias=bias)
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == ["77777", "77"]


def test_a_final_message_is_continued(clients, script):
    script.text = f" sea{END}"
    messages = [user("?"), assistant("The")]
    reply = clients.post(CHAT, messages=messages, continue_final_message=True)
    assert script.prompt.endswith("</think>The") and content_of(reply) == " sea"


def test_arguments_stream_as_they_are_written(clients, script):
    value = prose(0, 30)
    script.text = call_of("tides", "harbour", value)
    ask = ASK | {"max_tokens": None, "input": "?"}
    chunks = clients.events(CHAT, **ask, tools=TOOLS)
    calls = [chunk["choices"][0]["delta"].get("tool_calls") for chunk in chunks]
    responses = clients.events(RESPONSES, **ask, tools=[FUNCTION])
    blocks = clients.events(MESSAGES, **ask, tools=[{"name": "tides", "input_schema": SCHEMA}])
    for pieces in (
        [call[0]["function"]["arguments"] for call in calls if call],
        [e["delta"] for e in responses if e["type"] == "response.function_call_arguments.delta"],
        [e["delta"].get("partial_json", "") for e in blocks if e["type"] == "content_block_delta"],
    ):
        assert len(pieces) >= 30 and json.loads("".join(pieces)) == {"harbour": value}


def test_a_call_that_is_cut_short_is_never_done(clients, script):
    script.text = call_of("tides", "harbour", prose(0, 100))
    ask = ASK | {"max_tokens": 130, "input": "?"}
    events = clients.events(RESPONSES, **ask, tools=[FUNCTION])
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert "function_call_arguments.delta" in kinds and "output_item.done" not in kinds
    assert (kinds[-1], events[-1]["response"]["output"]) == ("incomplete", [])
    reply = clients.post(MESSAGES, **ask, tools=[{"name": "tides", "input_schema": SCHEMA}])
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")


def test_custom_tools_take_free_text(clients, script):
    script.text = call_of("query", "input", TEXT)
    ask = ASK | {"max_tokens": None, "input": "?"}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tool = {"type": "custom", "name": "query", "format": grammar}
    events = clients.events(RESPONSES, **ask, tools=[tool])
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert (
        len(deltas) > 5 and "".join(deltas) == events[-1]["response"]["output"][0]["input"] == TEXT
    )
    assert "start: /.+/" in script.prompt
    with clients.sent(ask | {"tools": [{"type": "custom", "custom": tool}]}) as link:
        response = link.getresponse()
        (call,) = json.load(response)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "query", "input": TEXT})
    assert "'query' is not enforced" in response.getheader("x-dsv41-notice")
    wait_for(lambda: any("'query' is not enforced" in line for line in clients.log))


@pytest.mark.parametrize("escaped", [False, True])
def test_a_custom_tools_text_survives_any_cut(escaped):
    stream = CustomInputStream()
    assert "".join(map(stream.push, json.dumps({"input": TEXT}, ensure_ascii=escaped))) == TEXT


def test_a_namespace_comes_back_apart_from_the_name(clients, script):
    script.text = call_of("sea::tides", "harbour", "Brest")
    reply = clients.post(
        CHAT, **ASK | {"max_tokens": None}, tools=[TOOLS[0] | {"namespace": "sea"}]
    )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["namespace"], call["function"]["name"]) == ("sea", "tides")


def test_fields_without_effect_are_logged(clients):
    template = {"thinking": False, "colour": 1}
    reply = clients.post(CHAT, **ASK, model="x", mirostat=2, top_k=3, chat_template_kwargs=template)
    logged = f"reply={reply['id']} ignored=mirostat,chat_template_kwargs.colour"
    wait_for(lambda: any(line.endswith(logged) for line in clients.log))


def test_text_and_tokens_convert_for_clients_of_llama_cpp_and_vllm(engine, clients, script):
    tokens = engine.encode(f"<think>{TEXT}")
    assert clients.post("/tokenize", content=f"<think>{TEXT}")["tokens"] == tokens
    reply = clients.post("/tokenize", prompt=f"<think>{TEXT}")
    assert reply == {"tokens": [0, *tokens], "count": len(tokens) + 1, "max_model_len": 4096}
    pieces = clients.post("/tokenize", content="1潮", with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in pieces] == ["1", [0xE6], [0xBD], [0xAE]]
    assert set(clients.post("/detokenize", tokens=tokens).values()) == {f"<think>{TEXT}"}
    assert clients.fetch({"tokens": [-1]}, "/detokenize")[0] == 400
    assert clients.get("/tokenizer_info")[1]["eos_token"] == END
    clients.post("/chat/completions", **ASK, tools=TOOLS)
    assert clients.post("/apply-template", **ASK, tools=TOOLS)["prompt"] == script.prompt
    too_long = [user(prose(0, 5000))]
    assert clients.post("/messages/count_tokens", messages=too_long)["input_tokens"] == 5004


def test_a_stream_reports_its_prompt_and_its_speed(clients):
    ask = ASK | {"messages": [user(prose(6, 300))], "ignore_eos": True}
    events = clients.events(CHAT, **ask, return_progress=True)
    steps = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    processed = [step["processed"] for step in steps]
    assert len(set(processed)) > 3 and processed == sorted(processed)
    assert processed[-1] == steps[0]["total"] == 304
    timings = events[-1]["timings"]
    assert (timings["cache_n"] + timings["prompt_n"], timings["predicted_n"]) == (304, 8)
    assert timings["prompt_ms"] > 0 and timings["predicted_per_second"] > 0
    assert clients.post(CHAT, **ask)["timings"]["cache_n"] == 303
    assert clients.post(CHAT, **ask, cache_prompt=False)["timings"]["cache_n"] == 0


def test_metrics_count_requests_tokens_and_reuse(engine):
    with serving(engine) as clients:
        usages = [clients.post(CHAT, **ASK)["usage"] for _ in range(2)]
        clients.fetch({})
        found = clients.metrics()
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert found["prefill_tokens_total",] == engine.stats().prefill_tokens
    assert found["prompt_tokens_total",] == 2 * usages[0]["prompt_tokens"]
    assert found["reused_tokens_total",] == reused > 0
    assert (found["requests_total", "answered"], found["requests_total", "refused"]) == (2, 1)
    assert found["time_to_first_token_seconds_count",] == found["queue_seconds_count",] == 2
    assert found["answer_seconds_sum",] > 0 and found["requests_waiting",] == 0
