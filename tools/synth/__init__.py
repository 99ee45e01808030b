"""`dsv41-stream synth`, and the same as a function: `write_model`."""

from .command import add_arguments, run
from .profiles import PROFILES, Profile
from .writer import write_model

__all__ = ["PROFILES", "Profile", "add_arguments", "run", "write_model"]
