"""docs/reference.md and the code name the same things: neither has one that the other lacks."""

import argparse
import dataclasses
import re

import pytest
from manual import DOCS, code_spans, rows, sections
from paths import ROOT
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import dsv41_stream
from dsv41_stream import (
    AsyncContext,
    AsyncEngine,
    Context,
    Engine,
    EngineConfig,
    Plan,
    SamplingParams,
    Stats,
)
from dsv41_stream.api.options import PromptOptions
from dsv41_stream.common.options import options_of
from dsv41_stream.server import ServerConfig, create_app
from dsv41_stream.tools.cli import CONFIGURED_VERBS, VERBS, verb_parser
from dsv41_stream.tools.published import PUBLISHED

SECTIONS = sections(DOCS / "reference.md")
THEIR_FLAGS = "Flags of llama.cpp and vLLM"
ENGINE_VERBS = ("run", "serve", "service", "plan", "bench", "eval", "verify")


def names_in(cell):
    """The code spans of a table's cell, without any arguments."""
    return {span.partition("(")[0] for span in code_spans(cell)}


def documented(*titles):
    """The names in the first column of these sections' tables."""
    return {name for title in titles for row in rows(SECTIONS[title]) for name in names_in(row[0])}


def row_of(title, name):
    [row] = [row for row in rows(SECTIONS[title]) if name in names_in(row[0])]
    return row


def fields(cls):
    return {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}


def members(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def flags_of(options):
    return {flag for option in options for flag in option.flags}


def test_verbs():
    assert documented("Commands") == set(VERBS)


@pytest.mark.parametrize("verb", VERBS)
def test_flags(verb):
    flags = set()
    for action in verb_parser(verb)._actions:
        is_switch = isinstance(action, argparse.BooleanOptionalAction)  # it adds --no-FLAG
        flags.update(action.option_strings[:1] if is_switch else action.option_strings)
    expected = documented(verb) | {"-h", "--help"}
    if verb == "service":
        expected |= documented("serve")
    if verb in CONFIGURED_VERBS:
        expected.add("--config")
    if verb in ENGINE_VERBS:
        expected |= flags_of(option for option in options_of(EngineConfig) if not option.group)
    assert flags - (documented(THEIR_FLAGS) - expected) == expected


def test_flags_of_other_engines():
    actions = [action for verb in ("run", "serve") for action in verb_parser(verb)._actions]
    assert documented(THEIR_FLAGS) <= {flag for each in actions for flag in each.option_strings}


def test_engine_options_with_their_defaults_and_choices():
    assert documented("Engine options") == fields(EngineConfig)
    for option in options_of(EngineConfig):
        _, default, meaning = row_of("Engine options", option.name)
        assert set(option.choices) <= names_in(default + meaning), option.name
        if option.default is False:
            assert default.startswith("Off"), option.name
        elif option.default:
            assert default.strip("`") == str(option.default), option.name


def test_chat_and_sampling_options():
    options = fields(SamplingParams) | set(PromptOptions.__annotations__)
    assert documented("Chat options", "Sampling options") == options


def test_variables():
    folders = ("streamer", "runtime", "expert_store", "engram", "tools", "scripts")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    source = "".join(file.read_text() for file in files if file.suffix in (".py", ".c", ".sh"))
    ours = {name for name in documented("Variables") if name.startswith("DSV41_")}
    assert ours == set(re.findall(r"(?<=[\"${])DSV41_[A-Z_]+", source))


def test_exported_names():
    headed = {"Engine", "AsyncEngine", "Context", "AsyncContext", "Event"}
    assert documented("Events", "Results", "Errors") | headed == set(dsv41_stream.__all__)


def test_members():
    assert documented("Engine") == members(Engine)
    assert documented("Context") == members(Context) == members(AsyncContext)
    not_repeated = names_in(SECTIONS["AsyncEngine"].partition("attribute has")[2])
    assert members(AsyncEngine) == members(Engine) - not_repeated


def test_fields_of_events_the_plan_and_the_counters():
    for name in documented("Events"):
        assert names_in(row_of("Events", name)[1]) == fields(getattr(dsv41_stream, name))
    assert names_in(row_of("Results", "Plan")[1]) == fields(Plan) | members(Plan)
    assert documented("Counters") == fields(Stats)


def test_options_of_create_app():
    assert documented("create_app") == fields(ServerConfig)


def test_pulled_names():
    assert documented("Model files") == set(PUBLISHED)


@pytest.fixture(scope="module")
def app(small):
    with Engine.open(small, context_length=64, threads=1) as engine:
        yield create_app(engine)


def test_endpoints(app):
    served = {
        f"{method} {re.sub('{.*}', 'NAME', route.path)}"
        for route in app.routes
        for method in route.methods - {"HEAD"}
    }
    bare = {name.replace(" /v1/", " /") for name in documented("Endpoints")}
    assert served == bare | {name.replace(" /", " /v1/") for name in bare}


def test_metrics(app):
    with TestClient(app, base_url="http://localhost") as client:
        families = text_string_to_metric_families(client.get("/metrics").text)
    served = {
        family.name.removeprefix("dsv41_") + ("_total" if family.type == "counter" else "")
        for family in families
        if not family.name.endswith("_created") and not family.name.startswith("process_")
    }
    counters = {f"{name}_total" for name in fields(Stats) - {"bytes_read", "evicted_ms"}}
    assert served == documented("Metrics") | counters
