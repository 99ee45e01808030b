"""`dsv41-stream plan`."""

from .command import add_arguments, describe_limits, run

__all__ = ["add_arguments", "describe_limits", "run"]
