"""The routes, and who may use them."""

from __future__ import annotations

import hmac
import re
import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dsv41_stream.api.engine import Engine
from dsv41_stream.chat.messages import Json

from ..metrics import render
from . import responses
from .completions import ChatCompletion, Completion
from .exchange import Exchanges, Options, as_refusal
from .messages import Message
from .replies import Refusal, Reply, to_json

_LOCAL_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_APIS: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": responses.Response,
    "/v1/messages": Message,
}


def _json(value: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class _Guard:
    """Checks the caller, and gives every error the shape of the API that was called."""

    def __init__(self, app: ASGIApp, api_key: str | None, log: Callable[[str], None]) -> None:
        self._app, self._api_key, self._log = app, api_key, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if scope["path"] != "/health":
                self._check(headers)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            self._log(f"{scope['path'][:80]!a}: {refusal.status} {refusal.message[:300]!a}")
            anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in headers
            extra = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
            body = (Message if anthropic else Reply).error(refusal)
            await _json(body, refusal.status, extra.get(refusal.status))(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        if self._api_key is None:
            # Any page in the user's browser can post to loopback.
            if not _LOCAL_PAGE.fullmatch(headers.get("origin", "http://localhost")):
                raise Refusal(403, "Web pages of other sites need a server that has --api-key.")
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        wanted = self._api_key.encode()
        if not any(hmac.compare_digest(key.strip().encode("latin-1"), wanted) for key in offered):
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            raise Refusal(401, message, "invalid_api_key")


class _Answer:
    def __init__(self, exchanges: Exchanges, kind: type[Reply]) -> None:
        self._exchanges, self._kind = exchanges, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self._exchanges.admit(request) as size:
            reply = await self._exchanges.read(request, size, self._kind)
            await self._exchanges.answer(reply, receive, send)


async def _no_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    asked = f"{request.method} {request.scope['path'][:80]}"
    raise Refusal(status, f"Nothing answers {asked}. POST to one of {', '.join(_APIS)}.")


def make_app(
    engine: Engine, exchanges: Exchanges, options: Options, log: Callable[[str], None]
) -> Starlette:
    # The fields of both vendors' listings, which do not clash.
    card = {
        "id": options.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "dsv41-stream",
        "type": "model",
        "display_name": options.model,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "context_length": engine.plan.context_length,
    }

    async def health(_: Request) -> Response:
        return _json({"status": "ok", "requests": exchanges.active})

    async def metrics(_: Request) -> Response:
        body, kind = render(engine)
        return Response(body, headers={"content-type": kind})

    async def models(_: Request) -> Response:
        ends = {"first_id": options.model, "last_id": options.model}
        return _json({"object": "list", "data": [card], "has_more": False, **ends})

    async def model(_: Request) -> Response:
        return _json(card)

    async def count_tokens(request: Request) -> Response:
        with exchanges.admit(request) as size:
            reply = await exchanges.read(request, size, Message)
        return _json({"input_tokens": len(reply.generation.prompt.tokens)})

    routes = [
        *(Route(path, _Answer(exchanges, kind), methods=["POST"]) for path, kind in _APIS.items()),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_Guard, options.api_key, log)],
        exception_handlers={HTTPException: _no_route},
    )
