"""What every request passes first: CORS, the check of its caller, its id and its log line."""

from __future__ import annotations

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import Access
from .apis.base import Reply
from .apis.llama_cpp import LlamaCompletionReply
from .apis.messages import MessagesReply
from .config import ServerConfig
from .errors import HttpError, as_http_error
from .http.response import NOTICE_HEADER, json_response
from .page import is_public
from .request_log import ID_HEADERS, SCOPE_KEY, RequestLog

OnError = Callable[[HttpError], None]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_POLLED = ("/health", "/metrics", "/live")  # they would flood the log


def middleware(config: ServerConfig, on_error: OnError | None = None) -> list[Middleware]:
    guard = Middleware(Guard, config, on_error)
    if not config.cors:
        return [guard]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=config.cors,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=(NOTICE_HEADER, "retry-after", *ID_HEADERS),
    )
    return [cors, guard]  # CORS is outermost, so that errors get its headers too


def route_path(scope: Scope) -> str:
    """The request's path, without the prefix that the app is mounted under, and without /v1."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")).removeprefix("/v1")


class Guard:
    """Middleware that checks the caller, and sends each error in the shape of the called API."""

    def __init__(self, app: ASGIApp, config: ServerConfig, on_error: OnError | None = None) -> None:
        self._app = app
        self._access = Access(config)
        self._on_error = on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # lifespan events, or a WebSocket, which no route accepts
            await self._app(scope, receive, send)
        elif SCOPE_KEY in scope:  # it came while the model loaded, and that guard logs it
            await self._checked(scope, receive, send)
        else:
            await self._logged(scope, receive, send)

    async def _logged(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = entry = RequestLog(scope)
        path = route_path(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                ids = [(name.encode(), entry.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await self._checked(scope, receive, send_with_id)
        finally:
            if entry.status in (401, 403) or not (path in _POLLED or is_public(path)):
                entry.write()

    async def _checked(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = route_path(scope)
        try:
            self._access.check_host(scope)
            denial = self._access.denial(headers)
            is_open = scope["method"] in ("GET", "HEAD") and (path == "/health" or is_public(path))
            if denial and not is_open:
                raise denial
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as exception:
            error = as_http_error(exception)
            scope[SCOPE_KEY].add_error(error)
            if self._on_error:
                self._on_error(error)
            body = _api_of(path, headers).error_body(error)
            response = json_response(body, error.status, _ERROR_HEADERS.get(error.status))
            await response(scope, receive, send)


def _api_of(path: str, headers: Headers) -> type[Reply]:
    if path.startswith("/messages") or "anthropic-version" in headers:
        return MessagesReply
    return LlamaCompletionReply if path in ("/completion", "/props") else Reply
