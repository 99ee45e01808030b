"""Errors with an HTTP status. Each API gives them its own JSON shape."""

from __future__ import annotations

from dsv41_stream import Cancelled, InputError, PromptTooLong, StreamError, WakeError
from dsv41_stream.common.json_data import well_formed


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        self.status = status
        self.message = well_formed(message)  # a file name in it may not be UTF-8
        self.code = code  # OpenAI's `error.code`


def busy() -> HttpError:
    message = "The server's queue is full. Send the request again shortly."
    return HttpError(429, message, "rate_limit_exceeded")


def shutting_down() -> HttpError:
    return HttpError(503, "The server is shutting down. Send the request again later.")


def as_http_error(error: BaseException) -> HttpError:
    """The status and message that a client gets for any exception."""
    match error:
        case HttpError():
            return error
        case PromptTooLong():
            return HttpError(400, str(error), "context_length_exceeded")
        case InputError():
            return HttpError(400, str(error))
        case Cancelled():
            return shutting_down()
        case WakeError():
            return HttpError(503, str(error))
        case StreamError():
            return HttpError(500, str(error))
    return HttpError(500, f"The server met an internal error: {error!r}")
