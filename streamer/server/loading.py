"""The server before it has an engine, so that its port answers while the model loads."""

from __future__ import annotations

import asyncio

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dsv41_stream import EngineConfig
from dsv41_stream.common.types import Progress
from dsv41_stream.common.validation import Json

from .app import App, RawEndpoint
from .config import ServerConfig
from .errors import HttpError, busy
from .guard import Guard, middleware
from .http.bodies import IMAGE_BYTES, UPLOAD_SECONDS, stalled
from .http.response import json_response
from .page import FILE_ROUTES
from .waiting import WaitingRequest

# Of all waiting bodies together. Every server's plan has more than this for requests.
MAX_WAITING_BYTES = IMAGE_BYTES + (8 << 20)
# Each stage's part of `progress`. Experts are loaded only if all of them fit.
_STAGES = {"weights": (0.0, 0.8), "experts": (0.8, 1.0)}
_USUAL_CONTEXTS = 8  # the plan will tell
_SPARE_CONNECTIONS = 64  # for /health and the page
_WAITING_GETS = ("/models", "/models/{name:path}", "/props", "/tokenizer_info")


class LoadingApp:
    """An ASGI application that holds requests until `finish` gives it an `App`.

    Use it only from the event loop, except for the callbacks of `progress_of`.
    """

    def __init__(self, config: ServerConfig, engine_config: EngineConfig) -> None:
        self.app: App | None = None
        self.ended = asyncio.Event()  # the load has finished or failed
        self._config = config
        self._max_waiting = engine_config.queue + (engine_config.contexts or _USUAL_CONTEXTS)
        self.max_connections = self._max_waiting + _SPARE_CONNECTIONS
        self._waiting: set[WaitingRequest] = set()
        self._stage = "starting"
        self._progress = 0.0
        self._failure: HttpError | None = None
        wait = RawEndpoint(self._wait)
        routes = []
        for prefix in ("/v1", ""):
            gets = {"/health": self._health, **FILE_ROUTES}
            routes += [Route(prefix + path, endpoint) for path, endpoint in gets.items()]
            routes += [Route(prefix + path, wait, methods=["GET"]) for path in _WAITING_GETS]
        routes.append(Route("/{path:path}", wait, methods=["POST"]))
        routes.append(Route("/{path:path}", RawEndpoint(self._refuse)))
        self._while_loading: ASGIApp = Starlette(routes=routes, middleware=middleware(config))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.app or self._while_loading)(scope, receive, send)

    def progress_of(self, stage: str) -> Progress:
        """The `progress` callback for loading the `weights`, or the `experts`."""
        start, end = _STAGES[stage]

        def progress(done: int, total: int) -> None:
            self._stage = stage
            self._progress = max(self._progress, start + (end - start) * done / max(total, 1))

        return progress

    def finish(self, app: App) -> None:
        """From now on `app` answers, starting with the requests that wait."""
        self.app = app
        self.ended.set()

    def fail(self, reason: str) -> None:
        """Unless the load has ended, answer the requests that wait with status 503."""
        if not self.ended.is_set():
            self._failure = HttpError(503, reason)
            self.ended.set()

    async def health(self) -> Json:
        """The body of `/health`."""
        if self.app:
            return await self.app.health()
        if self._failure:
            return {"status": "error", "requests": 0}
        progress = {"stage": self._stage, "progress": round(self._progress, 3)}
        return {"status": "loading", **progress, "requests": len(self._waiting)}

    async def _health(self, _: Request) -> Response:
        return json_response(await self.health(), 503, {"retry-after": "1"})

    async def _wait(self, request: Request, send: Send) -> None:
        if len(self._waiting) >= self._max_waiting:
            raise busy()
        waiting = WaitingRequest(request, send)
        self._waiting.add(waiting)
        try:
            await self._receive(request, waiting.body)
            if await waiting.wait(self.ended, self._config.keep_alive):
                await waiting.answer_with(
                    self.app or Guard(RawEndpoint(self._refuse), self._config)
                )
        finally:
            self._waiting.discard(waiting)

    async def _receive(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if sum(len(each.body) for each in self._waiting) > MAX_WAITING_BYTES:
                        raise busy()
        except TimeoutError:
            raise stalled() from None

    async def _refuse(self, request: Request, send: Send) -> None:
        raise self._failure or HttpError(503, "The model is loading. Ask again shortly.")
