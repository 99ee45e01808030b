"""Enforced output, from random weights that know no JSON."""

import json
import random
import re

import jsonschema
import pytest
from chatting import END, Answer, assistant, user
from drafting import always_verify
from narrow_granite import END as GRANITE_END
from playing import schema_format, tool

from dsv41_stream import Engine, InputError
from dsv41_stream.api.options import split_chat_options
from dsv41_stream.grammar import context
from dsv41_stream.sampling.params import Grammar, SamplingParams
from dsv41_stream.tools.synth import write_model

LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^[a-c]{2}-\d$"},
    {"type": "string", "pattern": "x|y", "maxLength": 3},
    {"type": "string", "format": "time"},
    {"enum": ["ebb", 'a "flood"', "潮", 3, None]},
    {"const": [1, {"a": "</"}]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 300, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": ["boolean", "null"]},
    {"$ref": "#/definitions/chain"},
]
CHAIN = {"type": "object", "properties": {"n": {"$ref": "#/definitions/chain"}}}


def random_schema(rng, depth):
    kind = rng.choice(["leaf", "leaf", "array", "union", "object"]) if depth else "leaf"
    if kind == "array":
        items = random_schema(rng, depth - 1)
        return {"type": "array", "items": items, "minItems": rng.randint(0, 1), "maxItems": 2}
    if kind == "union":
        return {"anyOf": [random_schema(rng, depth - 1) for _ in range(2)]}
    return random_object(rng, depth - 1) if kind == "object" else rng.choice(LEAVES)


def random_object(rng, depth):
    keys = rng.sample(["a", "ab", "é", "x y", "type"], rng.randint(1, 3))
    return {
        "type": "object",
        "description": "Anything",
        "properties": {key: random_schema(rng, depth) for key in keys},
        "required": rng.sample(keys, rng.randint(1, len(keys))),
        "additionalProperties": rng.choice([False, False, {"type": "boolean"}]),
    }


def seeded_schema(seed):
    chain = CHAIN | {"additionalProperties": False}
    return random_object(random.Random(seed), 2) | {"definitions": {"chain": chain}}


def hurry(engine):
    """Left alone, random weights seldom close a string. This only makes them likelier to."""
    v41 = len(engine.encode(END)) == 1
    closers = {'"': 5, "}": 5, "]": 5, ",": 3, END if v41 else GRANITE_END: 9}
    closers |= {"<": 6, "/": 7, "｜DSML｜": 6, "c": 2} if v41 else {}
    closers |= dict.fromkeys(" \n\r\t", -4)
    return {engine.encode(text)[0]: bias for text, bias in closers.items()}


def finish_closers(engine):
    """A string in a call ends only with three tokens in a row."""
    closer = engine.encode("<") + engine.encode("/") + engine.encode("｜DSML｜")

    def nudge(generated, logits):
        for length in (1, 2):
            if generated[-length:].tolist() == closer[:length]:
                logits[closer[length]] += 5
        return logits

    return nudge


def ask(engine, seed=0, **options):
    options.setdefault("logits_processors", [finish_closers(engine)])
    options = {"think": "off", "max_tokens": 1500, "logit_bias": hurry(engine), **options}
    return Answer(engine.chat([user("?")], seed=seed, temperature=1, **options))


@pytest.fixture(scope="module")
def v41(small):
    with Engine.open(small, context_length=4096, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def v4(small_v4):
    with Engine.open(small_v4, context_length=4096, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def granite(narrow_granite):
    with Engine.open(narrow_granite, context_length=4096, threads=1) as engine:
        yield engine


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(2, 12))
@pytest.mark.parametrize("model", ["v41", "granite"])
def test_an_answer_matches_its_schema(request, model, seed):
    schema = seeded_schema(seed)
    thinking = {"think": "low", "thinking_budget": 5} if seed % 2 else {}
    engine = request.getfixturevalue(model)
    answer = ask(engine, seed, response_format=schema_format(schema), **thinking)
    assert answer.end.reason == "stop"
    jsonschema.validate(json.loads(answer.text), schema)


@pytest.mark.parametrize("seed", seeds(1, 8))
@pytest.mark.parametrize("model", ["v41", "v4", "granite"])
def test_a_forced_call_matches_its_schema(request, model, seed):
    offered = {"f": seeded_schema(100 + seed), "g": seeded_schema(200 + seed)}
    tools = [tool("f", offered["f"]), tool("g", offered["g"], strict=False)]
    thinking = {"think": "low", "thinking_budget": 5} if seed % 2 else {}
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    answer = ask(request.getfixturevalue(model), seed, **options, **thinking)
    [(name, arguments)] = answer.calls
    assert (answer.text, answer.end.reason) == ("", "tool_calls")
    jsonschema.validate(arguments, offered[name])


@pytest.mark.parametrize(("model", "opener"), [("v41", "<"), ("granite", "<|tool_call|>")])
@pytest.mark.parametrize("calls", [False, True])
def test_with_tools_and_a_schema_the_answer_is_one_or_the_other(request, model, opener, calls):
    engine = request.getfixturevalue(model)
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False

    def first_token(generated, logits):
        logits[engine.encode(opener if calls else "{")] += 0 if len(generated) else 100
        return logits

    options = {"tools": [tool("f", schema)], "response_format": schema_format(schema)}
    answer = ask(engine, logits_processors=[first_token], parallel_tool_calls=False, **options)
    if calls:
        assert (answer.text, answer.calls) == ("", [("f", {"a": 1})])
    else:
        assert (json.loads(answer.text), answer.calls) == ({"a": 1}, [])


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_a_draft_changes_no_enforced_text(v41, small, models, monkeypatch, seed):
    always_verify(monkeypatch)
    schema = seeded_schema(300 + seed)
    requests = [
        {"response_format": schema_format(schema), "think": "low", "thinking_budget": 6},
        {"tools": [tool("f", schema)], "tool_choice": "required", "max_tokens": 150},
    ]
    draft = write_model(models / "constrained_draft.gguf", "small", draft=True)
    with Engine.open(small, draft=draft, context_length=4096, threads=1) as drafting:
        for options in requests:
            assert ask(drafting, seed, **options).end.tokens == ask(v41, seed, **options).end.tokens
        assert drafting.stats().drafted_tokens > 0


def prepare(engine, messages=None, **options):
    for_prompt, params = split_chat_options({"think": "off", **options})
    frontend = engine._frontend
    return frontend.chat(frontend.read_chat(messages or [user("?")], **for_prompt), params)


def test_draft_tokens_that_the_grammar_forbids_are_not_worth_a_row(v41):
    sampler = prepare(v41, response_format={"type": "json_object"}).sampler
    sampler.accept(*v41.encode("{"))
    assert sampler.num_allowed(v41.encode('"1":]2')) == 4


def test_a_grammar_that_gave_up_its_memory_goes_on_where_it_was(v41):
    generation = prepare(v41, response_format={"type": "json_object"})
    generation.sampler.accept(*v41.encode("{"))
    [constraint] = generation.sampler._processors
    constraint.release()
    assert constraint.num_allowed(v41.encode('"1":]2')) == 4


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (
            Grammar("gbnf", 'root ::= item ("," item){2}\nitem ::= [0-9] | "x"'),
            "[0-9x](,[0-9x]){2}",
        ),
        (Grammar("gbnf", 'start: "a" /[b-d]{3}/'), "a[b-d]{3}"),
        (Grammar("regex", r"^\d{2}/[a-f]$"), "[0-9]{2}/[a-f]"),
        (Grammar("choice", ["ebb", "a|b", "</think>"]), r"ebb|a\|b|</think>"),
        (Grammar("json", {"type": "boolean"}), "true|false"),
    ],
)
def test_a_grammar_holds_a_chat_and_a_completion(v41, grammar, pattern):
    chat = ask(v41, grammar=grammar, think="low", thinking_budget=3)
    generation = v41._frontend.completion("1", SamplingParams(grammar=grammar, seed=1))
    for answer in (chat, Answer(v41._answer(generation))):
        assert re.fullmatch(pattern, answer.text) and answer.end.reason == "stop"


@pytest.mark.parametrize(
    ("part", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)a"}, "pattern"),
        ({"type": "string", "pattern": "a" * 1001}, "pattern"),
        ({"type": "string", "format": "colour\n潮"}, "format"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"$ref": "other.json#/a"}, "$ref"),
        ({"type": "text"}, "type"),
    ],
)
def test_what_cannot_be_enforced_is_named_and_the_rest_is_enforced(v41, part, named):
    properties = {"ok": {"type": "boolean"}, "part": part}
    schema = {"type": "object", "properties": properties, "required": ["ok", "part"]}
    generation = prepare(v41, response_format=schema_format(schema))
    generation.sampler.accept(*v41.encode("{"))
    assert generation.sampler.num_allowed(v41.encode('"ok":1')) == len(v41.encode('"ok":'))
    for notices in (generation.notices, prepare(v41, tools=[tool("f", schema)]).notices):
        assert named in notices[0] and notices[0].isascii() and notices[0].isprintable()


def test_nothing_is_said_of_a_schema_that_is_wholly_enforced(v41):
    for seed in range(10):
        schema = seeded_schema(seed)
        options = {"response_format": schema_format(schema), "tools": [tool("f", schema)]}
        assert prepare(v41, **options).notices == ()


def test_a_start_that_breaks_the_format_is_refused(v41):
    messages = [user("?"), assistant("Well,") | {"prefix": True}]
    with pytest.raises(InputError, match="breaks the response format"):
        prepare(v41, messages, response_format={"type": "json_object"})


def chained(count, link=lambda ref: ref):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(count)}
    return {"$defs": links | {f"d{count}": {"type": "object"}}, "$ref": "#/$defs/d0"}


def hidden_chain(count, link=lambda ref: ref):
    """Each link is first met near the top, in a place that llguidance does not look at."""
    refs = {f"p{i}": {"$ref": f"#/$defs/d{i}"} for i in reversed(range(count))}
    chain = chained(count, link)
    return {"anyOf": [{"type": "null", "properties": refs}, {"$ref": chain.pop("$ref")}], **chain}


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        (Grammar("json", chained(2000)), "64 levels"),
        (Grammar("json", hidden_chain(499, lambda ref: {"items": ref})), "1,000 objects"),
        (Grammar("json", hidden_chain(3000)), "500 properties"),
        (Grammar("json", {"enum": ["x" * 1000] * 101}), "100,000 characters"),
        (Grammar("json", {"type": "integer", "minimum": 2, "maximum": 1}), "no value matches"),
        (Grammar("json", {"pattern": "((a{999}){999}){999}"}), "repeats written out"),
        (Grammar("json", {"patternProperties": {"(": {}}}), "no regex"),
        (Grammar("json", False), "cannot be used"),
        (Grammar("json", "{}"), "must be an object"),
        (
            Grammar("gbnf", "start: a\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(5000))),
            "rules",
        ),
        (Grammar("gbnf", "root ::= missing"), "cannot be used"),
        (Grammar("gbnf", "start: %json {}"), "%json"),
        (Grammar("regex", r"\p{L}" * 1001), "classes"),
        (Grammar("regex", "("), "cannot be used"),
        (Grammar("choice", []), "list of strings"),
    ],
)
def test_a_bad_grammar_is_refused_by_the_call_itself(v41, grammar, complaint):
    with pytest.raises(InputError, match=complaint):
        v41.chat([user("?")], grammar=grammar)


def test_the_deepest_grammars_that_are_allowed_compile(v41):
    rules = "start: a0\n" + "".join(f'a{i}: "a" a{i + 1}\n' for i in range(998)) + 'a998: "a"'
    arrays = hidden_chain(330, lambda ref: {"type": "array", "items": ref})
    for grammar in (Grammar("gbnf", rules), Grammar("json", arrays)):
        assert len(ask(v41, grammar=grammar, max_tokens=2).end.tokens) == 2


def test_a_schema_that_compiles_for_too_long_is_refused(v41, monkeypatch):
    monkeypatch.setattr(context, "MAX_SECONDS", -1)
    with pytest.raises(InputError, match="seconds"):
        v41.chat([user("?")], response_format={"type": "json_object"})
