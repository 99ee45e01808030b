"""Serves the page's files. They hold no secret, so they need no API key, and no engine either."""

from __future__ import annotations

import zlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from ..errors import HttpError

_STATIC = Path(__file__).with_name("static")
_FILES = {str(path.relative_to(_STATIC)): path for path in _STATIC.rglob("*.*")}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
# The browser enforces this: nothing loads from elsewhere, and no string can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link in an answer would be looked up unasked
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # check the ETag, so that an upgrade shows at once
}


async def _file(request: Request) -> Response:
    path = _FILES.get(request.path_params.get("name", "index.html"))
    if path is None:
        raise HttpError(404, "The page has no such file. Reload it.")
    body = path.read_bytes()
    headers = _HEADERS | {"etag": f'"{zlib.crc32(body):08x}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(body, headers=headers, media_type=_TYPES.get(path.suffix, "text/plain"))


FILE_ROUTES = {"/": _file, "/page/{name:path}": _file}


def is_public(path: str) -> bool:
    """Whether `path`, without any prefix, is one of `FILE_ROUTES`."""
    return path in ("", "/") or path.startswith("/page/")
