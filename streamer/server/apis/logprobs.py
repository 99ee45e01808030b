"""Log probabilities, in the two shapes that OpenAI's APIs give them."""

from __future__ import annotations

import codecs

from dsv41_stream import Engine, PreparedRequest, TokenLogprobs
from dsv41_stream.common.validation import Json

from ..http.json_writer import JsonList

_BYTES_PER_ENTRY = 24  # a token and its number, as JSON


def _text_of(data: bytes) -> str:
    """A token's text. A partial character is escaped as OpenAI does, so tokens stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _rounded(logprob: float) -> float:
    """Keep nine digits, which is all the precision that float32 logits have."""
    return float(f"{logprob:.9g}")


def logprobs_entry(event: TokenLogprobs, engine: Engine) -> Json:
    """One token's logprobs, in the shape of Chat Completions and Responses."""

    def describe(token: int, logprob: float) -> Json:
        data = engine.token_bytes(token)
        return {"token": _text_of(data), "logprob": _rounded(logprob), "bytes": list(data)}

    top = [describe(token, logprob) for token, logprob in event.top]
    return describe(event.token, event.logprob) | {"top_logprobs": top}


def echo_size(prompt_tokens: int, top_count: int) -> int:
    """About how many bytes of JSON a prompt's logprobs take."""
    return prompt_tokens * (top_count + 2) * _BYTES_PER_ENTRY


class LogprobColumns:
    """The shape of Completions: one list for each field. The first token's text is at `offset`."""

    def __init__(self, engine: Engine, offset: int) -> None:
        self._engine = engine
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._tokens = JsonList()
        self._logprobs = JsonList()
        self._tops = JsonList()
        self._offsets = JsonList()

    @property
    def size(self) -> int:
        return self._tokens.size + self._logprobs.size + self._tops.size + self._offsets.size

    def add_prompt(self, request: PreparedRequest) -> None:
        """Add the prompt's tokens. Nothing comes before the first, so it has no probability."""
        self._add(int(request.prompt_ids[0]), None, None)
        for scored in request.prompt_logprobs():
            self.add(scored)

    def add(self, event: TokenLogprobs) -> None:
        top = {}
        for token, logprob in (*event.top, (event.token, event.logprob)):
            top[_text_of(self._engine.token_bytes(token))] = _rounded(logprob)
        self._add(event.token, _rounded(event.logprob), top)

    def take(self) -> Json:
        return {
            "tokens": self._tokens.take(),
            "token_logprobs": self._logprobs.take(),
            "top_logprobs": self._tops.take(),
            "text_offset": self._offsets.take(),
        }

    def _add(self, token: int, logprob: float | None, top: Json | None) -> None:
        data = self._engine.token_bytes(token)
        self._tokens.append(_text_of(data))
        self._logprobs.append(logprob)
        self._tops.append(top)
        self._offsets.append(max(self._offset, 0))
        self._offset += len(self._decoder.decode(data))
