"""`POST /sleep` and `POST /wake_up`, as vLLM names them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.types import Send

from .apis.base import Reply
from .errors import as_http_error
from .handler import RequestHandler
from .http.json_writer import append_json


class SleepRoutes:
    """Each answers once the engine has done it, and sends keep-alives until then."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler

    async def sleep(self, _: Request, send: Send) -> None:
        self._handler.check_open()
        await self._answer_after(self._handler.engine.sleep(), "sleeping", send)

    async def wake_up(self, _: Request, send: Send) -> None:
        self._handler.check_open()
        await self._answer_after(self._handler.engine.wake_up(), "ok", send)

    async def _answer_after(self, work: Awaitable[None], status: str, send: Send) -> None:
        handler = self._handler
        task = asyncio.ensure_future(work)
        with (
            handler.responses.open(send, streamed=False) as response,
            contextlib.suppress(TimeoutError),  # the client has stopped reading
        ):
            try:
                await asyncio.wait([task], timeout=handler.config.keep_alive)
                while not task.done():
                    response.unsent += b"\n"  # JSON allows a blank line
                    await response.flush()
                    await asyncio.wait([task], timeout=handler.config.keep_alive)
            finally:
                task.cancel()
            error = task.exception()
            if error and not response.started:
                raise error
            body = Reply.error_body(as_http_error(error)) if error else {"status": status}
            append_json(response.unsent, body)
            await response.flush(last=not error)  # after status 200, only that can say it failed
