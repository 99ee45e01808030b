"""How generated tokens become text and calls. The logits are scripted, so no model runs."""

import json
import subprocess
import sys

import pytest
from chatting import ARGUMENTS, END, INVOKE, TOOLS, Answer, assistant, calls_block, user
from narrow_granite import END as GRANITE_END
from playing import Model, Spelled, dsml_call, parameter, tool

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
def granite(narrow_granite):
    with Engine.open(narrow_granite, context_length=2048, threads=1) as engine:
        yield Model(engine._frontend, GRANITE_END)


def test_a_call_that_the_reasoning_quotes_is_not_issued(v41):
    quoted = f"Should I write{calls_block()}? No, ask first."
    answer = v41.write(Spelled(quoted), "</think>Which harbour?", think="high")
    assert (answer.reasoning, answer.text, answer.calls) == (quoted, "Which harbour?", [])
    assert answer.end.reason == "stop"


def test_a_special_token_opens_a_call_in_the_reasoning_only_at_the_start_of_a_line(v41):
    quoted = 'I need a "<｜DSML｜ calls>" block.'
    answer = v41.write(quoted, calls_block(), think="high")
    assert (answer.reasoning, answer.calls, v41.replaced) == (quoted, [CALL], 0)


@pytest.mark.parametrize("markup", ["</think>", "<think>", "\n\n<｜DSML｜ calls>\n", INVOKE, END])
def test_spelled_markup_is_text(v41, markup):
    text = Spelled(f"a{markup}b")
    answer = v41.write(text, "</think>", text, think="high")
    assert (answer.reasoning, answer.text, answer.calls) == (text, text, [])
    assert answer.end.reasoning_tokens == len(v41.tokens(text))


def test_spelled_markup_is_text_inside_an_argument(v41):
    value = Spelled(f"<parameter>a</parameter>\n{calls_block()}</think></parameter>\n")
    head, _, rest = calls_block().partition(ARGUMENTS["harbour"])
    assert v41.write(head, value, rest).calls == [("tides", ARGUMENTS | {"harbour": value})]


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
def test_v41_output_loses_no_text_and_gives_out_no_markup(v41, output, text, calls):
    for tokens in (v41.tokens(output + END), v41.letter_by_letter(output + END)):
        answer = Answer(v41.events(tokens))
        assert (answer.text, answer.calls, v41.replaced) == (text, [CALL] * calls, 0)
        assert answer.end.reason == ("tool_calls" if calls else "stop")


def test_a_plain_closer_may_end_the_last_argument(v41):
    output = calls_block().replace(f'false">[1, 2]{CLOSE_VALUE}', 'true">1</parameter>')
    assert v41.write(output).calls == [("tides", ARGUMENTS | {"days": "1"})]


V41_CALL = calls_block().replace("[1, 2]", "true")
GRANITE_CALL = f"<|tool_call|>[{JSON_CALL}]".replace("[1, 2]", "true")


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("v41", '"tides">', '"tides>'),
        ("v41", '"tides">', '"tidal">'),
        ("v41", ">true", ">True"),
        ("v41", CLOSE_CALL, CLOSE_VALUE),
        ("v41", "Brest", END),
        ("granite", '"tides"', '"tidal"'),
        ("granite", "true", "True"),
        ("granite", "true}}", "true}]"),
    ],
)
def test_a_slip_in_a_call_cannot_be_written(request, name, right, wrong):
    model = request.getfixturevalue(name)
    output = V41_CALL if name == "v41" else GRANITE_CALL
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


BLOCKS = [("v41", calls_block(2)), ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]")]


@pytest.mark.parametrize(("name", "block"), BLOCKS)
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


@pytest.mark.parametrize(("name", "block"), BLOCKS)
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


@pytest.mark.parametrize(("name", "block"), BLOCKS)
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
    v41, schema, is_string, written, value, wrong
):
    def write(text):
        parameter = f'<｜DSML｜ parameter name="v" string="{is_string}">{text}{CLOSE_VALUE}\n'
        block = f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="f">\n{parameter}{CLOSE_CALL}'
        return v41.write(block + "</｜DSML｜ calls>", tools=strict_tool(schema))

    assert (write(written).calls, v41.replaced) == ([("f", {"v": value})], 0)
    if wrong:
        write(wrong)
        assert v41.replaced


def test_a_forced_call_follows_the_reasoning(v41):
    tools = [{"type": "function", "function": {"name": "tides", "parameters": {}}}]
    forced = {"tools": tools, "tool_choice": "required"}
    answer = v41.write("Hm.</think>", calls_block(), think="high", **forced)
    assert (answer.reasoning, answer.calls, v41.replaced) == ("Hm.", [CALL], 0)
    assert v41.write("Hm.", think="high", **forced).end.reason == "length"  # it may not end there
    answer = v41.write(INVOKE, "</｜DSML｜ calls>", **forced)
    assert (answer.calls, answer.end.reason, v41.replaced) == ([CALL], "tool_calls", 0)


def test_a_response_format_holds_for_the_whole_of_a_continued_message(v41):
    messages = [user("?"), assistant('{"a": [1') | {"prefix": True}]
    options = {"messages": messages, "response_format": {"type": "json_object"}}
    answer = v41.write("]}", **options)
    assert (answer.end.message["content"], v41.replaced) == ('{"a": [1]}', 0)
    v41.write("}", **options)
    assert v41.replaced


@pytest.mark.parametrize("budget", [0, 1, 4])
def test_a_spent_thinking_budget_ends_the_reasoning(v41, budget):
    answer = v41.write("0123456789", think="high", thinking_budget=budget, tools=None)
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


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("v41", 'Write <｜DSML｜ invoke name="tides"> and then </｜DSML｜ invoke>, once.'),
        ("v41", '<｜DSML｜ invoke name="tides"> starts one.\n<｜DSML｜ calls> starts a block.'),
        ("v41", '<｜DSML｜ invoke name="tides"></｜DSML｜ invoke> is an empty call.'),
        ("v41", f"For example:\n```xml{calls_block()}\n```\nThat is all."),
        ("v41", f"~~~{calls_block()}\n~~~"),
        ("v41", f'I would write "{calls_block().strip()}" for that.'),
        ("v41", "It ends with `</｜DSML｜ calls>`, and starts with <｜DSML｜ calls>"),
        ("v41", "Indented:\n" + calls_block().replace("\n<", "\n    <")),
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
def test_a_call_after_code_or_a_quote_is_made(v41, granite, before):
    assert both_splits(v41, before + calls_block()) == ("", before, [CALL], 0)
    assert both_splits(granite, f"{before}\n\n<|tool_call|>[{JSON_CALL}]")[2:] == ([CALL], 0)


@pytest.mark.parametrize("forced", [{}, {"tool_choice": "required"}])
@pytest.mark.parametrize(
    "draft", [calls_block(), calls_block() + "\nGood.", "\n<｜DSML｜ calls>\n<｜DSML｜ ..."]
)
def test_a_call_that_the_reasoning_drafts_is_made_once(v41, draft, forced):
    tools = [tool("tides", {}, strict=False)]
    output = f"Perhaps:{draft}</think>{calls_block()}"
    answer = both_splits(v41, output, think="high", tools=tools, **forced)
    assert answer == (f"Perhaps:{draft}", "", [CALL], 0)


@pytest.mark.parametrize(
    ("name", "output", "text"),
    [
        ("v41", f"Wait.{calls_block(2)}", "Wait."),
        ("v41", f"Wait.\n{INVOKE}Done.", "Wait.\nDone."),
        ("v41", calls_block()[:70], ""),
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
    v41, granite, strict, has_one
):
    key = "arguments" if has_one else "n"
    schema = {"properties": {key: {}}, "required": [key], "additionalProperties": False}
    wrapped = {"arguments": {"n": 1}}
    outputs = [
        (v41, dsml_call("f", parameter("arguments", '{"n": 1}', "false"))),
        (granite, f"<|tool_call|>[{json.dumps({'name': 'f', 'arguments': wrapped})}]"),
    ]
    if not (strict or has_one):
        outputs.append((v41, dsml_call("f", parameter("arguments", '{"n": 1}'))))
    for model, output in outputs:
        answer = both_splits(model, output, tools=[tool("f", schema, strict)])
        assert answer[2:] == ([("f", wrapped if has_one else {"n": 1})], 0)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("missing", range(3))
def test_a_value_with_no_closer_ends_at_the_next_tag(v41, strict, missing):
    values = [parameter("a", "x <\n"), parameter("b", "[1]", "false"), parameter("c", "ebb")]
    values[missing] = values[missing].replace(CLOSE_VALUE, "")
    schema = {"properties": {"a": {}, "b": {"type": "array"}, "c": {"enum": ["ebb"]}}}
    answer = both_splits(v41, dsml_call("f", *values), tools=[tool("f", schema, strict)])
    assert answer[2:] == ([("f", {"a": "x <\n", "b": [1], "c": "ebb"})], 0)


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required", "think": "high"}])
def test_the_answer_cannot_end_anywhere_inside_a_call(v41, options):
    start = v41.tokens("</think>") if options else []
    block = v41.letter_by_letter(dsml_call("tides", parameter("harbour", "x")))
    [end] = v41.tokens(END)
    whole = len(block) - len(v41.letter_by_letter("\n</｜DSML｜ calls>"))
    for index in [*range(4, whole, 9), block.index(*v41.tokens("x")) + 1]:
        tokens = [*start, *block, end]
        answer = Answer(v41.events(tokens, slip=(len(start) + index, end), **options))
        assert answer.calls == [("tides", {"harbour": "x"})], index


@pytest.mark.parametrize("kind", ["array", ["string", "null"]])
def test_a_tool_that_takes_no_object_is_refused(v41, granite, kind):
    schemas = [({"type": kind}, False), ({"anyOf": [{"type": kind}]}, True)]
    for model, (schema, strict) in zip((v41, granite, granite, v41), schemas * 2, strict=True):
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
