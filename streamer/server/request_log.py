"""One log line for each request, as `name=value` pairs. It holds no text of a prompt or answer."""

from __future__ import annotations

import json
import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import Scope

from dsv41_stream import Finished, PreparedRequest, Stats

from .errors import HttpError

log = logging.getLogger("dsv41_stream.server")
SCOPE_KEY = "dsv41_stream.request_log"
ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's and Anthropic's clients look
_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_BARE_VALUE = re.compile(r"[\w.,:/-]+", re.ASCII)
_MAX_VALUE = 400  # characters


class RequestLog:
    """Filled in as a request runs, and written when it ends."""

    def __init__(self, scope: Scope) -> None:
        sent = Headers(scope=scope).get("x-request-id", "")
        self.id = sent if _CLIENTS_ID.fullmatch(sent) else f"req_{secrets.token_hex(12)}"
        self.status = 499  # nginx's, for a client that left before any response
        self.fields: dict[str, object] = {}  # any others for the line
        self.load_seconds = 0.0  # spent waiting for the model to load or to wake
        self._client = (scope.get("client") or ["local"])[0]
        self._api = scope["path"]
        self._began = time.monotonic()
        self._answers: list[_Answer] = []

    def add_answer(self, request: PreparedRequest, end: Finished) -> None:
        self._answers.append(_Answer(request, end))

    def add_hit_rate(self, before: Stats, after: Stats) -> None:
        """The expert cache's, while decoding. Requests that ran meanwhile count too."""
        hits = after.decode_expert_hits - before.decode_expert_hits
        misses = after.decode_expert_misses - before.decode_expert_misses
        if not hits + misses:  # the prefill gave the whole answer
            hits = after.expert_hits - before.expert_hits
            misses = after.expert_misses - before.expert_misses
        if hits + misses:
            self.fields["hit_rate"] = f"{hits / (hits + misses):.3f}"

    def add_error(self, error: HttpError) -> None:
        self.status = error.status
        is_quoting = error.status == 400  # such a message may quote the request
        self.fields["error"] = (error.code or "invalid_request") if is_quoting else error.message

    def write(self) -> None:
        fields = {
            "id": self.id,
            "client": self._client,
            "api": self._api,
            "status": self.status,
            "seconds": f"{time.monotonic() - self._began:.2f}",
            **self._totals(),
            **self.fields,
        }
        log.info(" ".join(f"{name}={_quoted(value)}" for name, value in fields.items()))

    def _totals(self) -> dict[str, object]:
        answers = self._answers
        if not answers:
            return {}
        prompt = sum(answer.prompt_tokens for answer in answers)
        reused = sum(answer.reused_tokens for answer in answers)
        generated = sum(answer.generated_tokens for answer in answers)
        prefill_seconds = sum(answer.timings.prefill_seconds for answer in answers)
        decode_seconds = sum(answer.timings.decode_seconds for answer in answers)
        return {
            "queue_seconds": f"{self.load_seconds + answers[0].timings.queue_seconds:.2f}",
            "prompt_tokens": prompt,
            "reused_tokens": reused,
            "generated_tokens": generated,
            "prefill_tok_s": _speed(prompt - reused, prefill_seconds),
            # The prefill gives each answer's first token.
            "decode_tok_s": _speed(generated - len(answers), decode_seconds),
            "finish_reason": ",".join(sorted({answer.reason for answer in answers})),
        }


class _Answer:
    """The figures of one choice, without its tokens."""

    def __init__(self, request: PreparedRequest, end: Finished) -> None:
        self.timings = request.timings
        self.prompt_tokens = end.prompt_tokens
        self.reused_tokens = end.cached_tokens
        self.generated_tokens = len(end.tokens)
        self.reason = end.reason


def _speed(tokens: int, seconds: float) -> str:
    return f"{max(tokens, 0) / seconds if seconds else 0:.1f}"


def _quoted(value: object) -> str:
    """Clients choose some values, so anything but a plain word is an ASCII string of JSON."""
    text = str(value)[:_MAX_VALUE]
    return text if _BARE_VALUE.fullmatch(text) else json.dumps(text)
