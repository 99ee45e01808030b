"""`dsv41-stream serve`: the app of `dsv41_stream.server`, with a socket and signal handling."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
