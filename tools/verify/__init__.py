"""`dsv41-stream verify`."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
