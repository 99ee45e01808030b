"""Reading what the user types or pastes, with prompt_toolkit."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from dsv41_stream import StreamError
from dsv41_stream.common.atomic import replacing
from dsv41_stream.common.folders import cache_folder

from .display import say

HISTORY_BYTES = 256 << 10  # of earlier runs, all of which is loaded
LONGEST_REMEMBERED = 16 << 10  # characters of one entry

# One line that starts with a slash and a word. `/etc/hosts is empty` is no command.
COMMAND = re.compile(r"(?P<name>/(?:[A-Za-z]+|\?))(?:[ \t]+(?P<argument>.*?))?\s*")


def open_session(completers: Mapping[str, Completer | None]) -> PromptSession[str]:
    """Make the prompt. `completers` maps each command to the completer of its argument."""
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")  # some terminals never report the cursor
    return PromptSession(
        "> ",
        history=_open_history(cache_folder() / "chat-history"),
        completer=_CommandCompleter(completers),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
        key_bindings=_key_bindings(),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        enable_suspend=True,
        output=create_output(always_prefer_tty=True),  # stdout may be a file
    )


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("enter", filter=~is_searching)
    def send_or_continue(event: KeyPressEvent) -> None:
        if _text_follows(event) and not COMMAND.fullmatch(event.current_buffer.text):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    @bindings.add(
        "tab", filter=Condition(lambda: not get_app().current_buffer.text.startswith("/"))
    )
    def indent(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return bindings


def _text_follows(event: KeyPressEvent) -> bool:
    """Whether more typed text is queued, which means a paste that the terminal did not bracket."""
    return any(not isinstance(press.key, Keys) for press in event.key_processor.input_queue)


class _CommandCompleter(Completer):
    def __init__(self, completers: Mapping[str, Completer | None]) -> None:
        self._completers = completers

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed, space, argument = document.text_before_cursor.partition(" ")
        if not space:
            for name in self._completers:
                if name.startswith(typed.lower()):
                    yield Completion(name, -len(typed))
        elif completer := self._completers.get(typed.lower()):
            yield from completer.get_completions(Document(argument.lstrip()), event)


class _BoundedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        """As in a shell, what starts with a space is not written."""
        if len(string) <= LONGEST_REMEMBERED and not string.startswith(" "):
            with contextlib.suppress(OSError, UnicodeError):  # a full disk must not end the chat
                super().store_string(string)


def _open_history(path: Path) -> History:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        if path.stat().st_size > 2 * HISTORY_BYTES:
            with path.open("rb") as old, replacing(path) as new:
                old.seek(-HISTORY_BYTES, os.SEEK_END)
                _, separator, entries = old.read().partition(b"\n# ")  # which starts an entry
                new.write(separator + entries)
    except (OSError, StreamError) as error:
        say(f"What you type is remembered for this run only. {error}")
        return InMemoryHistory()
    return _BoundedHistory(path)
