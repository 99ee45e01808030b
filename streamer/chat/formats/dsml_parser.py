"""Parses DeepSeek's output into reasoning, text and tool calls. Only special tokens are markup.

    reasoning</think>text

    <｜DSML｜ calls>
    <｜DSML｜ invoke name="tides">
    <｜DSML｜ parameter name="harbour" string="true">Brest</｜DSML｜ parameter>
    <｜DSML｜ parameter name="days" string="false">[1, 2]</｜DSML｜ parameter>
    </｜DSML｜ invoke>
    </｜DSML｜ calls>

`</think>` and `｜DSML｜` are special tokens. All the rest is ordinary tokens. Below, "DSML" is the
latter token. These are V4.1's spellings, and `dsml_tags` has V4's too.

The model may also talk about these tags. So a tag opens a block only outside code and quote marks,
and only once a second tag follows it. A block in the reasoning is a draft, and stays text, unless
the model stops right after it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from dsv41_stream.chat.events import Piece, Text
from dsv41_stream.chat.parser import Parser, Stage, unfinished_start
from dsv41_stream.chat.quoting import Quoting
from dsv41_stream.tokenizer import Tokenizer

from .dsml_tags import DSML, Tags

END_OF_REASONING = "</think>"

_BEFORE_DSML = re.compile(r"\n{0,2}(</?)?\Z")
_TAIL = 512  # characters at the end of a block, in which its end is looked for
# A value ends at "</" and DSML. If the model leaves that out, the next tag ends it.
_VALUE_ENDS = ("</parameter>\n</", "\n</")
_UNCLOSED_END = re.compile(r"(?:</parameter>\n|\n)?</?\Z")


class _Patterns:
    """The regular expressions for one spelling of the tags."""

    def __init__(self, tags: Tags) -> None:
        block, invoke, parameter = tags
        self.tag = re.compile(  # what follows DSML
            rf"(?P<bare>{block}|{invoke}|{parameter})>"
            rf'|{invoke} name="(?P<tool>.*?)">'
            rf'|{parameter} name="(?P<key>.*?)" string="(?P<string>true|false)">',
            re.DOTALL,
        )
        # The text between a block's first two DSML tokens, and the prefixes of that text.
        self.first_tag = re.compile(
            rf'(?: ?\w{{0,16}}calls>|{invoke} name="(?P<tool>[^"\n]*)">)'
            r"(?P<gap>[ \n]{0,8})(?P<next></?)?"
        )
        self.first_tag_begun = re.compile(
            rf' ?\w{{0,24}}|{invoke} (?:n|na|nam|name=?|name="[^"\n]{{0,256}}"?)?'
        )
        closer = f"</{DSML}(?:{block}|{invoke})>"
        self.block_end = re.compile(rf"{closer}\s*\Z")
        self.text_after_block = re.compile(rf"{closer}(?P<text>\s*[^\s<].*)", re.DOTALL)


class DsmlParser(Parser):
    def __init__(
        self,
        tokenizer: Tokenizer,
        tags: Tags,
        stage: Stage,
        tools: Collection[str],
        unwrap: Collection[str],
        drops_calls: bool,
        enforced: bool,
        prefix: str,
    ) -> None:
        """`enforced`: a grammar constrains the whole answer. `prefix`: the text it continues."""
        super().__init__(tokenizer, unwrap)
        self.stage = stage
        self._tokenizer = tokenizer
        self._spelling = tags
        self._patterns = _Patterns(tags)
        self._tools = tools
        self._enforced = enforced
        self._end_of_reasoning = tokenizer.special_token(END_OF_REASONING)
        self._special_tokens = {self._end_of_reasoning}
        if tools or drops_calls:
            self._special_tokens.add(tokenizer.special_token(DSML))
        self._quoting = Quoting()
        self._quoting.add(prefix)
        self._mentioned = False  # an opening tag was emitted as text, so its closers will be too
        self._held = ""  # text that belongs to the markup if DSML follows
        self._first_tag: str | None = None  # after `_held` and DSML, while it may open a block
        self._skipped: str | None = None  # a block that is a draft, or is dropped
        self._draft_tokens: list[int] = []
        self._tag: str | None = None  # since the last DSML, until the tag is whole
        self._tags = 0  # in this block
        self._parameters = 0  # in this call
        self._in_value = False
        self._value_is_string = False

    @property
    def call_pending(self) -> bool:
        return self._first_tag is not None and self.stage is Stage.TEXT and not self._in_sentence()

    @property
    def drafted_call(self) -> list[int] | None:
        is_draft = self._skipped and self.stage is Stage.REASONING
        has_ended = is_draft and self._patterns.block_end.search(self._tail())
        return self._draft_tokens if has_ended else None

    def push(self, token: int) -> list[Piece]:
        if self._skipped is not None and self.stage is Stage.REASONING:
            self._draft_tokens.append(token)
        return super().push(token)

    def end(self) -> list[Piece]:
        tokens = self.drafted_call
        if not tokens:
            return []
        self._skipped = None
        self.stage = Stage.TEXT
        self._enforced = True  # the block's first DSML opens it
        pieces = [piece for token in tokens for piece in self.push(token)]
        self._held = ""
        return [piece for piece in pieces if not isinstance(piece, Text)]

    def _emit(self, text: str) -> None:
        if len(self._special_tokens) > 1:
            self._quoting.add(text)
        super()._emit(text)

    def _on_special_token(self, token: int) -> None:
        if self.stage is Stage.CALLS:
            self._tag = ""
        elif token == self._end_of_reasoning:
            self._flush_held()
            if self.stage is Stage.REASONING:
                self._quoting = Quoting()
                self._mentioned = False
            self.stage = Stage.TEXT
        elif self._skipped is not None:
            self._skipped += DSML
        elif opening := self._opening():
            self._open_block(opening)
        else:
            self._give_up_first_tag()
            self._on_dsml_in_text()

    def _on_dsml_in_text(self) -> None:
        is_reasoning = self.stage is Stage.REASONING
        quoted = self._quoting.active_after(self._held.rstrip("</"))
        if self._held.endswith("<"):
            if self._enforced and not is_reasoning:
                self._start_calls()
                return
            if not quoted and not (is_reasoning and not (self._tools and self._starts_line())):
                self._first_tag = ""
                return
            self._mentioned = True
        elif self._held.endswith("</"):
            is_text = quoted or is_reasoning or self._mentioned or self._in_sentence()
            if not is_text:  # a closer with nothing to close
                self._emit(self._held.removesuffix("</"))
                self._held = ""
                self._tag = ""
                return
        self._on_text(DSML)

    def _starts_line(self) -> bool:
        return self._held.startswith("\n") or self._quoting.last == "\n"

    def _in_sentence(self) -> bool:
        return not self._starts_line() and self._quoting.last == " "

    def _opening(self) -> str | None:
        """The text between a block's first two DSML tokens, if this one is the second."""
        tag = self._patterns.first_tag.fullmatch(self._first_tag or "")
        if not (tag and tag["next"]):
            return None
        next_line = tag["gap"] in ("\n", "\n\n")
        if tag["tool"] is None:
            opens = next_line or self._starts_line()
            return f"{self._spelling.block}>\n{tag['next']}" if opens else None
        # The model may leave out the block's own tags.
        is_known = tag["tool"] in self._tools or not self._tools
        if is_known and next_line and not (self._in_sentence() or self._mentioned):
            return f'{self._spelling.invoke} name="{tag["tool"]}">\n{tag["next"]}'
        return None

    def _open_block(self, opening: str) -> None:
        dsml = self._tokenizer.special_token(DSML)
        less, between = (self._tokenizer.encode(text, special=False) for text in ("<", opening))
        tokens = [*less, dsml, *between, dsml]
        written, self._first_tag = f"{self._held}{DSML}{self._first_tag}{DSML}", None
        if self.stage is Stage.REASONING or not self._tools:
            self._skipped = written
            self._draft_tokens = tokens
            self._held = ""
        else:
            self.block_opening = tokens
            self._start_calls()
            self._on_text(opening)
            self._tag = ""

    def _start_calls(self) -> None:
        self.stage = Stage.CALLS
        self._held = ""
        self._tag = ""
        self._tags = 0

    def _give_up_first_tag(self) -> None:
        """Emit as text the tag that might have opened a block."""
        if self._first_tag is not None:
            text, self._first_tag = DSML + self._first_tag, None
            self._mentioned = True
            self._on_text(text)

    def _on_text(self, text: str) -> None:
        if self._first_tag is not None:
            tag = self._first_tag = self._first_tag + text
            patterns = self._patterns
            if not (patterns.first_tag.fullmatch(tag) or patterns.first_tag_begun.fullmatch(tag)):
                self._give_up_first_tag()
            return
        if self._skipped is not None:
            text = self._skip_block(text)
        elif self._tag is not None and self.stage is Stage.CALLS:
            text = self._read_tag(self._tag + text)
        elif self._tag is not None:
            text = self._skip_stray_closer(self._tag + text)
        if not text:
            return
        text = self._held + text
        if self.stage is not Stage.CALLS:
            markup = _BEFORE_DSML.search(text)
            assert markup  # it matches the empty end
            self._held = markup[0]
            self._emit(text[: markup.start()])
        elif self._in_value:
            cut = unfinished_start(text, _VALUE_ENDS)
            self._held = text[cut:]
            self._add_value(text[:cut])

    def _tail(self) -> str:
        return (self._skipped or "")[-_TAIL:]

    def _skip_block(self, text: str) -> str:
        """Collect a drafted or dropped block. Once text follows it, return what to emit."""
        is_draft = self.stage is Stage.REASONING
        self._skipped = f"{self._skipped if is_draft else self._tail()}{text}"
        after = self._patterns.text_after_block.search(self._tail())
        if not after:
            return ""
        block, self._skipped = self._skipped, None
        return block if is_draft else after["text"]

    def _flush_held(self) -> None:
        if self.call_pending:  # a call that a limit has cut short
            self._held = ""
            self._first_tag = None
        self._give_up_first_tag()
        if self.stage is Stage.REASONING:
            self._emit(self._skipped or "")
        if self.stage is not Stage.CALLS:
            self._emit(self._held)
        self._held = ""
        self._skipped = None
        self._tag = None

    def _skip_stray_closer(self, text: str) -> str:
        """Drop a closing tag that closes nothing, and return the rest of `text`."""
        self._tag = None
        for closer in (f"{name}>" for name in self._spelling):
            if text.startswith(closer):
                return text.removeprefix(closer)
            if closer.startswith(text):
                self._tag = text
                return ""
        return f"</{DSML}{text}"

    def _read_tag(self, text: str) -> str:
        """Handle the tag at the start of `text` once it is complete, and return the rest."""
        tag = self._patterns.tag.match(text)
        if not tag:
            self._tag = text
            return ""
        self._tag = None
        self._tags += 1
        self._close_value(properly=tag["bare"] == self._spelling.parameter)
        if tag["key"] is not None:
            self._open_value(tag["key"], tag["string"] == "true")
        elif tag["bare"] != self._spelling.parameter:
            self._close_call()
        if tag["tool"] is not None:
            self._begin_call(tag["tool"])
            self._parameters = 0
        elif tag["bare"] == self._spelling.block and self._tags > 1:
            self.stage = Stage.TEXT
        return text[tag.end() :]

    def _open_value(self, key: str, is_string: bool) -> None:
        before = ", " if self._parameters else "{"
        quote = '"' if is_string else ""
        self._add_arguments(f"{before}{json.dumps(key, ensure_ascii=False)}: {quote}")
        self._parameters += 1
        self._in_value = True
        self._value_is_string = is_string

    def _add_value(self, text: str) -> None:
        if self._value_is_string:
            text = json.dumps(text, ensure_ascii=False)[1:-1]  # escaped, without the quotes
        self._add_arguments(text)

    def _close_value(self, properly: bool) -> None:
        if self._in_value:
            rest = self._held.removesuffix("</") if properly else _UNCLOSED_END.sub("", self._held)
            self._add_value(rest)
        if self._in_value and self._value_is_string:
            self._add_arguments('"')
        self._in_value = False
        self._held = ""

    def _close_call(self) -> None:
        self._add_arguments("}" if self._parameters else "{}")
        self._end_call()
