"""`/live`: what the page shows of the engine. An open page asks for it once a second."""

from __future__ import annotations

import time

import psutil
from starlette.requests import Request
from starlette.responses import Response

from ..handler import RequestHandler
from ..http.response import json_response


class LiveRoute:
    """It only reads counters: it never waits for a step, and never wakes the engine."""

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._process = psutil.Process()

    async def get(self, _: Request) -> Response:
        self._handler.check_open()
        engine = self._handler.engine.engine
        plan = engine.plan
        levels = engine.cache_map()  # [layers, experts], or None while it sleeps
        rows = None if levels is None else [row.tobytes().decode() for row in levels + ord("0")]
        memory = self._process.memory_info().rss
        if rows and plan.backend == "triton":  # allocated at once, and not all in the process
            memory = plan.total_bytes
        body = {
            "model": self._handler.config.alias or engine.name,
            "images": engine.config.vision is not None,
            "seconds": time.monotonic(),
            "requests": engine.request_counts()._asdict(),
            "stats": vars(engine.stats()),
            "memory_bytes": memory,
            "budget_bytes": plan.budget_bytes,
            "cache_map": rows,
        }
        return json_response(body, headers={"cache-control": "no-store"})
