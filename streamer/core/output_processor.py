"""Generated tokens as events: decoded, parsed, and cut at a stop string."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dsv41_stream.chat.events import Finished, Piece, Reason, Reasoning, Text, ToolCall
from dsv41_stream.chat.parser import Parser, Scanner
from dsv41_stream.engram.tables import Floats
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.tokenizer import Tokenizer


class OutputProcessor:
    """The engine calls `push` for each token until `done` or a limit, and then `finish`."""

    def __init__(
        self, tokenizer: Tokenizer, ends: frozenset[int], parser: Parser, params: SamplingParams
    ) -> None:
        self.done = False  # the answer has ended, and needs no more tokens
        self._text = tokenizer.stream()
        self._ends = ends
        self._parser = parser
        self._params = params
        self._stops = Scanner(params.stop_strings)
        self._tokens: list[int] = []
        self._reasoning_tokens = 0
        self._calls = 0
        self._cut = False

    def push(self, token: int, logits: Floats) -> list[Piece]:
        """`logits` is [vocab]: the model's own, from which `token` was drawn."""
        self._tokens.append(token)
        if token in self._ends:
            self.done = not self._params.ignore_eos
            return []
        return list(self._filter(self._parser.push(self._text.push(token))))

    def finish(self, prompt_tokens: int, cached_tokens: int) -> list[Piece | Finished]:
        """What was held back, and then `Finished`."""
        events: list[Piece | Finished] = []
        if not self._cut:
            events += self._filter(self._parser.push(self._text.flush()))
        if not self._cut:
            events += self._filter(self._parser.finish())
        if not self._cut and (held := self._stops.flush()):
            events.append(Text(held))
        return [*events, self._finished(prompt_tokens, cached_tokens)]

    def _filter(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if isinstance(piece, ToolCall):
                if held := self._stops.flush():
                    yield Text(held)
                self._calls += 1
                yield piece
                self._cut = not self._params.parallel_tool_calls
            elif isinstance(piece, Reasoning):
                self._reasoning_tokens = len(self._tokens)
                if piece.text:
                    yield piece
            else:
                if text := self._stops.push(piece.text):
                    yield Text(text)
                self._cut = self._stops.found is not None
            if self._cut:
                self.done = True
                return

    def _finished(self, prompt_tokens: int, cached_tokens: int) -> Finished:
        params = self._params
        stop = self._stops.found
        ended = not params.ignore_eos and not self._ends.isdisjoint(self._tokens[-1:])
        reason: Reason = "length"
        if stop:
            reason = "stop"
        elif self._calls and not params.parallel_tool_calls:
            reason = "tool_calls"
        elif ended and not self._parser.withheld:
            reason = "tool_calls" if self._calls else "stop"
        tokens = tuple(self._tokens)
        return Finished(reason, prompt_tokens, cached_tokens, tokens, self._reasoning_tokens, stop)
