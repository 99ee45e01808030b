"""The stages of a request before it runs, for hosts that need more control than `Engine.chat`.

conversation = engine.parse_chat(body)         # a Conversation: validated
request = engine.prepare(conversation, ...)    # a PreparedRequest: tokenized, grammar compiled
events = engine.run(request)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dsv41_stream.chat.events import TokenLogprobs
from dsv41_stream.chat.messages import Request
from dsv41_stream.chat.messages.tools import Declared
from dsv41_stream.chat.prompts import Ids
from dsv41_stream.common.types import Floats
from dsv41_stream.core.generation import Generation
from dsv41_stream.core.output_processor import token_logprobs
from dsv41_stream.errors import InputError


class Tool(NamedTuple):
    """A tool as the client declared it."""

    name: str
    namespace: str | None
    kind: str  # "function", "custom" (it takes free text) or "tool_search"


class Conversation:
    """A validated chat request: its messages, tools and response format."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.thinking: bool = request.conversation.thinking_mode  # the answer opens with reasoning
        self.has_images = bool(request.images)
        self.notices = request.notices  # what was accepted but is left out, or not enforced
        self.unused_fields = request.unread  # the body's fields that do not affect the prompt
        self.tools = _tools(request.tools)  # by the name that a `ToolCall` has


def _tools(declared: Mapping[str, Declared]) -> dict[str, Tool]:
    return {name: Tool(tool.name, tool.namespace, tool.kind) for name, tool in declared.items()}


class PreparedRequest:
    """A tokenized prompt with its sampling options, ready for one call of `Engine.run`."""

    def __init__(self, generation: Generation, prompt_logprobs: int | None = None) -> None:
        self.prompt_ids: Ids = generation.prompt.tokens  # int32; image positions are negative
        self.notices = generation.notices  # the parts of its schemas that are not enforced
        self.params = generation.params  # with the model's default temperature filled in
        self.timings = generation.timings  # the engine updates these while the request runs
        self._generation: Generation | None = generation
        self._scores = None
        if prompt_logprobs is not None:
            self._scores = _PromptScores(self.prompt_ids, prompt_logprobs)
            generation.take_prompt_logits = self._scores.add

    def prompt_logprobs(self) -> Iterator[TokenLogprobs]:
        """The scores of the prompt's tokens from the second on, if `prepare` was asked for them.

        They are complete by the time of the first event.
        """
        return iter(self._scores or ())

    def _take(self) -> Generation:
        """Hand the generation to the engine, so that a finished request keeps no grammar alive."""
        generation, self._generation = self._generation, None
        if generation is None:
            raise InputError("This request has already run. Prepare another.")
        return generation


class _PromptScores:
    """A prompt's logprobs in arrays, which take a tenth of the memory of `TokenLogprobs`."""

    def __init__(self, prompt: Ids, top_count: int) -> None:
        self._targets = prompt[1:]  # a row of logits scores the token after its own
        self._count = 0
        self._top_ids = np.empty((len(self._targets), top_count), np.int32)
        self._logprobs = np.empty((len(self._targets), 1 + top_count))  # the target's comes first

    def add(self, logits: Floats) -> None:
        """`logits` is [rows, vocab]: the prompt's next rows. Called on the engine thread."""
        for row, target in zip(logits, self._targets[self._count :].data, strict=False):
            scored = token_logprobs(row, target, self._top_ids.shape[1])
            self._top_ids[self._count] = [token for token, _ in scored.top]
            self._logprobs[self._count] = [scored.logprob, *(value for _, value in scored.top)]
            self._count += 1

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for i in range(self._count):
            own, *others = self._logprobs[i].tolist()
            top = zip(self._top_ids[i].tolist(), others, strict=True)
            yield TokenLogprobs(int(self._targets[i]), own, tuple(top))
