from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct

from dsv41_stream import InputError
from dsv41_stream.common.validation import parse


class Item(Struct):
    role: Literal["user", "tool"] | None = None
    count: Annotated[int, Meta(ge=1)] = 1
    weights: dict[str, int | float | None] | None = None


class Body(Struct):
    items: str | list[Item]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "The request is a list. It must be an object."),
        ({}, "items is missing. It is required."),
        ({"items": None}, "items is null. It must be a string or a list."),
        ({"items": [{}, {"role": "x"}]}, "items[1].role is 'x'. It must be one of tool, user."),
        (
            {"items": [{"role": "x - at `$.y`"}]},
            "items[0].role is 'x - at `$.y`'. It must be one of tool, user.",
        ),
        ({"items": [{"count": 0}]}, "items[0].count is out of range. It must be an integer >= 1."),
        (
            {"items": [{"weights": {"a": "b"}}]},
            "items[0].weights[...] is a string. It must be a number.",
        ),
    ],
)
def test_an_error_names_the_field_the_fault_and_what_is_expected(body, message):
    with pytest.raises(InputError) as caught:
        parse(body, Body)
    assert str(caught.value) == message


def test_a_part_of_a_request_is_named_by_its_whole_path():
    with pytest.raises(InputError, match=r"^input\[2\]\.items is missing"):
        parse({}, Body, "input[2]")
