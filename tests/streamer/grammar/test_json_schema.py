"""A grammar allows every valid value, and whatever comes back as a success is valid."""

import json
import random
import re
import socket
from decimal import Decimal

import jsonschema
import pytest
from chatting import END, Answer, assistant, user
from generated_schemas import generate, shuffled, spoiled
from narrow_granite import END as GRANITE_END
from playing import Model, dsml_call, parameter, schema_format, tool

from dsv41_stream import Engine, InputError, InvalidOutput
from dsv41_stream.grammar.json_schema.number_ranges import Bound, number_regex
from dsv41_stream.memory import grammars
from dsv41_stream.sampling.params import Grammar

DRAFT_4 = "http://json-schema.org/draft-04/schema#"


@pytest.fixture(scope="module")
def v41(small):
    with Engine.open(small, context_length=65536, contexts=1, threads=1) as engine:
        yield Model(engine._frontend, END)


@pytest.fixture(scope="module")
def granite(narrow_granite):
    with Engine.open(narrow_granite, context_length=4096, threads=1) as engine:
        yield Model(engine._frontend, GRANITE_END)


def as_json(value, indent=None):
    return json.dumps(value, ensure_ascii=False, indent=indent)


def as_response(model, schema, value, indent=None):
    answer = model.write(as_json(value, indent), tools=None, response_format=schema_format(schema))
    return [json.loads(answer.text)] if answer.end.reason == "stop" else []


def as_call(model, schema, value):
    """In the form that the model's prompt teaches."""
    if model.end == END:
        parameters = [
            parameter(key, item)
            if isinstance(item, str)
            else parameter(key, as_json(item), "false")
            for key, item in value.items()
        ]
        output = dsml_call("f", *parameters)
    else:
        output = f"<|tool_call|>[{as_json({'name': 'f', 'arguments': value})}]"
    return [arguments for _, arguments in model.write(output, tools=[tool("f", schema)]).calls]


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_every_valid_value_can_be_written_and_no_invalid_one_comes_back(v41, granite, seed):
    schema, draw = generate(seed)
    rng = random.Random(seed)
    validator = jsonschema.Draft202012Validator(schema)
    for model, write in [(v41, as_response), (v41, as_call), (granite, as_call)]:
        value = shuffled(draw(), rng)
        validator.validate(value)
        more = [rng.choice([None, 2])] if write is as_response else []
        assert (write(model, schema, value, *more), model.replaced) == ([value], 0)

        wrong = spoiled(value, rng)
        try:
            results = write(model, schema, wrong if isinstance(wrong, dict) else {"a": wrong})
        except InvalidOutput:
            continue
        for result in results:
            validator.validate(result)


def numbered(count, **more):
    properties = {f"p{i}": {"type": "integer"} for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (numbered(3, required=["p1"]), ['{"p2":1,"p1":1}'], ['{"p0":1}', '{"p1":1,"p1":1}', "{}"]),
        (numbered(1), ["{ }"], ['{"p0":1,', '{"q"']),
        (numbered(3, minProperties=2), ['{"p2":1,"p0":1}'], ['{"p0":1}']),
        (numbered(3, maxProperties=2, required=["p1"]), ['{"p0":1,"p1":1}'], ['{"p0":1,"p2"']),
        (numbered(200, required=["p99"]), ['{"p199":1,"p0":1,"p150":1,"p99":1}'], ['{"p199":1}']),
        ({"required": ["a"]}, ['{"b":1,"a":1,"c":1}'], ['{"b":1,"c":1,"d":1,"e"', '{"\\u0061']),
        ({"properties": {"a": False, "b": {"minimum": 1, "maximum": 0}}}, ['{"b":""}'], ['{"a"']),
        ({"type": "number"}, ["-1.5E+308", "9" * 80], ["9" * 81, "0." + "1" * 81, "1e309"]),
        ({"minimum": 0}, ["1e-07"], ["1" * 81, "1." + "0" * 81, "-1e-07"]),
        ({"multipleOf": 0.01}, ["0.07"], ["0.001", "1" * 81]),
        ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, ["1.5"], ["1", "0"]),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[1]", "[]"], ["[1,", "[2"]),
        (
            {"$schema": DRAFT_4, "$ref": "#/definitions/a", "type": "null"}
            | {"definitions": {"a": {"type": "integer"}}},
            ["1"],
            ["null"],
        ),
        (
            {"$id": "https://example.org/a", "items": {"$ref": "b"}}
            | {"$defs": {"b": {"$id": "b", "$ref": "#/$defs/b", "$defs": {"b": {"const": 1}}}}},
            ["[1]"],
            ["[2"],
        ),
        (
            {"type": "object", "allOf": [{"$ref": "#/$defs/node"}]}
            | {"$defs": {"node": {"properties": {"next": {"$ref": "#", "required": ["id"]}}}}},
            ['{"next":{"next":{"id":1},"id":2}}'],
            ['{"next":{}'],
        ),
    ],
)
def test_the_grammar_itself_tells_valid_from_invalid(v41, schema, valid, invalid):
    for text in valid + invalid:
        options = {"tools": None, "response_format": schema_format(schema)}
        is_start = text[-1] in ',"' or text.count("[") + text.count("{") > text.count(
            "}"
        ) + text.count("]")
        v41.events(v41.tokens(text if is_start else text + END), **options)
        assert (v41.replaced == 0) == (text in valid), text


def test_a_range_of_numbers_is_exact():
    rng = random.Random(0)
    texts = ["0", "1", "9", "10", "10.0", "0.5", "0.05", "0.49", "1.25", "99.9", "100", "2500"]
    texts += ["1e-07", "0.0000001", "1.5e-07", "1e+22", "2.5e3", "9.99e1", "1e0", "1" + "0" * 22]
    texts += [f"-{text}" for text in texts[1:]]
    for _ in range(150):
        low, high = (Bound(Decimal(rng.choice(texts)), rng.random() < 0.5) for _ in range(2))
        integer = rng.random() < 0.3
        pattern = number_regex(low, high, integer) or "(?!)"
        for text in texts:
            number = Decimal(text)
            above = number > low.value or (number == low.value and not low.exclusive)
            below = number < high.value or (number == high.value and not high.exclusive)
            fits = above and below and (not integer or text.lstrip("-").isdigit())
            assert bool(re.fullmatch(pattern, text)) == fits, (low, high, text)


@pytest.mark.parametrize(
    ("part", "value", "keyword"),
    [
        ({"uniqueItems": True}, [{"a": 1}, {"a": 1.0}], "uniqueItems"),
        ({"not": {"const": 1}}, 1, "not"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1, "oneOf"),
        ({"pattern": "^(?!_)"}, "_a", "pattern"),
        ({"pattern": r"^(?=.)\d$"}, "1\n", "pattern"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1}, "dependentRequired"),
        ({"patternProperties": {"^(?!_)": {}}, "additionalProperties": False}, {"_": 1}, "addit"),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [1, 2], "unevaluatedItems"),
    ],
)
def test_a_value_that_only_the_final_check_catches_is_an_error(v41, granite, part, value, keyword):
    schema = {"type": "object", "properties": {"v": part}}
    for model, write in [(granite, as_response), (v41, as_call), (granite, as_call)]:
        with pytest.raises(InvalidOutput, match=f"breaks its schema: {keyword}.* at '/v'"):
            write(model, schema, {"v": value})


def test_an_answer_is_checked_with_its_start_and_when_a_stop_string_cuts_it(v41):
    options = {"tools": None, "response_format": schema_format({"uniqueItems": True})}
    with pytest.raises(InvalidOutput, match="uniqueItems"):
        v41.write("1]", messages=[user("?"), assistant("[1,") | {"prefix": True}], **options)
    with pytest.raises(InvalidOutput, match="not valid JSON"):
        v41.write("[1, 2]", stop=",", **options)
    with pytest.raises(InvalidOutput, match="uniqueItems"):
        v41.write("[1,1]", grammar=Grammar("choice", ["[1,1]"]), **options)
    assert Answer(v41.events(v41.tokens("[1, 1"), **options)).end.reason == "length"


def test_a_reference_to_another_document_is_never_fetched(v41):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        ref = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}
        assert as_response(v41, {"properties": {"a": ref}}, {"b": 1}) == [{"b": 1}]
        with pytest.raises(InvalidOutput, match="nothing is fetched"):
            as_response(v41, {"properties": {"a": ref}}, {"a": 1})
        with pytest.raises(BlockingIOError):
            server.accept()


DOUBLING = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(25)}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(?=a)(a|aa)+$"}, "a" * 70 + "b"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING | {"d25": {}}}, 1),
        ({"$ref": "#"}, 1),
    ],
)
def test_a_check_that_would_not_end_is_given_up(v41, schema, value):
    with pytest.raises(InvalidOutput, match="cannot be checked"):
        as_response(v41, schema, value)


def test_an_answer_ends_before_its_parser_passes_the_plan(v41, monkeypatch):
    monkeypatch.setattr(grammars, "HISTORY_BYTES", 200_000)
    monkeypatch.setattr(grammars, "HISTORY_BYTES_PER_TOKEN", 0)
    choices = " | ".join(f'"<{i}>" start' for i in range(200))
    wide = Grammar("gbnf", f'start: "a"* item*\nitem: "0" | {choices}')
    with pytest.raises(InputError, match="all of its memory"):
        v41.write("0" * 100, tools=None, grammar=wide)
    # A long string is one row, however often the size is measured on the way.
    assert as_response(v41, {}, ["0" * 1500]) == [["0" * 1500]]
