"""`create_app`: the routes, and the checks that come before all of them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dsv41_stream import AsyncEngine, Engine

from .apis.base import Reply
from .apis.chat_completions import ChatCompletionReply
from .apis.completions import CompletionReply
from .apis.messages import MessagesReply
from .apis.responses import ResponsesReply
from .apis.tokenize import TokenizerRoutes
from .config import ServerConfig
from .errors import HttpError, as_http_error
from .handler import RequestHandler
from .http.response import NOTICE_HEADER, json_response
from .page import FILE_ROUTES, LiveRoute, is_public
from .status import StatusRoutes
from .streaming import log

_APIS: dict[str, type[Reply]] = {
    "/chat/completions": ChatCompletionReply,
    "/completions": CompletionReply,
    "/responses": ResponsesReply,
    "/messages": MessagesReply,
}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def create_app(engine: Engine | AsyncEngine, **options: Any) -> App:
    """Return the whole server as an ASGI application, to run or to mount under any prefix.

    The options are `ServerConfig`'s, and `max_body` and `queue`, which default to the engine's.
    Those two bound the memory of requests. Open the engine with `serving=True` to set that memory
    aside. Otherwise it comes from what the plan leaves unused, or, with a warning, from the host.

    The app needs no lifespan events. It never closes the engine, and its one thread ends when the
    engine closes. It logs to the logger `dsv41_stream.server`.
    """
    engine = engine if isinstance(engine, AsyncEngine) else AsyncEngine(engine)
    asked = {name: options.pop(name) for name in ("max_body", "queue") if name in options}
    limits = engine.request_limits(**asked)
    if not limits.in_budget:
        log.warning(
            "The engine's budget has no room for the server's requests, so they use the host's "
            "memory. Open the engine with serving=True."
        )
    return App(RequestHandler(engine, ServerConfig(**options), limits))


class App(Starlette):
    """The ASGI application that `create_app` returns."""

    def __init__(self, handler: RequestHandler) -> None:
        self.limits = handler.limits
        self._handler = handler
        middleware = [Middleware(_Guard, handler)]
        if handler.config.cors:  # outermost, so that errors get its headers too
            cors = Middleware(
                CORSMiddleware,
                allow_origins=handler.config.cors,
                allow_methods=("GET", "POST"),
                allow_headers=("*",),
                expose_headers=(NOTICE_HEADER, "retry-after"),
            )
            middleware.insert(0, cors)
        super().__init__(
            routes=_routes(handler),
            middleware=middleware,
            exception_handlers={HTTPException: _no_route},
        )

    def cancel_requests(self) -> None:
        """For shutting down: every open or later request for an answer fails with status 503."""
        self._handler.cancel.set()


def _routes(handler: RequestHandler) -> list[Route]:
    tokenizer = TokenizerRoutes(handler.engine.engine, handler.config, handler.limits)
    status = StatusRoutes(handler)
    posts: dict[str, Callable[[Request, Send], Awaitable[None]]] = {
        **{path: partial(handler.generate, reply) for path, reply in _APIS.items()},
        "/messages/count_tokens": partial(handler.convert, tokenizer.count_messages_tokens),
        "/responses/input_tokens": partial(handler.convert, tokenizer.count_responses_tokens),
        "/apply-template": partial(handler.convert, tokenizer.apply_template),
        "/tokenize": partial(handler.convert, tokenizer.tokenize),
        "/detokenize": partial(
            handler.convert, tokenizer.detokenize, bytes_per_value=CompletionReply.bytes_per_value
        ),
    }
    gets = {
        "/models": status.models,
        "/models/{name:path}": status.model,
        "/health": status.health,
        "/metrics": status.metrics,
        "/tokenizer_info": status.tokenizer_info,
        "/live": LiveRoute(handler).get,
        **FILE_ROUTES,
    }
    routes = []
    for prefix in ("/v1", ""):
        for path, endpoint in posts.items():
            routes.append(Route(prefix + path, _RawEndpoint(endpoint), methods=["POST"]))
        routes += [Route(prefix + path, endpoint) for path, endpoint in gets.items()]
    return routes


class _RawEndpoint:
    """An endpoint that sends its own response. Starlette would expect a function to return one."""

    def __init__(self, endpoint: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._endpoint(Request(scope, receive), send)


async def _no_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    asked = f"{request.method} {request.scope['path'][:80]}"
    paths = ", ".join(f"{request.scope.get('root_path', '')}/v1{path}" for path in _APIS)
    raise HttpError(status, f"Nothing answers {asked}. POST to one of {paths}.")


class _Guard:
    """Middleware that checks the caller, and sends each error in the shape of the called API."""

    def __init__(self, app: ASGIApp, handler: RequestHandler) -> None:
        self._app = app
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # lifespan events, or a WebSocket, which no route accepts
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", "")).removeprefix("/v1")
        try:
            self._handler.access.check_host(scope)
            denial = self._handler.access.denial(headers)
            if denial and path != "/health" and not is_public(path):
                raise denial
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as exception:
            error = as_http_error(exception)
            self._handler.metrics.count_error(error)
            log.info("%a: %d %a", scope["path"][:80], error.status, error.message[:300])
            is_anthropic = path.startswith("/messages") or "anthropic-version" in headers
            body = (MessagesReply if is_anthropic else Reply).error_body(error)
            response = json_response(body, error.status, _ERROR_HEADERS.get(error.status))
            await response(scope, receive, send)
