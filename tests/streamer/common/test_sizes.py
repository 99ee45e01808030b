import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv41_stream.common.sizes import format_size, parse_size
from dsv41_stream.errors import InputError

GIB = 1 << 30


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *[(text, 96 * GIB) for text in ("96G", "96g", "96gb", "96 GiB", " 96Gi\n", "96\u00a0GB")],
        ("1.5G", 3 * GIB // 2),
        (".5t", 512 * GIB),
        ("900M", 900 << 20),
        ("4096 B", 4096),
        ("80%", 80 * GIB),
        ("12.5 %", 25 * GIB // 2),
        (96, 96),
    ],
)
def test_sizes_read_as_typed(typed, size):
    assert parse_size(typed, 100 * GIB) == size


@pytest.mark.parametrize(("typed", "hint"), [("96", "96G"), ("900", "900M"), ("9663676416", "6B")])
def test_a_bare_number_gets_a_hint(typed, hint):
    with pytest.raises(InputError, match=f"no unit.*{hint}"):
        parse_size(typed, GIB)


@pytest.mark.parametrize(
    "typed", ["", "G", "-1G", "0G", "101%", "1,5G", "nanG", "1e9G", "9X", "9" * 5000, 0, True, 1.5]
)
def test_other_sizes_are_refused(typed):
    with pytest.raises(InputError):
        parse_size(typed, GIB)


@given(st.integers(1, 1 << 50))
def test_a_formatted_size_can_be_typed_back(size):
    assert parse_size(format_size(size), 0) == pytest.approx(size, rel=0.006)
