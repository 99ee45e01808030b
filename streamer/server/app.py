"""The routes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from dsv41_stream.chat.messages import ImageSet
from dsv41_stream.common.validation import Json

from . import responses
from .chat_completions import ChatCompletion
from .completions import Completion
from .encoding import append_json
from .exchange import Exchanges
from .guard import Guard, json_response
from .health import Health
from .messages import Message
from .metrics import render
from .refusals import Refusal
from .replies import Reply
from .tokens import TokenRoutes
from .wire import NOTICE_HEADER, Wire

_APIS: dict[str, type[Reply]] = {
    "/chat/completions": ChatCompletion,
    "/completions": Completion,
    "/responses": responses.Response,
    "/messages": Message,
}


class _Answer:
    """A route that runs the model."""

    def __init__(self, exchanges: Exchanges, kind: type[Reply]) -> None:
        self._exchanges = exchanges
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchanges = self._exchanges
        request = Request(scope, receive)
        salt = exchanges.access.salt_of(request.headers)

        def read(body: Json, images: ImageSet) -> Reply:
            return self._kind(body, images, exchanges.frontend, exchanges.options, salt)

        async with exchanges.admit(request, self._kind.bytes_per_value, read) as reply:
            await exchanges.answer(reply, receive, send)


class _Convert:
    """A route that turns one JSON object into another."""

    def __init__(
        self, exchanges: Exchanges, convert: Callable[[Json, ImageSet], Json], bytes_per_value: int
    ) -> None:
        self._exchanges = exchanges
        self._convert = convert
        self._bytes_per_value = bytes_per_value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchanges = self._exchanges
        wire = Wire(send, streamed=False)

        def read(body: Json, images: ImageSet) -> None:
            append_json(wire.unsent, self._convert(body, images))

        async with exchanges.admit(Request(scope, receive), self._bytes_per_value, read):
            with exchanges.holding(wire), contextlib.suppress(TimeoutError):
                exchanges.charge(wire)
                await wire.flush(last=True)


class _Status:
    """The routes that take no body."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges = exchanges
        self._engine = exchanges.engine.engine
        self._health = Health(exchanges)
        name = exchanges.options.model
        # The fields of OpenAI's, Anthropic's and vLLM's listings, which do not clash.
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "dsv41-stream",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "context_length": self._engine.plan.context_length,
            "max_model_len": self._engine.plan.context_length,
        }

    async def health(self, request: Request) -> Response:
        problem = await self._health.problem()
        body = {"status": "error" if problem else "ok", "requests": self._exchanges.active}
        if problem and not self._exchanges.access.refusal(request.headers):
            body["error"] = Refusal(503, problem).message  # it names files
        return json_response(body, 503 if problem else 200)

    async def metrics(self, _: Request) -> Response:
        body, kind = render(self._engine, self._exchanges.metrics.registry)
        return Response(body, headers={"content-type": kind})

    async def models(self, _: Request) -> Response:
        ends = {"first_id": self._card["id"], "last_id": self._card["id"]}
        return json_response({"object": "list", "data": [self._card], "has_more": False, **ends})

    async def model(self, _: Request) -> Response:
        return json_response(self._card)

    async def tokenizer_info(self, _: Request) -> Response:
        """vLLM's. lm-eval needs it before it will use `/tokenize`."""
        engine = self._engine
        end = min(engine.end_tokens, default=None)
        bos = engine.decode(engine.prefix) or None
        eos = None if end is None else engine.decode([end])
        return json_response({"bos_token": bos, "eos_token": eos, "pad_token": eos})


async def _no_route(request: Request, error: Exception) -> Response:
    status = error.status_code if isinstance(error, HTTPException) else 404
    asked = f"{request.method} {request.scope['path'][:80]}"
    paths = ", ".join(f"/v1{path}" for path in _APIS)
    raise Refusal(status, f"Nothing answers {asked}. POST to one of {paths}.")


def make_app(exchanges: Exchanges) -> Starlette:
    engine = exchanges.engine.engine
    options = exchanges.options
    status = _Status(exchanges)
    tokens = TokenRoutes(engine._frontend, options, engine.plan.context_length)
    posts: dict[str, _Answer | _Convert] = {
        "/messages/count_tokens": _Convert(exchanges, tokens.count_tokens, Reply.bytes_per_value),
        "/responses/input_tokens": _Convert(exchanges, tokens.input_tokens, Reply.bytes_per_value),
        "/apply-template": _Convert(exchanges, tokens.apply_template, Reply.bytes_per_value),
        "/tokenize": _Convert(exchanges, tokens.tokenize, Reply.bytes_per_value),
        "/detokenize": _Convert(exchanges, tokens.detokenize, Completion.bytes_per_value),
    }
    for path, kind in _APIS.items():
        posts[path] = _Answer(exchanges, kind)
    gets = {
        "/models": status.models,
        "/models/{name:path}": status.model,
        "/health": status.health,
        "/metrics": status.metrics,
        "/tokenizer_info": status.tokenizer_info,
    }
    routes = []
    for prefix in ("/v1", ""):
        routes += [Route(prefix + path, app, methods=["POST"]) for path, app in posts.items()]
        routes += [Route(prefix + path, handler) for path, handler in gets.items()]
    middleware = [Middleware(Guard, exchanges)]
    if options.cors:  # outermost, so that errors get its headers too
        cors = Middleware(
            CORSMiddleware,
            allow_origins=options.cors,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=(NOTICE_HEADER, "retry-after"),
        )
        middleware.insert(0, cors)
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_route}
    )
