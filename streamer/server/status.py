"""The GET routes: health, metrics, and what the model is."""

from __future__ import annotations

import time

from starlette.requests import Request
from starlette.responses import Response

from dsv41_stream.common.json_data import well_formed

from .handler import RequestHandler
from .http.response import json_response


class StatusRoutes:
    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._engine = engine = handler.engine.engine
        # The fields of OpenAI's, Anthropic's and vLLM's model listings, which do not clash.
        self._model = {
            "id": engine.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "dsv41-stream",
            "type": "model",
            "display_name": engine.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "context_length": engine.plan.context_length,
            "max_model_len": engine.plan.context_length,
        }

    async def health(self, request: Request) -> Response:
        handler = self._handler
        problem = await handler.engine.check_health()
        body = {"status": "error" if problem else "ok", "requests": handler.num_active}
        if problem and not handler.access.denial(request.headers):  # the problem names files
            body["error"] = well_formed(problem)
        return json_response(body, 503 if problem else 200)

    async def metrics(self, _: Request) -> Response:
        self._handler.check_open()
        body, content_type = self._handler.metrics.render()
        return Response(body, headers={"content-type": content_type})

    async def models(self, _: Request) -> Response:
        ends = {"first_id": self._engine.name, "last_id": self._engine.name}
        return json_response({"object": "list", "data": [self._model], "has_more": False, **ends})

    async def model(self, _: Request) -> Response:
        return json_response(self._model)

    async def tokenizer_info(self, _: Request) -> Response:
        """vLLM's route. lm-eval needs it before it will use `/tokenize`."""
        self._handler.check_open()
        engine = self._engine
        bos = engine.decode(engine.prefix) or None
        eos = engine.decode(sorted(engine.end_tokens)[:1]) or None
        return json_response({"bos_token": bos, "eos_token": eos, "pad_token": eos})
