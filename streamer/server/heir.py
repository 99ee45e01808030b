"""Which API key inherits a state folder's conversations that were saved under no key.

Earlier releases saved all of them so, and had one key at most. The first server with keys to use a
folder settles it for good: its only key inherits them, and if it has several, none does.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

NO_KEY = ""
FILE_NAME = "v1.heir"  # holds the key's SHA-256, in hex


def heir_of(folder: str | None, api_keys: Sequence[str]) -> str | None:
    """One of `api_keys`, or NO_KEY for a server that has none. None if it is someone else."""
    if not folder:
        return NO_KEY
    path = Path(os.path.expanduser(folder), FILE_NAME)
    try:
        if not path.exists():
            if not api_keys:
                return NO_KEY
            path.touch(mode=0o600, exist_ok=False)  # only one of two servers gets to write it
            path.write_bytes(_digest(api_keys[0] if len(api_keys) == 1 else NO_KEY))
        recorded = path.read_bytes()
    except OSError:  # this costs only their reuse
        return None
    return next((key for key in api_keys or [NO_KEY] if _digest(key) == recorded), None)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).hexdigest().encode()
