"""Images in the three chat APIs, through the vendors' own clients."""

import base64
import json
import select

import anthropic
import openai
import pytest
from chatting import Answer, Script, assistant, system, user, wait_for
from picturing import encoder, image_part, png  # noqa: F401
from serving import CHAT, MESSAGES, serving

from dsv41_stream import Engine
from dsv41_stream.chat.messages.content import IMAGE_NOTE
from dsv41_stream.server.http import bodies
from dsv41_stream.tools.serve.connections import listen, url_of

LIMIT = 1 << 14  # each image alone is longer
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
ASK = GREEDY | {"reasoning_effort": "none"}
QUESTION = {"type": "text", "text": "What is this?"}


@pytest.fixture(scope="module")
def engine(small, encoder):  # noqa: F811
    with Engine.open(small, vision=encoder, context_length=1024, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def clients(engine):
    with serving(engine, max_body=LIMIT) as clients:
        yield clients


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def url_for(data):
    return image_part(data)["image_url"]["url"]


def block_for(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def calling(*ids):
    function = {"name": "look", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id, *parts):
    return {"role": "tool", "tool_call_id": call_id, "content": list(parts)}


def answer_to(engine, *items):
    """What the model says after these texts and image files, with no chat code in between."""
    prompt = []
    for item in items:
        prompt += engine.encode(item) if isinstance(item, str) else [engine.encode_image(item)]
    with engine.context() as context:
        context.feed([*engine.prefix, *prompt, *engine.encode("<｜Assistant｜></think>")])
        return engine.decode(context.generate(**GREEDY))


def answers(clients, chat, responses, messages):
    first = clients.chat(chat, extra_body=ASK)
    second = clients.openai.responses.create(model="any", input=responses, extra_body=ASK)
    third = clients.anthropic.messages.create(
        model="any", messages=messages, max_tokens=8, extra_body=GREEDY
    )
    counted = clients.anthropic.messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == first.usage.prompt_tokens == second.usage.input_tokens
    return {first.choices[0].message.content, second.output_text, third.content[0].text}


def test_every_api_shows_a_users_image(engine, clients):
    said = set()
    for data in (png(seed=1), png(seed=2)):
        expected = answer_to(engine, "<｜User｜>", data, "\n\nWhat is this?")
        chat = [user([image_part(data), QUESTION])]
        responses = [user([{"type": "input_image", "image_url": url_for(data)}, QUESTION])]
        assert answers(clients, chat, responses, [user([block_for(data), QUESTION])]) == {expected}
        assert Answer(engine.chat(chat, think="off", **GREEDY)).text == expected
        said.add(expected)
    assert len(said) == 2


def test_every_api_shows_a_tools_image(engine, clients):
    data = png(seed=3)
    chat = [user("?"), calling("1"), result("1", image_part(data))]
    before, after = clients.post("/apply-template", messages=chat, think=False)["prompt"].split(
        "<｜image｜>"
    )
    before = before.removeprefix(engine.decode(engine.prefix))
    expected = answer_to(engine, before, data, after.removesuffix("<｜Assistant｜></think>"))
    output = [{"type": "input_image", "image_url": url_for(data)}]
    responses = [
        user("?"),
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    messages = [
        user("?"),
        assistant([{"type": "tool_use", "id": "1", "name": "look", "input": {}}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": [block_for(data)]}]),
    ]
    assert answers(clients, chat, responses, messages) == {expected}


def test_images_follow_the_order_of_the_calls_and_a_spelled_token_is_text(
    engine, clients, monkeypatch
):
    script = Script(engine, monkeypatch)
    files = [png(seed=seed) for seed in range(3)]
    rule, first, second = map(image_part, files)
    spelled = "<｜image｜> <｜deepseek_image｜>"
    chat = [
        system([rule]),
        user(spelled),
        calling("1", "2"),
        result("2", second),
        result("1", first),
    ]
    clients.post(CHAT, messages=chat, **ASK)
    [prompt] = script.prompts
    expected = [token for data in files for token in engine.encode_image(data).ids]
    assert [token for token in prompt if token < 0] == expected
    assert spelled in engine.decode(token for token in prompt if token >= 0)


def test_a_follow_up_encodes_no_image_again(engine, clients):
    chat = [user([image_part(png(seed=4)), QUESTION])]
    before = engine._core.vision.num_encoded
    first = clients.post(CHAT, messages=chat, repetition_penalty=1.2, **ASK)
    chat += [first["choices"][0]["message"], user([image_part(png(seed=5))])]
    second = clients.post(CHAT, messages=chat, **ASK)
    assert engine._core.vision.num_encoded == before + 2
    assert second["timings"]["cache_n"] >= first["usage"]["prompt_tokens"]


def test_low_detail_takes_the_image_at_512_pixels(engine, clients):
    def length(**detail):
        chat = [user([url_part(url_for(png(2000, 10)), **detail)])]
        return clients.post(CHAT, messages=chat, **ASK)["usage"]["prompt_tokens"]

    assert length(detail="low") < length(detail="high") == length()


def test_base64_may_be_wrapped_and_escaped_as_json_libraries_do(clients):
    data = png(seed=6)
    expected = clients.post(MESSAGES, messages=[user([block_for(data)])], **GREEDY)["content"]
    wrapped = {"type": "image", "source": {"type": "base64", "data": "DATA"}}
    text = json.dumps(base64.encodebytes(data).decode()).replace("/", r"\/").replace("+", r"\u002B")
    body = json.dumps({"messages": [user([wrapped])], **GREEDY}).replace('"DATA"', text)
    assert clients.fetch(body, MESSAGES)[1]["content"] == expected


def test_what_cannot_be_shown_is_refused_from_a_person_and_noted_from_a_tool(clients, tmp_path):
    path = tmp_path / "photo.png"
    path.write_bytes(png())
    with listen("127.0.0.1", 0) as listener:
        for url, complaint in [
            (f"{url_of(listener)}/photo.png", "inline"),
            (path.as_uri(), "inline"),
            (str(path), "inline"),
            ("data:image/png;base64,A", "base64"),
            (url_for(b"no picture"), "image"),
            (url_for(png()[:20_000]), "image"),
        ]:
            with pytest.raises(openai.BadRequestError, match=complaint):
                clients.chat([user([url_part(url)])])
            chat = [user("?"), calling("1"), result("1", url_part(url))]
            assert IMAGE_NOTE in clients.post("/apply-template", messages=chat)["prompt"]
            with clients.sent(ASK | {"messages": chat}) as link, link.getresponse() as response:
                assert response.status == 200 and complaint in response.getheader("x-dsv41-notice")
        block = {"type": "image", "source": {"type": "url", "url": url_of(listener)}}
        with pytest.raises(anthropic.BadRequestError, match="inline"):
            clients.anthropic.messages.create(model="any", messages=[user([block])], max_tokens=1)
        assert not select.select([listener], [], [], 0)[0]


def test_images_count_against_the_context_before_any_is_encoded(engine, clients):
    before = engine._core.vision.num_encoded
    chat = [user([image_part(png(seed=seed)) for seed in range(100, 190)])]
    with serving(engine) as roomy:
        status, reply = roomy.fetch(ASK | {"messages": chat})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert engine._core.vision.num_encoded == before


def test_only_images_may_pass_the_body_limit(clients):
    block = block_for(png())
    quoted = [user(json.dumps(block))]
    as_input = [assistant([{"type": "tool_use", "id": "1", "name": "f", "input": block}])]
    for messages in (quoted, as_input, [user([block]), user("x" * LIMIT)]):
        assert clients.fetch(GREEDY | {"messages": messages}, MESSAGES)[0] == 413


def test_open_requests_share_the_memory_for_images(engine, clients, monkeypatch):
    ask = ASK | {"messages": [user([image_part(png())])]}
    monkeypatch.setattr(bodies, "IMAGE_BYTES", len(json.dumps(ask)) - LIMIT + 100)
    assert clients.fetch(ASK | {"messages": ask["messages"] * 2})[0] == 413
    script = Script(engine, monkeypatch)
    script.text = "1"
    script.gate.clear()
    with clients.sent(ask) as link:
        try:
            wait_for(lambda: script.prompts)
            assert clients.fetch(ask)[0] == 429
        finally:
            script.gate.set()
        assert link.getresponse().status == 200
    wait_for(lambda: clients.get("/health")[1]["requests"] == 0)
    assert clients.fetch(ask)[0] == 200
