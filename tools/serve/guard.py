"""Who may call, and the shape that an error takes."""

from __future__ import annotations

import hmac
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .encoding import to_json
from .exchange import Exchanges
from .messages import Message
from .options import Options
from .refusals import Refusal, as_refusal
from .replies import Reply

_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def refusal_of_caller(headers: Headers, options: Options) -> Refusal | None:
    if options.api_key is None:  # any page in the user's browser can post to loopback
        origin = headers.get("origin", "http://localhost")
        if _LOCAL_PAGE.fullmatch(origin) or origin in options.cors or "*" in options.cors:
            return None
        return Refusal(403, "Web pages of other sites need --cors or --api-key on the server.")
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    wanted = options.api_key.encode()
    if any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in offered):
        return None
    message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
    return Refusal(401, message, "invalid_api_key")


class Guard:
    """Checks the caller, and gives every error the shape of the API that was called."""

    def __init__(self, app: ASGIApp, exchanges: Exchanges) -> None:
        self._app = app
        self._exchanges = exchanges

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix("/v1")
        try:
            refusal = refusal_of_caller(headers, self._exchanges.options)
            if refusal and path != "/health":
                raise refusal
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            self._exchanges.metrics.count_refusal(refusal)
            self._exchanges.log(
                f"{scope['path'][:80]!a}: {refusal.status} {refusal.message[:300]!a}"
            )
            anthropic = path.startswith("/messages") or "anthropic-version" in headers
            body = Message.error(refusal) if anthropic else Reply.error(refusal)
            response = json_response(body, refusal.status, _ERROR_HEADERS.get(refusal.status))
            await response(scope, receive, send)
