"""What the APIs with several choices share: their order, usage, and llama.cpp's extras."""

from __future__ import annotations

import dataclasses
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from dsv41_stream import Finished, PreparedRequest
from dsv41_stream.common.validation import Json

from ..http.json_writer import JsonList
from .base import Reply
from .sampling import SamplingFields


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoiceFields(SamplingFields, kw_only=True):
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None  # llama.cpp


@dataclasses.dataclass
class _Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0


def phase_timings(name: str, tokens: int, seconds: float) -> Json:
    """One phase's part of llama.cpp's `timings`."""
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


class ChoicesReply(Reply):
    max_choices = 128
    stream_end = b"data: [DONE]\n\n"
    chunk_object: str  # the `object` field of a streamed chunk
    body_object: str  # and of a reply that is not streamed

    def init_choices(self, fields: ChoiceFields) -> None:
        self.index = 0  # of the choice whose events are being added
        self.choices_per_prompt = self.num_choices
        self._streams_usage = (fields.stream_options or StreamOptions()).include_usage
        self._streams_progress = fields.return_progress
        self._began = time.monotonic()
        self._finished = JsonList()
        self._totals = _Totals()

    @abstractmethod
    def empty_delta(self) -> Json:
        """The fields of a streamed choice that adds nothing."""

    def max_together(self) -> int:
        """Each choice holds its prompt, so they come to no more tokens than the contexts have."""
        plan = self.engine.plan
        return plan.contexts * plan.context_length // self.longest_prompt

    @property
    def longest_prompt(self) -> int:
        return len(self.request.prompt_ids)

    def next_choice(self, request: PreparedRequest) -> None:
        self.index += 1
        self.request = request

    def choice_options(self, index: int) -> dict[str, Any]:
        """`options` for a choice. With one seed, a prompt's choices would be the same."""
        if "seed" not in self.options:
            return self.options
        seed = self.options["seed"] + index % self.choices_per_prompt
        return self.options | {"seed": seed % (1 << 64)}

    def keep_alive(self) -> Iterator[Json]:
        yield self.chunk(self.empty_delta())

    def progress(self, done: int, total: int) -> Iterator[Json]:
        if self._streams_progress:
            length = len(self.request.prompt_ids)
            progress = {
                "total": length,
                "cache": length - total,
                "processed": length - total + done,
                "time_ms": round(1000 * (time.monotonic() - self._began)),
            }
            yield self.chunk(self.empty_delta()) | {"prompt_progress": progress}

    def chunk(self, fields: Json) -> Json:
        return self._head(self.chunk_object) | {"choices": [self._choice(fields)]}

    def finish(self, fields: Json, end: Finished) -> Iterator[Json]:
        """End a choice. `fields` are its last delta's in a stream, and otherwise all of its own."""
        self._count(end)
        fields = fields | {"finish_reason": end.reason}
        if not self.streamed:
            self._finished.append(self._choice(fields))
        elif self.index < self.num_choices - 1:
            yield self.chunk(fields)
        else:
            yield self.chunk(fields) | {"timings": self._timings()}
            if self._streams_usage:
                yield self._head(self.chunk_object) | {"choices": [], **self._summary()}
        self._began = time.monotonic()

    def body(self) -> object:
        return self._head(self.body_object) | {"choices": self._finished.take(), **self._summary()}

    @property
    def size(self) -> int:
        return self._finished.size

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model_name}

    def _choice(self, fields: Json) -> Json:
        return {"index": self.index, "logprobs": None, "finish_reason": None, **fields}

    def _count(self, end: Finished) -> None:
        totals = self._totals
        if self.index % self.choices_per_prompt == 0:
            totals.prompt_tokens += end.prompt_tokens
            totals.cached_tokens += end.cached_tokens
        totals.completion_tokens += len(end.tokens)
        totals.reasoning_tokens += end.reasoning_tokens
        totals.prefill_seconds += self.request.timings.prefill_seconds
        totals.decode_seconds += self.request.timings.decode_seconds

    def _timings(self) -> Json:
        totals = self._totals
        return {
            "cache_n": totals.cached_tokens,
            **phase_timings(
                "prompt", totals.prompt_tokens - totals.cached_tokens, totals.prefill_seconds
            ),
            **phase_timings("predicted", totals.completion_tokens, totals.decode_seconds),
        }

    def _summary(self) -> Json:
        totals = self._totals
        usage = {
            "prompt_tokens": totals.prompt_tokens,
            "completion_tokens": totals.completion_tokens,
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": totals.reasoning_tokens},
        }
        return {"usage": usage, "timings": self._timings()}
