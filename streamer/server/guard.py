"""The check before every route, and the shape that an error takes."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .encoding import to_json
from .exchange import Exchanges
from .messages import Message
from .refusals import as_refusal
from .replies import Reply

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(
    value: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class Guard:
    """Checks the caller, and gives every error the shape of the API that was called."""

    def __init__(self, app: ASGIApp, exchanges: Exchanges) -> None:
        self._app = app
        self._exchanges = exchanges

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix("/v1")
        try:
            self._exchanges.access.check_host(headers)
            refusal = self._exchanges.access.refusal(headers)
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
