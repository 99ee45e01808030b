"""`dsv41-stream service`: a systemd unit that runs `serve`."""

from .command import add_arguments, run

__all__ = ["add_arguments", "run"]
