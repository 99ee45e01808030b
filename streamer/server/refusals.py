"""Errors with their HTTP status, before they take an API's shape."""

from __future__ import annotations

from dsv41_stream.chat.prompts import PromptTooLong
from dsv41_stream.common.json_data import well_formed
from dsv41_stream.errors import Cancelled, InputError, StreamError


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.status = status
        self.message = well_formed(message)  # a file's name in it need not be UTF-8
        self.code = code


def busy() -> Refusal:
    message = "The server's queue is full. Send the request again shortly."
    return Refusal(429, message, "rate_limit_exceeded")


def as_refusal(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case PromptTooLong():
            return Refusal(400, str(error), "context_length_exceeded")
        case InputError():
            return Refusal(400, str(error))
        case Cancelled():
            return Refusal(503, "The server is shutting down. Send the request again later.")
        case StreamError():
            return Refusal(500, str(error))
    return Refusal(500, f"The server met an internal error: {error!r}")
