"""The POST routes' common path: receive the body, take a place in the queue, parse, and reply."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.types import Send

from dsv41_stream import AsyncEngine, RequestLimits
from dsv41_stream.common.json_data import count_values
from dsv41_stream.common.threads import lower_gil_priority
from dsv41_stream.common.validation import Json

from .access import Access
from .apis.base import Reply
from .config import ServerConfig
from .errors import busy, shutting_down
from .http.bodies import BodyPool, ImageData
from .http.json_writer import append_json
from .http.response import ResponsePool
from .metrics import Metrics
from .request_log import SCOPE_KEY
from .streaming import ReplyRunner

T = TypeVar("T")


class RequestHandler:
    """The state that an app's requests share. Use it only from the event loop."""

    def __init__(self, engine: AsyncEngine, config: ServerConfig, limits: RequestLimits) -> None:
        self.engine = engine
        self.config = config
        self.limits = limits
        self.access = Access(config)
        self.metrics = Metrics(engine.engine)
        self.num_active = 0  # requests whose bodies have arrived: running or waiting
        self.spare_choices = limits.extra_choices  # that no request is using
        self.cancel = threading.Event()  # once set, it ends every request
        self._max_active = engine.plan.contexts + limits.queue
        self._bodies = BodyPool(limits, keeps_images=engine.image_limits is not None)
        self.responses = ResponsePool(limits)
        # On the event loop, parsing would stall every stream. One at a time bounds its memory.
        self._parser = ThreadPoolExecutor(1, "dsv41-request", initializer=lower_gil_priority)
        self._is_closed = False
        close = weakref.WeakMethod(self._close)  # an app that its host drops is freed
        engine.on_close(lambda: (method := close()) and method())

    async def generate(self, reply_class: type[Reply], request: Request, send: Send) -> None:
        """Handle a request that runs the model. It raises only while nothing has been sent."""
        salt = self.access.cache_salt(request.headers)

        def parse(body: Json, images: ImageData) -> Reply:
            return reply_class(self.engine.engine, self.config, self.limits, salt, body, images)

        async with self._admit(request, reply_class.bytes_per_value, parse) as reply:
            with self.responses.open(send, reply.streamed, reply.notices) as response:
                entry = request.scope[SCOPE_KEY]
                await ReplyRunner(self, reply, response, entry).run(request.receive)

    async def convert(
        self,
        function: Callable[[Json, ImageData], Json],
        request: Request,
        send: Send,
        bytes_per_value: int = Reply.bytes_per_value,
    ) -> None:
        """Handle a request whose reply is `function` of its body, with no step of the model."""
        with self.responses.open(send, streamed=False) as response:

            def parse(body: Json, images: ImageData) -> None:
                append_json(response.unsent, function(body, images))

            async with self._admit(request, bytes_per_value, parse):
                response.check_size()
                with contextlib.suppress(TimeoutError):  # the client has stopped reading
                    await response.flush(last=True)

    def check_open(self) -> None:
        """Raise status 503 if the engine is closed."""
        if self._is_closed:
            raise shutting_down()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run `work` on the app's one parsing thread."""
        self.check_open()
        return await asyncio.wrap_future(self._parser.submit(work))

    @contextlib.asynccontextmanager
    async def _admit(
        self, request: Request, bytes_per_value: int, parse: Callable[[Json, ImageData], T]
    ) -> AsyncIterator[T]:
        """Yield what `parse` makes of the body. A request joins the queue once its body is in."""
        with self._bodies.open() as body:
            await self._bodies.receive(request, body)
            if self.num_active >= self._max_active:
                raise busy()
            self.num_active += 1
            try:
                values = await self.in_thread(lambda: count_values(body.raw))
                self._bodies.check_values(body, values, bytes_per_value)
                yield await self.in_thread(lambda: self._bodies.parse(body, parse))
            finally:
                self.num_active -= 1

    def _close(self) -> None:
        """Called by `Engine.close`, on any thread. Work that is still queued fails at once."""
        self._is_closed = True
        self._parser.shutdown()
