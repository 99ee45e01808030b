"""`create_app`: the routes, and the checks that come before all of them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dsv41_stream import AsyncEngine, Engine
from dsv41_stream.common.validation import Json

from .apis.base import Reply
from .apis.chat_completions import ChatCompletionReply
from .apis.completions import CompletionReply
from .apis.llama_cpp import LlamaCompletionReply
from .apis.messages import MessagesReply
from .apis.responses import ResponsesReply
from .apis.tokenize import TokenizerRoutes
from .config import ServerConfig
from .errors import HttpError
from .guard import middleware
from .handler import RequestHandler
from .page import FILE_ROUTES, LiveRoute
from .sleeping import SleepRoutes
from .status import StatusRoutes

_APIS: dict[str, type[Reply]] = {
    "/chat/completions": ChatCompletionReply,
    "/completions": CompletionReply,
    "/responses": ResponsesReply,
    "/messages": MessagesReply,
}


def create_app(engine: Engine | AsyncEngine, **options: Any) -> App:
    """Return the whole server as an ASGI application, to run or to mount under any prefix.

    The options are `ServerConfig`'s, sampling defaults such as `temperature`, and `max_body` and
    `queue`, which default to the engine's. Those two bound the memory of requests. Open the engine
    with `serving=True` to set that memory aside. Otherwise it sleeps and wakes now, with a new
    plan that has room for it, or raises BudgetError.

    The app needs no lifespan events. It never closes the engine, and its one thread ends when the
    engine closes. It logs to the logger `dsv41_stream.server`.
    """
    engine = engine if isinstance(engine, AsyncEngine) else AsyncEngine(engine)
    asked = {name: options.pop(name) for name in ("max_body", "queue") if name in options}
    config = ServerConfig.of(**options)
    engine.engine.plan_for_serving(**asked)
    if config.sleep_idle_seconds > 0:
        engine.sleep_when_idle(config.sleep_idle_seconds)
    return App(RequestHandler(engine, config, engine.request_limits(**asked)))


class App(Starlette):
    """The ASGI application that `create_app` returns."""

    def __init__(self, handler: RequestHandler) -> None:
        self.limits = handler.limits
        self._handler = handler
        self._status = StatusRoutes(handler)
        super().__init__(
            routes=_routes(handler, self._status),
            middleware=middleware(handler.config, handler.metrics.count_error),
            exception_handlers={HTTPException: _no_route},
        )

    async def health(self) -> Json:
        """The body of `/health`, as a caller with a key gets it."""
        return await self._status.report()

    def cancel_requests(self) -> None:
        """For shutting down: every open or later request for an answer fails with status 503."""
        self._handler.cancel.set()


def _routes(handler: RequestHandler, status: StatusRoutes) -> list[Route]:
    tokenizer = TokenizerRoutes(handler.engine.engine, handler.config, handler.limits)
    sleeping = SleepRoutes(handler)
    posts: dict[str, Callable[[Request, Send], Awaitable[None]]] = {
        **{path: partial(handler.generate, reply) for path, reply in _APIS.items()},
        "/completion": partial(handler.generate, LlamaCompletionReply),
        "/messages/count_tokens": partial(handler.convert, tokenizer.count_messages_tokens),
        "/responses/input_tokens": partial(handler.convert, tokenizer.count_responses_tokens),
        "/apply-template": partial(handler.convert, tokenizer.apply_template),
        "/sleep": sleeping.sleep,
        "/wake_up": sleeping.wake_up,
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
        "/props": status.props,
        "/tokenizer_info": status.tokenizer_info,
        "/live": LiveRoute(handler).get,
        **FILE_ROUTES,
    }
    routes = []
    for prefix in ("/v1", ""):
        for path, endpoint in posts.items():
            routes.append(Route(prefix + path, RawEndpoint(endpoint), methods=["POST"]))
        routes += [Route(prefix + path, endpoint) for path, endpoint in gets.items()]
    return routes


class RawEndpoint:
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
