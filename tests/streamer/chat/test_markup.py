"""How generated tokens become text and calls. The logits are scripted, so no model runs."""

import json
import subprocess
import sys

import pytest
from chatting import ARGUMENTS, END, INVOKE, TOOLS, Answer, assistant, calls_block, user
from narrow_granite import END as GRANITE_END
from playing import Model, Spelled, V4Model, dsml_call, parameter, tool

from dsv41_stream import Engine, InputError, ToolCall
from dsv41_stream.chat.events import ToolCallDelta

CALL = ("tides", ARGUMENTS)
JSON_CALL = json.dumps({"name": "tides", "arguments": ARGUMENTS}, ensure_ascii=False)
BACKWARDS = json.dumps({"arguments": ARGUMENTS, "name": "tides"})
CLOSE_VALUE = "</｜DSML｜ parameter>"
CLOSE_CALL = "</｜DSML｜ invoke>\n"


@pytest.fixture(scope="module")
def v41(small):
    with Engine.open(small, context_length=4096, threads=1) as engine:
        yield Model(engine._frontend, END)


@pytest.fixture(scope="module")
def v4(small_v4):
    with Engine.open(small_v4, context_length=4096, threads=1) as engine:
        yield V4Model(engine._frontend, END)


@pytest.fixture(params=["v41", "v4"])
def deepseek(request):
    return request.getfixturevalue(request.param)


def by_model(names, cases):
    """Parametrize with cases that begin with a model's name. V4.1 and V4 both play DeepSeek's."""
    models = {"deepseek": ["v41", "v4"], "granite": ["granite"]}
    cases = [(model, *rest) for name, *rest in cases for model in models[name]]
    return pytest.mark.parametrize(names, cases)


@pytest.fixture(scope="module")
def granite(narrow_granite):
    with Engine.open(narrow_granite, context_length=2048, threads=1) as engine:
        yield Model(engine._frontend, GRANITE_END)


def test_a_call_that_the_reasoning_quotes_is_not_issued(deepseek):
    quoted = f"Should I write{calls_block()}? No, ask first."
    answer = deepseek.write(Spelled(quoted), "</think>Which harbour?", think="high")
    assert (answer.reasoning, answer.text, answer.calls) == (quoted, "Which harbour?", [])
    assert answer.end.reason == "stop"


def test_a_special_token_opens_a_call_in_the_reasoning_only_at_the_start_of_a_line(deepseek):
    quoted = 'I need a "<｜DSML｜ calls>" block.'
    answer = deepseek.write(quoted, calls_block(), think="high")
    assert (answer.reasoning, answer.calls, deepseek.replaced) == (quoted, [CALL], 0)


@pytest.mark.parametrize("markup", ["</think>", "<think>", "\n\n<｜DSML｜ calls>\n", INVOKE, END])
def test_spelled_markup_is_text(deepseek, markup):
    text = Spelled(f"a{markup}b")
    answer = deepseek.write(text, "</think>", text, think="high")
    assert (answer.reasoning, answer.text, answer.calls) == (text, text, [])
    assert answer.end.reasoning_tokens == len(deepseek.tokens(text))


def test_spelled_markup_is_text_inside_an_argument(deepseek):
    value = Spelled(f"<parameter>a</parameter>\n{calls_block()}</think></parameter>\n")
    head, _, rest = calls_block().partition(ARGUMENTS["harbour"])
    assert deepseek.write(head, value, rest).calls == [("tides", ARGUMENTS | {"harbour": value})]


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        ("Wait." + calls_block(2), "Wait.", 2),
        ("Wait.\n\n" + INVOKE, "Wait.", 1),
        ("a < b\n\n<c></\n", "a < b\n\n<c></\n", 0),
        ("The token ｜DSML｜, or </｜DSML｜ alone", "The token ｜DSML｜, or </｜DSML｜ alone", 0),
        ("a\n\n<｜DSML｜ calls>\n</｜DSML｜ calls>\nb", "a\nb", 0),
        (f"a{calls_block()}b{calls_block()}c", "abc", 2),
        (calls_block(2).replace(CLOSE_VALUE, "</parameter>", 1), "", 2),
        (calls_block(2).replace(CLOSE_CALL, ""), "", 2),
        (f"a{CLOSE_VALUE}b</think>c{calls_block()}</｜DSML｜ calls>", "abc", 1),
    ],
)
def test_deepseeks_output_loses_no_text_and_gives_out_no_markup(deepseek, output, text, calls):
    for tokens in (deepseek.tokens(output + END), deepseek.letter_by_letter(output + END)):
        answer = Answer(deepseek.events(tokens))
        assert (answer.text, answer.calls, deepseek.replaced) == (text, [CALL] * calls, 0)
        assert answer.end.reason == ("tool_calls" if calls else "stop")


def test_a_plain_closer_may_end_the_last_argument(deepseek):
    output = calls_block().replace(f'false">[1, 2]{CLOSE_VALUE}', 'true">1</parameter>')
    assert deepseek.write(output).calls == [("tides", ARGUMENTS | {"days": "1"})]


DEEPSEEK_CALL = calls_block().replace("[1, 2]", "true")
GRANITE_CALL = f"<|tool_call|>[{JSON_CALL}]".replace("[1, 2]", "true")


@by_model(
    ("name", "right", "wrong"),
    [
        ("deepseek", '"tides">', '"tides>'),
        ("deepseek", '"tides">', '"tidal">'),
        ("deepseek", ">true", ">True"),
        ("deepseek", CLOSE_CALL, CLOSE_VALUE),
        ("deepseek", "Brest", END),
        ("granite", '"tides"', '"tidal"'),
        ("granite", "true", "True"),
        ("granite", "true}}", "true}]"),
    ],
)
def test_a_slip_in_a_call_cannot_be_written(request, name, right, wrong):
    model = request.getfixturevalue(name)
    output = DEEPSEEK_CALL if name != "granite" else GRANITE_CALL
    tokens = model.letter_by_letter(output + model.end)
    slipped = model.letter_by_letter(output.replace(right, wrong))
    index = next(i for i, token in enumerate(tokens) if token != slipped[i])
    answer = Answer(model.events(tokens, slip=(index, slipped[index])))
    assert (answer.text, answer.calls) == ("", [("tides", ARGUMENTS | {"days": True})])
    assert answer.end.reason == "tool_calls"


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (f"Wait.<|tool_call|>[{JSON_CALL}, {JSON_CALL}]", "Wait.", 2),
        (f"<|tool_call|>{JSON_CALL} Done.", " Done.", 1),
        (f"a<|tool_call|>[]b<|tool_call|>[{JSON_CALL}]", "ab", 1),
        (f"<tool_call>\n{JSON_CALL}\n</tool_call>\n" * 2, "", 2),
        (f" [\n {JSON_CALL}]", "", 1),
        (f"[{BACKWARDS}, {JSON_CALL}]", "", 2),
        ('[{"name": "Ada"}]', '[{"name": "Ada"}]', 0),
        ('{"name": "tide', '{"name": "tide', 0),
        (f"Write <tool_call>{JSON_CALL}", f"Write <tool_call>{JSON_CALL}", 0),
        (Spelled(f"<|tool_call|>[{JSON_CALL}]"), f"<|tool_call|>[{JSON_CALL}]", 0),
    ],
)
def test_the_demos_output_loses_no_text_and_gives_out_no_markup(granite, output, text, calls):
    answer = granite.write(output)
    assert (answer.text, answer.calls, granite.replaced) == (text, [CALL] * calls, 0)


BLOCKS = [("deepseek", calls_block(2)), ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]")]


@by_model(("name", "block"), BLOCKS)
def test_a_call_that_is_cut_is_whole_or_absent_and_never_text(request, name, block):
    model = request.getfixturevalue(name)
    tokens = model.tokens("Wait." + block)
    counts = set()
    for length in range(len(model.tokens("Wait.")) + 4, len(tokens) + 1, 7):
        answer = Answer(model.events(tokens[:length]))
        assert (answer.text, answer.end.reason) == ("Wait.", "length")
        assert answer.calls == [CALL] * len(answer.calls)
        counts.add(len(answer.calls))
    assert counts >= {0, 1}


@by_model(("name", "block"), BLOCKS)
def test_arguments_stream_as_they_are_written_to_those_who_ask(request, name, block):
    model = request.getfixturevalue(name)
    tokens = model.tokens(block.replace("Brest", "0123456789" * 20), model.end)
    events = model.events(tokens, call_deltas=True)
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert len({call.id for call in calls}) == 2
    for call in calls:
        earlier = events[: [id(event) for event in events].index(id(call))]
        deltas = [e for e in earlier if isinstance(e, ToolCallDelta) and e.id == call.id]
        assert deltas[0] == ToolCallDelta(call.id, "tides", "")
        assert "".join(delta.arguments for delta in deltas) == call.arguments
        assert len(deltas) > 200
    assert model.events(tokens)[:-1] == calls


@by_model(("name", "block"), BLOCKS)
def test_one_call_ends_the_answer_where_calls_may_not_be_parallel(request, name, block):
    answer = request.getfixturevalue(name).write(block, parallel_tool_calls=False)
    assert (answer.calls, answer.end.reason) == ([CALL], "tool_calls")


def strict_tool(value_schema):
    schema = {"properties": {"v": value_schema}, "required": ["v"], "$defs": {"s": {"const": "a"}}}
    function = {"name": "f", "strict": True, "parameters": {"type": "object", **schema}}
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("schema", "is_string", "written", "value", "wrong"),
    [
        ({"type": "string"}, "true", 'a\n"</b>', 'a\n"</b>', None),
        ({"type": "string", "maxLength": 3}, "true", "潮\né", "潮\né", "abcd"),
        ({"type": "string", "pattern": r"^(a|b/)\d$"}, "true", "b/7", "b/7", "b/"),
        ({"enum": ["", 'x"y', 1]}, "true", 'x"y', 'x"y', "1"),
        ({"enum": ["", 'x"y', 1]}, "true", "", "", "x"),
        ({"anyOf": [{"$ref": "#/$defs/s"}, {"type": "null"}]}, "true", "a", "a", "b"),
        ({"type": ["string", "null"]}, "false", "null", None, "None"),
        ({"type": "boolean"}, "false", "true", True, "True"),
        ({"type": "string", "format": "date"}, "true", "2028-02-29", "2028-02-29", "2027-02-29"),
        ({"type": "string", "pattern": "^a|b$"}, "true", "x\nb", "x\nb", "ba"),
        ({"type": "string", "format": "date"}, "false", '"2026-01-31"', "2026-01-31", '"today"'),
    ],
)
def test_a_strict_tool_takes_valid_values_as_the_model_writes_them(
    deepseek, schema, is_string, written, value, wrong
):
    def write(text):
        parameter = f'<｜DSML｜ parameter name="v" string="{is_string}">{text}{CLOSE_VALUE}\n'
        block = f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n{parameter}{CLOSE_CALL}'
        return deepseek.write(block + "</｜DSML｜ calls>", tools=strict_tool(schema))

    assert (write(written).calls, deepseek.replaced) == ([("f", {"v": value})], 0)
    if wrong:
        write(wrong)
        assert deepseek.replaced


def test_a_forced_call_follows_the_reasoning(deepseek):
    tools = [{"type": "function", "function": {"name": "tides", "parameters": {}}}]
    forced = {"tools": tools, "tool_choice": "required"}
    answer = deepseek.write("Hm.</think>", calls_block(), think="high", **forced)
    assert (answer.reasoning, answer.calls, deepseek.replaced) == ("Hm.", [CALL], 0)
    assert (
        deepseek.write("Hm.", think="high", **forced).end.reason == "length"
    )  # it may not end there
    answer = deepseek.write(INVOKE, "</｜DSML｜ calls>", **forced)
    assert (answer.calls, answer.end.reason, deepseek.replaced) == ([CALL], "tool_calls", 0)


def test_a_response_format_holds_for_the_whole_of_a_continued_message(deepseek):
    messages = [user("?"), assistant('{"a": [1') | {"prefix": True}]
    options = {"messages": messages, "response_format": {"type": "json_object"}}
    answer = deepseek.write("]}", **options)
    assert (answer.end.message["content"], deepseek.replaced) == ('{"a": [1]}', 0)
    deepseek.write("}", **options)
    assert deepseek.replaced


@pytest.mark.parametrize("budget", [0, 1, 4])
def test_a_spent_thinking_budget_ends_the_reasoning(deepseek, budget):
    answer = deepseek.write("0123456789", think="high", thinking_budget=budget, tools=None)
    assert (answer.reasoning, answer.text) == ("0123456789"[:budget], "0123456789"[budget + 1 :])
    assert answer.end.reasoning_tokens == budget


def both_splits(model, output, **options):
    """The answer, which must not depend on how the output is cut into tokens."""
    answers = []
    for tokens in (model.tokens(output + model.end), model.letter_by_letter(output + model.end)):
        events = model.events(tokens, call_deltas=True, **options)
        answer = Answer(events)
        streamed = "".join(e.arguments for e in events if isinstance(e, ToolCallDelta))
        assert streamed == "".join(e.arguments for e in events if isinstance(e, ToolCall))
        answers.append((answer.reasoning, answer.text, answer.calls, model.replaced))
    assert answers[0] == answers[1]
    return answers[0]


@by_model(
    ("name", "output"),
    [
        ("deepseek", 'Write <｜DSML｜ invoke name="tides"> and then </｜DSML｜ invoke>, once.'),
        (
            "deepseek",
            '<｜DSML｜ invoke name="tides"> starts one.\n<｜DSML｜ calls> starts a block.',
        ),
        ("deepseek", '<｜DSML｜ invoke name="tides"></｜DSML｜ invoke> is an empty call.'),
        ("deepseek", f"For example:\n```xml{calls_block()}\n```\nThat is all."),
        ("deepseek", f"~~~{calls_block()}\n~~~"),
        ("deepseek", f'I would write "{calls_block().strip()}" for that.'),
        ("deepseek", "It ends with `</｜DSML｜ calls>`, and starts with <｜DSML｜ calls>"),
        ("deepseek", "Indented:\n" + calls_block().replace("\n<", "\n    <")),
        ("granite", "A call starts with <|tool_call|> and a list."),
        ("granite", "<|tool_call|> starts a call, so end with <|tool_call|>"),
        ("granite", f"Like `<|tool_call|>[{JSON_CALL}]`, you see."),
        ("granite", f"So:\n```\n<|tool_call|>[{JSON_CALL}]\n```"),
    ],
)
def test_markup_that_is_only_mentioned_is_text(request, name, output):
    assert both_splits(request.getfixturevalue(name), output) == ("", output, [], 0)


@pytest.mark.parametrize(
    "before", ["See `a` and ``b ` c``.", "A stray ` here.", "```\nprint('```')\n```", "Say 'hi'"]
)
def test_a_call_after_code_or_a_quote_is_made(deepseek, granite, before):
    assert both_splits(deepseek, before + calls_block()) == ("", before, [CALL], 0)
    assert both_splits(granite, f"{before}\n\n<|tool_call|>[{JSON_CALL}]")[2:] == ([CALL], 0)


@pytest.mark.parametrize("forced", [{}, {"tool_choice": "required"}])
@pytest.mark.parametrize(
    "draft", [calls_block(), calls_block() + "\nGood.", "\n<｜DSML｜ calls>\n<｜DSML｜ ..."]
)
def test_a_call_that_the_reasoning_drafts_is_made_once(deepseek, draft, forced):
    tools = [tool("tides", {}, strict=False)]
    output = f"Perhaps:{draft}</think>{calls_block()}"
    answer = both_splits(deepseek, output, think="high", tools=tools, **forced)
    assert answer == (f"Perhaps:{draft}", "", [CALL], 0)


@by_model(
    ("name", "output", "text"),
    [
        ("deepseek", f"Wait.{calls_block(2)}", "Wait."),
        ("deepseek", f"Wait.\n{INVOKE}Done.", "Wait.\nDone."),
        ("deepseek", calls_block()[:70], ""),
        ("granite", f"Wait.<|tool_call|>[{JSON_CALL}] Done.", "Wait. Done."),
        ("granite", f"<tool_call>\n{JSON_CALL}\n</tool_call>", ""),
        ("granite", "<|tool_call|>[{'name': tides}]", ""),
        ("granite", JSON_CALL, JSON_CALL),
    ],
)
def test_no_markup_comes_out_where_calls_are_switched_off(request, name, output, text):
    model = request.getfixturevalue(name)
    assert both_splits(model, output, tool_choice="none") == ("", text, [], 0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("has_one", [False, True])
def test_wrapped_arguments_are_unwrapped_unless_the_tool_has_such_a_parameter(
    deepseek, granite, strict, has_one
):
    key = "arguments" if has_one else "n"
    schema = {"properties": {key: {}}, "required": [key], "additionalProperties": False}
    wrapped = {"arguments": {"n": 1}}
    outputs = [
        (deepseek, dsml_call("f", parameter("arguments", '{"n": 1}', "false"))),
        (granite, f"<|tool_call|>[{json.dumps({'name': 'f', 'arguments': wrapped})}]"),
    ]
    if not (strict or has_one):
        outputs.append((deepseek, dsml_call("f", parameter("arguments", '{"n": 1}'))))
    for model, output in outputs:
        answer = both_splits(model, output, tools=[tool("f", schema, strict)])
        assert answer[2:] == ([("f", wrapped if has_one else {"n": 1})], 0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("missing", range(3))
def test_a_value_with_no_closer_ends_at_the_next_tag(deepseek, strict, missing):
    values = [parameter("a", "x <\n"), parameter("b", "[1]", "false"), parameter("c", "ebb")]
    values[missing] = values[missing].replace(CLOSE_VALUE, "")
    schema = {"properties": {"a": {}, "b": {"type": "array"}, "c": {"enum": ["ebb"]}}}
    answer = both_splits(deepseek, dsml_call("f", *values), tools=[tool("f", schema, strict)])
    assert answer[2:] == ([("f", {"a": "x <\n", "b": [1], "c": "ebb"})], 0)


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required", "think": "high"}])
def test_the_answer_cannot_end_anywhere_inside_a_call(deepseek, options):
    start = deepseek.tokens("</think>") if options else []
    block = deepseek.letter_by_letter(dsml_call("tides", parameter("harbour", "x")))
    [end] = deepseek.tokens(END)
    whole = len(block) - len(deepseek.letter_by_letter("\n</｜DSML｜ calls>"))
    for index in [*range(4, whole, 9), block.index(*deepseek.tokens("x")) + 1]:
        tokens = [*start, *block, end]
        answer = Answer(deepseek.events(tokens, slip=(len(start) + index, end), **options))
        assert answer.calls == [("tides", {"harbour": "x"})], index


@pytest.mark.parametrize("kind", ["array", ["string", "null"]])
def test_a_tool_that_takes_no_object_is_refused(deepseek, granite, kind):
    schemas = [({"type": kind}, False), ({"anyOf": [{"type": kind}]}, True)]
    for model, (schema, strict) in zip(
        (deepseek, granite, granite, deepseek), schemas * 2, strict=True
    ):
        with pytest.raises(InputError, match='"type": "object"'):
            model.write("Hm.", tools=[tool("f", schema, strict)])


def test_llguidance_is_not_even_imported_until_a_calls_block_opens(small):
    program = f"""
import sys
from dsv41_stream import Engine
with Engine.open({str(small)!r}, context_length=1024, threads=1) as engine:
    for text in ("<", "<｜DSML｜ calls>\\n<｜DSML｜ "):
        def script(generated, logits):
            logits[engine.encode(text)[len(generated)]] = 1e9
            return logits
        options = dict(think="off", max_tokens=len(engine.encode(text)), logits_processors=[script])
        list(engine.chat([{user("?")}], tools={TOOLS}, **options))
        print("llguidance" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == (["False", "True"], "")
