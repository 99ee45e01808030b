"""The GET routes: health, metrics, and what the model is."""

from __future__ import annotations

import time
from functools import cached_property
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response

from dsv41_stream.common.json_data import well_formed
from dsv41_stream.common.validation import Json

from .apis.llama_cpp import generation_settings
from .handler import RequestHandler
from .http.response import json_response


class StatusRoutes:
    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._engine = engine = handler.engine.engine
        self._name = name = handler.config.alias or engine.name
        # The fields of OpenAI's, Anthropic's and vLLM's model listings, which do not clash.
        self._model = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "dsv41-stream",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "context_length": engine.plan.context_length,
            "max_model_len": engine.plan.context_length,
        }

    async def report(self) -> Json:
        """The body of `/health`."""
        handler = self._handler
        if problem := await handler.engine.check_health():
            return {
                "status": "error",
                "requests": handler.num_active,
                "error": well_formed(problem),
            }
        status = "sleeping" if handler.engine.is_sleeping else "ok"
        return {"status": status, "requests": handler.num_active}

    async def health(self, request: Request) -> Response:
        body = await self.report()
        if self._handler.access.denial(request.headers):
            body.pop("error", None)  # it names files
        return json_response(body, 503 if body["status"] == "error" else 200)

    async def metrics(self, _: Request) -> Response:
        self._handler.check_open()
        body, content_type = self._handler.metrics.render()
        return Response(body, headers={"content-type": content_type})

    async def models(self, _: Request) -> Response:
        ends = {"first_id": self._name, "last_id": self._name}
        return json_response({"object": "list", "data": [self._model], "has_more": False, **ends})

    async def model(self, _: Request) -> Response:
        return json_response(self._model)

    async def tokenizer_info(self, _: Request) -> Response:
        """vLLM's route. lm-eval needs it before it will use `/tokenize`."""
        self._handler.check_open()
        ends = self._end_tokens()
        return json_response(ends | {"pad_token": ends["eos_token"]})

    async def props(self, _: Request) -> Response:
        """llama.cpp's route, which front ends probe for the context length and the modalities."""
        props = await self._handler.in_thread(lambda: self._props)
        return json_response(props | {"is_sleeping": self._engine.is_sleeping})

    @cached_property
    def _props(self) -> Json:
        engine = self._engine
        params = engine.prepare([0], **self._handler.config.sampling).params
        settings = {"params": generation_settings(params), "n_ctx": engine.plan.context_length}
        return {
            "default_generation_settings": settings,
            "total_slots": engine.plan.contexts,
            "model_alias": self._name,
            "model_path": f"{engine.name}.gguf",  # its folder is not a client's business
            "modalities": {"vision": bool(engine.image_limits), "video": False, "audio": False},
            "endpoint_slots": False,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "chat_template": "",  # the chat formats are code. `/apply-template` renders them
            **{name: token or "" for name, token in self._end_tokens().items()},
            "build_info": f"dsv41-stream {version('dsv41-stream')}",
        }

    def _end_tokens(self) -> Json:
        engine = self._engine
        bos = engine.decode(engine.prefix) or None
        eos = engine.decode(sorted(engine.end_tokens)[:1]) or None
        return {"bos_token": bos, "eos_token": eos}
