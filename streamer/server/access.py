"""Who may call: API keys, or without any, the sites that a browser may come from."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers

from dsv41_stream.common.text_files import read_text
from dsv41_stream.errors import InputError

from .heir import NO_KEY
from .options import Options
from .refusals import Refusal

MAX_KEY_FILE_CHARACTERS = 1 << 20
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_PORT = re.compile(r":\d*\Z")


def read_api_keys(given: Sequence[str], files: Sequence[str], no_key: bool) -> tuple[str, ...]:
    """The keys of `--api-key` and `--api-key-file`. Without any flag, that of $DSV41_API_KEY."""
    if no_key and (given or files):
        raise InputError("--no-api-key contradicts the API key that is given. Leave one out.")
    keys = [*given, *(key for path in files for key in _keys_in(path))]
    if not keys and not no_key and "DSV41_API_KEY" in os.environ:
        keys = [os.environ["DSV41_API_KEY"]]
    keys = [key.strip() for key in keys]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise InputError("An API key is empty or not plain ASCII. Give another, or none at all.")
    return tuple(keys)


def _keys_in(path: str) -> list[str]:
    lines = map(str.strip, read_text(path, MAX_KEY_FILE_CHARACTERS).splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise InputError(f"{path} holds no API key. Write one on each line.")
    return keys


def read_origins(given: Sequence[str]) -> tuple[str, ...]:
    """The origins of `--cors` as browsers send them: in lower case, with no path."""
    origins = tuple(origin.strip().rstrip("/").lower() for origin in given)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise InputError(f"--cors {origin} is no origin. Give one like https://chat.example.")
    return origins


def _name_in(authority: str) -> str:
    """`Example.org.:80` gives `example.org`, and `[::1]:80` gives `::1`."""
    return _PORT.sub("", authority.strip().lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Access:
    def __init__(self, options: Options) -> None:
        self._keys = options.api_keys
        self._heir = options.heir
        self._origins = options.cors
        machine = socket.gethostname()
        sites = [origin.partition("://")[2] for origin in options.cors if "://" in origin]
        names = ["localhost", options.host, machine, f"{machine}.local", *sites]
        self._names = set(map(_name_in, names))

    def check_host(self, headers: Headers) -> None:
        """Raises for a name that another site could have pointed here (DNS rebinding).

        The browser would then take this server for part of that site, and show it the replies.
        """
        if self._keys or "*" in self._origins:
            return
        name = _name_in(headers.get("host", "localhost"))
        if not (name in self._names or name.endswith(".localhost") or _is_address(name)):
            raise Refusal(
                403,
                f"A server with no API key does not answer to the name {name[:80]!a}. Start it "
                "with --api-key, or with --cors http://NAME.",
            )

    def refusal(self, headers: Headers) -> Refusal | None:
        """Why the caller may not use the model, if it may not."""
        if self._keys:
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            return None if self._key_of(headers) else Refusal(401, message, "invalid_api_key")
        origin = headers.get("origin", "http://localhost")  # any page can post to loopback
        if _LOCAL_PAGE.fullmatch(origin) or origin in self._origins or "*" in self._origins:
            return None
        return Refusal(403, "Web pages of other sites need --cors or --api-key on the server.")

    def salt_of(self, headers: Headers) -> str | None:
        """What keeps this caller's conversations apart from those of other keys."""
        key = self._key_of(headers) or NO_KEY
        return None if key == self._heir else key

    def _key_of(self, headers: Headers) -> str | None:
        """The one of the server's keys that the caller has sent."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            for key in self._keys:
                if hmac.compare_digest(offered.strip().encode("latin-1"), key.encode()):
                    return key
        return None
