"""Log probabilities, in the two shapes that OpenAI's APIs give them."""

from __future__ import annotations

import codecs

from dsv41_stream.chat.events import TokenLogprobs
from dsv41_stream.common.types import Floats
from dsv41_stream.common.validation import Json
from dsv41_stream.core.output_processor import token_logprobs
from dsv41_stream.tokenizer import Tokenizer

from .encoding import JsonList

_BYTES_PER_ENTRY = 24  # a token and its number, as JSON


def _text_of(data: bytes) -> str:
    """Part of a character is written as OpenAI writes it, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _short(logprob: float) -> float:
    """Nine digits hold a float32, which is all that the logits have."""
    return float(f"{logprob:.9g}")


def entry_of(event: TokenLogprobs, tokenizer: Tokenizer) -> Json:
    """For Chat Completions and Responses."""

    def describe(token: int, logprob: float) -> Json:
        data = tokenizer.bytes_of(token)
        return {"token": _text_of(data), "logprob": _short(logprob), "bytes": list(data)}

    top = [describe(token, logprob) for token, logprob in event.top]
    return describe(event.token, event.logprob) | {"top_logprobs": top}


def echo_size(prompt_tokens: int, top_count: int) -> int:
    return prompt_tokens * (top_count + 2) * _BYTES_PER_ENTRY


class Columns:
    """For Completions: a list for each field. `offset` is where the first token is in the text."""

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer = tokenizer
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens = JsonList()
        self._logprobs = JsonList()
        self._tops = JsonList()
        self._offsets = JsonList()

    @property
    def size(self) -> int:
        return self._tokens.size + self._logprobs.size + self._tops.size + self._offsets.size

    def add_first(self, token: int) -> None:
        """Nothing comes before a prompt's first token, so it has no probability."""
        self._add(token, None, None)

    def add(self, event: TokenLogprobs) -> None:
        top = {}
        for token, logprob in (*event.top, (event.token, event.logprob)):
            top[_text_of(self._tokenizer.bytes_of(token))] = _short(logprob)
        self._add(event.token, _short(event.logprob), top)

    def take(self) -> Json:
        return {
            "tokens": self._tokens.take(),
            "token_logprobs": self._logprobs.take(),
            "top_logprobs": self._tops.take(),
            "text_offset": self._offsets.take(),
        }

    def _add(self, token: int, logprob: float | None, top: Json | None) -> None:
        data = self._tokenizer.bytes_of(token)
        self._tokens.append(_text_of(data))
        self._logprobs.append(logprob)
        self._tops.append(top)
        self._offsets.append(max(self._offset, 0))
        self._offset += len(self._decoder.decode(data))


class PromptScorer:
    """A `take_prompt_logits`. The engine thread calls it, before the answer's first event."""

    def __init__(self, columns: Columns, prompt: memoryview, top_count: int) -> None:
        self._columns = columns
        self._prompt = prompt
        self._top_count = top_count
        self._scored = 1
        columns.add_first(prompt[0])

    def __call__(self, logits: Floats) -> None:
        """`logits` is [rows, vocab]. A row scores the token after its own."""
        for row in logits[: len(self._prompt) - self._scored]:
            self._columns.add(token_logprobs(row, self._prompt[self._scored], self._top_count))
            self._scored += 1
