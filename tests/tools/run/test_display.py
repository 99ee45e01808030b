"""Lines break between words, however the text is cut into tokens."""

import os
import pty
import textwrap

from hypothesis import given
from hypothesis import strategies as st

from dsv41_stream.tools.run.display import WordWrapper, Writer


def wrapped(text, columns, step=3):
    wrapper = WordWrapper()
    text += "\n"
    tokens = [text[start : start + step] for start in range(0, len(text), step)]
    return "".join(wrapper.push(token, columns) for token in tokens).splitlines()


@given(st.lists(st.text("abé", min_size=1, max_size=9), min_size=1), st.integers(10, 30))
def test_prose_breaks_where_textwrap_breaks_it(words, columns):
    text = " ".join(words)
    assert wrapped(text, columns) == textwrap.wrap(text, columns)


def test_code_indents_long_words_and_wide_letters_survive():
    code = ["```py", "    return a + b + c + d", "```"]
    assert wrapped("\n".join([*code, "  - one two three"]), 12) == [*code, "  - one two", "three"]
    assert wrapped("a " + "x" * 25, 10) == ["a", "x" * 10, "x" * 10, "x" * 5]
    assert wrapped("你好世界你好", 9) == ["你好世界", "你好"]


def test_a_model_cannot_send_escapes_to_a_terminal():
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream:
        Writer(stream).write("a\x1b[2J\x07\rb\n")
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 100)
    os.close(screen)
    assert shown == b"a[2Jb\r\n"
