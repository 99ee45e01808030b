"""Where the package keeps files between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The folder for downloads and other files that can be made again. It may not exist yet."""
    return _xdg_home("XDG_CACHE_HOME", "~/.cache") / "dsv41-stream"


def config_home() -> Path:
    """The folder of the user's settings, for all programs. Only the command line reads it."""
    return _xdg_home("XDG_CONFIG_HOME", "~/.config")


def _xdg_home(variable: str, default: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    # The XDG specification says to ignore a relative path.
    return base if base.is_absolute() else Path(os.path.expanduser(default))
