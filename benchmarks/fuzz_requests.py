"""What fuzz.py starts from."""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


def in_base64(picture: Image.Image, kind: str = "PNG", **options: Any) -> str:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def image_block(data: str) -> dict[str, Any]:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


PNG = in_base64(Image.new("RGB", (5, 3)))
PNG_URL = f"data:image/png;base64,{PNG}"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 9},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1},
    },
    "required": ["name"],
    "$defs": {"day": {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["today", None]}]}},
}
FUNCTION = {"name": "tides", "description": "Tides.", "parameters": SCHEMA, "strict": True}
CUSTOM = {"name": "query", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
USER = {"role": "user", "content": "Hello"}
CALL = {"id": "a", "type": "function", "function": {"name": "tides", "arguments": '{"name": "x"}'}}
IMAGE = image_block(PNG)

_CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        USER,
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Noon."},
    ],
    "tools": [
        {"type": "function", "function": FUNCTION, "namespace": {"name": "sea"}},
        {"type": "custom", "custom": CUSTOM},
    ],
    "tool_choice": "required",
}
_RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "tides", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Noon."},
        {"type": "tool_search_call", "call_id": "b", "arguments": {}},
        {"type": "tool_search_output", "call_id": "b", "tools": [{"type": "custom", **CUSTOM}]},
    ],
    "tools": [
        {"type": "namespace", "name": "sea", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "tool_search", "execution": "client"},
    ],
    "text": {"format": {"type": "json_schema", "name": "out", "schema": SCHEMA}},
    "reasoning": {"effort": "none"},
}
_MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        USER,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}],
        },
    ],
    "tools": [{"name": "tides", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "tides"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
EXAMPLES: list[tuple[str, dict[str, Any]]] = [
    (CHAT, _CHAT),
    (CHAT, {"messages": [USER, {"role": "assistant", "content": "The", "prefix": True}]}),
    (CHAT, {"messages": [USER], "response_format": {"type": "json_object"}, "think": False}),
    (RESPONSES, _RESPONSES),
    (
        CHAT,
        {"messages": [USER | {"content": [{"type": "image_url", "image_url": {"url": PNG_URL}}]}]},
    ),
    (RESPONSES, {"input": "Hello"}),
    (RESPONSES, {"input": [USER | {"content": [{"type": "input_image", "image_url": PNG_URL}]}]}),
    (MESSAGES, _MESSAGES),
    (MESSAGES, {"messages": [USER, {"role": "assistant", "content": "The"}]}),
    (COMPLETIONS, {"prompt": ["One", [11, 12]], "echo": True, "logprobs": 1}),
    ("/tokenize", {"content": "Hello", "with_pieces": True}),
    ("/detokenize", {"tokens": [11, 12]}),
    ("/apply-template", _CHAT),
]
SETTINGS: dict[str, Any] = {
    "n": 2,
    "seed": -5,
    "temperature": 1e-30,
    "top_p": 0,
    "top_k": 1,
    "min_p": 1,
    "stop": ["a", ""],
    "logprobs": True,
    "top_logprobs": 20,
    "logit_bias": {"1": 100, "11": False},
    "repetition_penalty": 0.01,
    "frequency_penalty": -2,
    "ignore_eos": True,
    "thinking_budget": 0,
    "reasoning_effort": "max",
    "chat_template_kwargs": {"enable_thinking": False},
    "continue_final_message": True,
    "parallel_tool_calls": False,
    "tool_choice": "required",
    "grammar": 'root ::= "a" root?',
    "guided_json": SCHEMA,
    "guided_choice": ["yes", "é"],
    "structured_outputs": {"regex": "[0-9]{2}"},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "options": {"top_k": 3},
    "stream_options": {"include_usage": True},
    "return_progress": True,
    "echo": True,
}
ODD_VALUES: list[Any] = [
    *(None, True, False, 0, -1, 3, 2.5, 2**31, 2**64, -(2**63) - 1, 10**400, 1e308, float("nan")),
    *("", " ", "a", "\ud800", "\0", '"\r\n', "潮😀", "(", "#", "</think>", "<｜DSML｜", "x" * 300),
    *("user", "assistant", "tool", "none", "object", "string", "function", "custom", "image"),
    *([], {}, [[]], [None], [{}], [""], {"type": None}, {"$ref": "#"}, {"not": {}}),
]


def _ways_to_give(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for strict in (False, True):
        function = {"name": "f", "parameters": schema, "strict": strict}
        yield CHAT, {"messages": [USER], "tools": [{"type": "function", "function": function}]}
    yield MESSAGES, {"messages": [USER], "tools": [{"name": "f", "input_schema": schema}]}
    yield RESPONSES, {"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}}
    yield CHAT, {"messages": [USER], "guided_json": schema}  # it takes no room in the context


def _costly_schemas() -> dict[str, dict[str, Any]]:
    def chain(length: int, link: Any) -> dict[str, Any]:
        defs = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
        first = {"a": {"$ref": "#/$defs/d0"}}
        return {"type": "object", "properties": first, "$defs": defs | {f"d{length}": {}}}

    def object_of(properties: list[Any]) -> dict[str, Any]:
        return {"type": "object", "properties": {f"p{i}": p for i, p in enumerate(properties)}}

    patterns = [rf"^[\p{{L}}\p{{N}}_]{{1,{64 + i}}}$" for i in range(100)]
    return {
        "2,000 chained $refs": chain(2000, lambda ref: {"type": "array", "items": ref}),
        "2,000 bare $refs": chain(2000, lambda ref: ref),
        "doubling $refs": chain(30, lambda ref: {"allOf": [ref, {"anyOf": [ref, ref]}]}),
        "100 Unicode patterns": object_of([{"type": "string", "pattern": p} for p in patterns]),
        "a vast repeat": object_of([{"type": "string", "pattern": "((a{999}){999}){999}"}]),
        "a vast array": object_of([{"type": "array", "minItems": 10**9}]),
        "deep nesting": json.loads('{"items":' * 120 + "{}" + "}" * 120),
        "many values": {"enum": [{"": 0}] * 7000},
    }


def _costly_bodies() -> Iterator[tuple[str, str, dict[str, Any]]]:
    for name, schema in _costly_schemas().items():
        for path, body in _ways_to_give(schema):
            yield name, path, body
    text = "😀" + "x " * 500_000
    tools = [{"type": "function", "name": f"f{i}"} for i in range(4000)]
    group = {"type": "namespace", "name": "n", "description": "x" * 500_000, "tools": tools}
    dense = {"function": {"name": "f", "arguments": json.dumps({"a": [[[]]] * 10_000})}}
    calls = {"role": "assistant", "tool_calls": [dense] * 16}
    reference = {"type": "tool_reference", "tool_name": "f"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference] * 4000}
    found = {"messages": [{"role": "user", "content": [result]}]}
    scored = {"prompt": [[7] * 4000] * 3, "echo": True, "logprobs": 20}
    yield "a long text", CHAT, {"messages": [{"role": "user", "content": text}]}
    yield "a long text", "/tokenize", {"content": text, "with_pieces": True}
    yield "a long text", "/apply-template", {"messages": [{"role": "user", "content": text}]}
    yield "many messages", CHAT, {"messages": [{"role": "assistant"}] * 8000}
    yield "a repeated description", RESPONSES, {"input": "a", "tools": [group]}
    yield (
        "a repeated tool",
        MESSAGES,
        found | {"tools": [{"name": "f", "description": text[:500_000]}]},
    )
    yield "dense arguments", CHAT, {"messages": [USER, calls]}
    yield "many ids", "/detokenize", {"tokens": [0] * 100_000}
    yield "many prompts", COMPLETIONS, {"prompt": [[7]] * 40_000}
    yield "many scores", COMPLETIONS, scored
    yield "many answers", CHAT, {"messages": [USER], "n": 128, "top_logprobs": 20}
    yield "a deep grammar", COMPLETIONS, {"prompt": "a", "grammar": "root ::= " + "(" * 50_000}
    yield "a deep regex", COMPLETIONS, {"prompt": "a", "guided_regex": "(" * 9999 + ")" * 9999}


def _costly_images() -> Iterator[tuple[str, list[str]]]:
    def noise(side: int) -> str:
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        return in_base64(Image.fromarray(pixels), compress_level=0)

    large = noise(1100)
    yield "a vast blank image", [in_base64(Image.new("1", (8192, 8192)))]
    yield "many images", [PNG] * 700
    yield "large images", [large] * 6
    yield "an image near the body's limit", [noise(2800)]
    yield "the same, wrapped", [base64.encodebytes(base64.b64decode(noise(2800))).decode()]
    yield "a large image, cut short", [large[: len(large) // 8 * 4]]


def costly_requests() -> Iterator[tuple[str, str, bytes]]:
    for name, path, body in _costly_bodies():
        yield name, path, json.dumps(body | {"max_tokens": 2}).encode()
    for name, images in _costly_images():
        result = {"type": "tool_result", "content": list(map(image_block, images))}
        body = {"messages": [USER | {"content": [result]}], "max_tokens": 2}
        yield name, MESSAGES, json.dumps(body).encode()
    yield "a deep body", CHAT, b'{"messages":' + b"[" * 15_000
