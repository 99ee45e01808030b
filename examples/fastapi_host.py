"""A FastAPI application with a route of its own, and the whole server mounted beside it.

    pip install fastapi
    python examples/fastapi_host.py MODEL.gguf --port 7000
    curl localhost:7000/summary --data-urlencode text@README.md --get
    curl localhost:7000/llm/v1/completions -d '{"prompt": "The sky is"}'

Both routes use one engine, so their requests are decoded together.
"""

import argparse
import contextlib
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, HTTPException

from dsv41_stream import AsyncEngine, Engine, InputError, Text
from dsv41_stream.server import create_app


def make_host(engine: AsyncEngine) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with engine:  # closing it saves its state. uvicorn's exit at SIGTERM would skip that
            yield

    host = FastAPI(lifespan=lifespan)
    host.mount("/llm", create_app(engine))

    @host.get("/summary")
    async def summary(text: str) -> dict[str, str]:
        messages = [{"role": "user", "content": f"Summarize in one sentence:\n\n{text}"}]
        events = engine.chat(messages, think="off", temperature=0, max_tokens=64)
        try:
            return {"summary": "".join([e.text async for e in events if isinstance(e, Text)])}
        except InputError as error:
            raise HTTPException(400, str(error)) from error

    return host


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a model inside a FastAPI application.")
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=7000)
    parser.add_argument("--mem-budget")
    args = parser.parse_args()
    # With serving=True, the budget also covers the mounted server's requests.
    engine = Engine.open(args.model, mem_budget=args.mem_budget, serving=True)
    uvicorn.run(make_host(AsyncEngine(engine)), port=args.port)


if __name__ == "__main__":
    main()
