"""`dsv41-stream pull`."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
