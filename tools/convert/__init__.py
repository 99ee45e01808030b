"""`dsv41-stream convert`."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
