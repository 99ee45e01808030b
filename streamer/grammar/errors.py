"""The errors of constrained decoding."""

from dsv41_stream.errors import InputError, StreamError


class InvalidOutput(StreamError):
    """The model's finished answer or call breaks its schema, or cannot be checked against it."""


class BadGrammar(InputError):
    """A grammar or schema is within the size limits, but does not compile."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The grammar or schema cannot be used: {reason}. Correct it.")


def too_complex(reason: str) -> InputError:
    """The error for a grammar or schema that is past a limit."""
    return InputError(f"The grammar or schema is too complex: {reason}. Give a simpler one.")
