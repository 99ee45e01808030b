"""Generated tokens as events: decoded, parsed, and cut at a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..tokenizer import Tokenizer
from .events import Finished, Piece, Reason, Reasoning, Text, ToolCall
from .output import Parser, Scanner
from .settings import Settings


class Reader:
    def __init__(
        self, tokenizer: Tokenizer, ends: frozenset[int], parser: Parser, settings: Settings
    ) -> None:
        self._text, self._ends, self._parser = tokenizer.stream(), ends, parser
        self._settings = settings
        self._stops = Scanner(settings.stop_strings)
        self._tokens: list[int] = []
        self._reasoning_tokens = self._calls = 0

    def read(self, tokens: Iterable[int]) -> Iterator[Piece]:
        for piece in self._pieces(tokens):
            if isinstance(piece, ToolCall):
                if held := self._stops.flush():
                    yield Text(held)
                self._calls += 1
                yield piece
                if not self._settings.parallel_tool_calls:
                    return
            elif isinstance(piece, Reasoning):
                self._reasoning_tokens = len(self._tokens)
                if piece.text:
                    yield piece
            else:
                if text := self._stops.push(piece.text):
                    yield Text(text)
                if self._stops.found:
                    return
        if held := self._stops.flush():
            yield Text(held)

    def _pieces(self, tokens: Iterable[int]) -> Iterator[Piece]:
        for token in tokens:
            self._tokens.append(token)
            if token not in self._ends:
                yield from self._parser.push(self._text.push(token))
        yield from self._parser.push(self._text.flush())
        yield from self._parser.finish()

    def finished(self, prompt_tokens: int, cached_tokens: int) -> Finished:
        settings, stop = self._settings, self._stops.found
        ended = not settings.ignore_eos and not self._ends.isdisjoint(self._tokens[-1:])
        reason: Reason = "length"
        if stop:
            reason = "stop"
        elif self._calls and not settings.parallel_tool_calls:
            reason = "tool_calls"
        elif ended and not self._parser.withheld:
            reason = "tool_calls" if self._calls else "stop"
        tokens = tuple(self._tokens)
        return Finished(reason, prompt_tokens, cached_tokens, tokens, self._reasoning_tokens, stop)
