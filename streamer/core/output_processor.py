"""Turns generated tokens into events: it detokenizes, parses, and cuts at a stop string."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dsv41_stream.chat.events import (
    Event,
    Finished,
    Piece,
    Reason,
    Reasoning,
    Text,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
)
from dsv41_stream.chat.parser import Parser, Stage, StopScanner
from dsv41_stream.chat.rules import Checks
from dsv41_stream.common.types import Floats
from dsv41_stream.sampling.params import SamplingParams
from dsv41_stream.sampling.ranking import top_tokens


def token_logprobs(logits: Floats, token: int, top_count: int) -> TokenLogprobs:
    """The log probabilities of `token` and of the `top_count` likeliest. `logits` is [vocab]."""
    highest = float(logits.max())
    log_total = highest + float(np.log(np.exp(logits - highest).sum(dtype=np.float64)))
    top = [(int(i), float(logits[i]) - log_total) for i in top_tokens(logits, top_count)]
    return TokenLogprobs(token, float(logits[token]) - log_total, tuple(top))


class MessageBuilder:
    """Joins the pieces into an assistant message. The arguments are its prefilled start."""

    def __init__(self, reasoning: str = "", content: str = "") -> None:
        self._reasoning = io.StringIO()
        self._reasoning.write(reasoning)
        self._content = io.StringIO()
        self._content.write(content)
        self.begun = len(content)  # characters of the content that were not generated
        self._calls: list[dict[str, Any]] = []

    def add(self, piece: Piece) -> None:
        if isinstance(piece, Text):
            self._content.write(piece.text)
        elif isinstance(piece, Reasoning):
            self._reasoning.write(piece.text)
        elif isinstance(piece, ToolCall):
            function = {"name": piece.name, "arguments": piece.arguments}
            self._calls.append({"id": piece.id, "type": "function", "function": function})

    def build(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self._content.getvalue()}
        if reasoning := self._reasoning.getvalue():
            message["reasoning_content"] = reasoning
        if self._calls:
            message["tool_calls"] = self._calls
        return message


class OutputProcessor:
    """One answer's events. Call `push` for each token until `done` or a limit, and then `finish`.

    Both raise InvalidOutput if a finished tool call or answer breaks its schema.
    """

    def __init__(
        self,
        ends: frozenset[int],
        parser: Parser,
        params: SamplingParams,
        message: MessageBuilder,
        checks: Checks,
    ) -> None:
        self.done = False  # the answer has ended, and needs no more tokens
        self._ends = ends
        self._parser = parser
        self._params = params
        self._message = message
        self._checks = checks
        self._stops = StopScanner(params.stop_strings)
        self._tokens: list[int] = []
        self._reasoning_tokens = 0
        self._calls = 0
        self._cut = False  # by a stop string, or after the one call that is allowed

    def push(self, token: int, logits: Floats) -> list[Event]:
        """Returns the token's events. `logits` is [vocab], before any logits processor."""
        self._tokens.append(token)
        events: list[Event] = []
        if self._params.logprobs is not None:
            events.append(token_logprobs(logits, token, self._params.logprobs))
        if token in self._ends:
            self.done = not self._params.ignore_eos
            if self.done:
                events += self._recorded(self._filter(self._parser.end()))
        else:
            events += self._recorded(self._filter(self._parser.push(token)))
            self._reasoning_tokens += self._parser.stage is Stage.REASONING
        return events

    def finish(self, prompt_tokens: int, cached_tokens: int) -> list[Event]:
        """Returns the text that was held back, and then `Finished`."""
        events: list[Event] = []
        if not self._cut:
            events += self._recorded(self._filter(self._parser.finish()))
        if not self._cut and (held := self._stops.flush()):
            events += self._recorded([Text(held)])
        finished = self._finished(prompt_tokens, cached_tokens)
        if finished.reason == "stop" and not self._calls:
            self._checks.check_text(finished.message["content"], self._message.begun)
        return [*events, finished]

    def _recorded(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._message.add(piece)
            yield piece

    def _filter(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if isinstance(piece, Reasoning):
                yield piece
            elif isinstance(piece, Text):
                if text := self._stops.push(piece.text):
                    yield Text(text)
                self._cut = self._stops.found is not None
            elif isinstance(piece, ToolCallDelta):
                if held := self._stops.flush():  # a stop string does not reach across a call
                    yield Text(held)
                if self._params.call_deltas:
                    yield piece
            else:
                self._checks.check_call(piece)
                self._calls += 1
                yield piece
                self._cut = not self._params.parallel_tool_calls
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
        elif ended:
            reason = "tool_calls" if self._calls else "stop"
        return Finished(
            reason=reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            tokens=tuple(self._tokens),
            reasoning_tokens=self._reasoning_tokens,
            stop=stop,
            message=self._message.build(),
        )
