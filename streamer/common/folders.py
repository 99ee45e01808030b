"""Where the package keeps files between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The folder for downloads and other files that can be made again. It may not exist yet."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():  # the XDG specification says to ignore a relative path
        base = Path(os.path.expanduser("~/.cache"))
    return base / "dsv41-stream"
