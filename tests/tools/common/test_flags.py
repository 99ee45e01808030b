"""One declaration gives an option its keyword, its check and its flag."""

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from dsv41_stream import AsyncEngine, Engine, EngineConfig, InputError
from dsv41_stream.common.options import check_options, option, options_of
from dsv41_stream.common.types import FilePath
from dsv41_stream.tools.cli import VERBS, verb_parser
from dsv41_stream.tools.common.flags import add_flags, from_flags


@dataclass(frozen=True, kw_only=True)
class Oven:
    trays: int | None = option(None, "how many", low=1, high=1 << 20, flags=["-t", "--trays"])
    heat: float = option(0.5, "up to 100% of it", high=1)
    mode: str = option("fan", "how to heat", choices=("fan", "grill"))
    recipes: Sequence[FilePath] = option((), "what to bake", flags=["--recipe"])
    light: bool = option(True, "inside")
    beep: bool = option(True, "stay silent", flags=["--no-beep"])
    serial: str | None = option(None, "for programs only", flags=())

    def __post_init__(self):
        check_options(self)


def test_flags_and_keywords_give_the_same_config():
    parser = argparse.ArgumentParser()
    add_flags(parser, "oven", Oven)
    assert from_flags(Oven, parser.parse_args([])) == Oven() == Oven(mode=None, heat=None)
    typed = "-t 32k --heat 1 --mode GRILL --recipe a --recipe b --no-light --no-beep"
    assert from_flags(Oven, parser.parse_args(typed.split())) == Oven(
        trays=np.int64(32768), heat=1, mode=" Grill", recipes=["a", "b"], light=False, beep=0
    )
    assert Oven(recipes=Path("a")).recipes == (Path("a"),)
    shown = " ".join(parser.format_help().split())
    assert "--heat X up to 100% of it (default: 0.5)" in shown and "serial" not in shown


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("trays", 0, "from 1 to 1,048,576"),
        ("trays", True, "whole number"),
        ("heat", float("nan"), "from 0 to 1"),
        ("mode", "steam", "fan, grill"),
        ("recipes", ["a", 3], "path"),
        ("light", "false", "True or False"),
        ("light", np.zeros(2), "True or False"),
        ("serial", 7, "string"),
    ],
)
def test_a_bad_value_is_refused_with_the_options_name(name, value, remedy):
    with pytest.raises(InputError, match=f"^{name} is .*{remedy}"):
        Oven(**{name: value})


@pytest.mark.parametrize("open_engine", [Engine.open, AsyncEngine.open])
def test_help_shows_the_engines_options_as_keywords(open_engine):
    parameters = inspect.signature(open_engine).parameters
    assert next(iter(parameters)) == "path"
    for each in options_of(EngineConfig):
        assert parameters[each.name].default == each.default


def test_every_argument_of_every_verb_has_help():
    bare = [
        (verb, action.dest)
        for verb in VERBS
        for action in verb_parser(verb)._actions
        if not action.help
    ]
    assert not bare
