"""Where `serve` gets its API keys, and which key owns conversations that were saved without one."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from dsv41_stream import InputError
from dsv41_stream.common.text_files import read_text
from dsv41_stream.common.types import FilePath
from dsv41_stream.server.config import NO_KEY

MAX_KEY_FILE_CHARACTERS = 1 << 20
OWNER_FILE = "v1.heir"  # in the state folder: the SHA-256 of the unsalted key, in hex


def read_api_keys(given: Sequence[str], files: Sequence[FilePath], no_key: bool) -> list[str]:
    """The keys of `--api-key` and `--api-key-file`. Without any such flag, $DSV41_API_KEY."""
    if no_key and (given or files):
        raise InputError("--no-api-key contradicts the API key that is given. Leave one out.")
    keys = [*given, *(key for path in files for key in _keys_in(path))]
    if not keys and not no_key and "DSV41_API_KEY" in os.environ:
        return [os.environ["DSV41_API_KEY"]]
    return keys


def _keys_in(path: FilePath) -> list[str]:
    lines = map(str.strip, read_text(path, MAX_KEY_FILE_CHARACTERS).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise InputError(f"{path} holds no API key. Write one on each line.")
    return keys


def unsalted_key(state_dir: FilePath | None, api_keys: Sequence[str]) -> str | None:
    """The key that may reuse the state folder's conversations that have no cache salt.

    Earlier releases saved every conversation so, and had at most one key. The first server with
    keys to use a folder settles the owner for good: its only key, or nobody if it has several.

    Returns one of `api_keys`, NO_KEY for a server without keys, or None if the owner is neither.
    """
    if not state_dir:
        return NO_KEY
    path = Path(os.path.expanduser(state_dir), OWNER_FILE)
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
