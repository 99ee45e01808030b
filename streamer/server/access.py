"""Who may call: holders of an API key or, if there are no keys, anyone but other sites' pages."""

from __future__ import annotations

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import Scope

from .config import NO_KEY, ServerConfig
from .errors import HttpError

_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_PORT = re.compile(r":\d*\Z")


def _host_name(authority: str) -> str:
    """`Example.org.:80` gives `example.org`, and `[::1]:80` gives `::1`."""
    return _PORT.sub("", authority.strip().lower()).strip("[]").removesuffix(".")


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class Access:
    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        machine = socket.gethostname()
        sites = [origin.partition("://")[2] for origin in config.cors if "://" in origin]
        names = ["localhost", machine, f"{machine}.local", *sites, *config.allowed_hosts]
        self._host_names = set(map(_host_name, names))

    def check_host(self, scope: Scope) -> None:
        """Raise for a host name that another site could have pointed here (DNS rebinding).

        The browser would take this server for a part of that site, and show it the replies.
        """
        if self._config.api_keys or "*" in (*self._config.cors, *self._config.allowed_hosts):
            return
        name = _host_name(Headers(scope=scope).get("host", "localhost"))
        if name in self._host_names or name.endswith(".localhost") or _is_ip_address(name):
            return
        # A socket's address is never a name. A client inside the process puts its URL's name there.
        if name and name == (scope.get("server") or [None])[0]:
            return
        raise HttpError(
            403,
            f"A server with no API key does not answer to the name {name[:80]!a}. Give it a key "
            "(--api-key, `api_keys=`), or allow the name (--allowed-host, `allowed_hosts=`).",
        )

    def denial(self, headers: Headers) -> HttpError | None:
        """Why the caller may not use the model, or None if it may."""
        if self._config.api_keys:
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            return None if self._key_of(headers) else HttpError(401, message, "invalid_api_key")
        origin = headers.get("origin", "http://localhost")  # any web page can post to loopback
        is_own_page = origin.partition("://")[2] == headers.get("host", "localhost")
        if is_own_page or _LOCAL_ORIGIN.fullmatch(origin) or {origin, "*"} & set(self._config.cors):
            return None
        return HttpError(
            403, "Web pages of other sites need --cors (`cors=`) or an API key on the server."
        )

    def cache_salt(self, headers: Headers) -> str | None:
        """The salt that keeps this caller's cached prompts apart from those of other keys."""
        key = self._key_of(headers) or NO_KEY
        return None if key == self._config.unsalted_key else key

    def _key_of(self, headers: Headers) -> str | None:
        """Which of the server's keys the caller sent, if any."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""):
            for key in self._config.api_keys:
                if hmac.compare_digest(offered.strip().encode("latin-1"), key.encode()):
                    return key
        return None
