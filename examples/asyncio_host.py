"""A host program with its own asyncio server, which embeds the engine.

    python examples/asyncio_host.py MODEL.gguf --port 7000
    nc localhost 7000

A connection is a conversation. Send a line, and the answer comes back as it is written, in lines
of JSON: {"text": ...} for each piece, then {"finished": ...} or {"error": ...}.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dsv41_stream import Engine, StreamError
from dsv41_stream.chat.events import Event, Finished, Text


class Host:
    def __init__(self, engine: Engine, **settings: Any) -> None:
        self.engine, self.settings = engine, settings
        # The engine blocks, so it runs in threads: one for each context, and the rest queue.
        self.threads = ThreadPoolExecutor(engine.plan.contexts)

    async def chat(self, messages: list[dict[str, str]]) -> AsyncGenerator[Event, None]:
        """`engine.chat` for a coroutine. Closing or cancelling it stops the engine's work."""
        loop, cancel = asyncio.get_running_loop(), threading.Event()
        events: asyncio.Queue[Event | None] = asyncio.Queue()

        def work() -> None:
            for event in self.engine.chat(messages, cancel=cancel, **self.settings):
                loop.call_soon_threadsafe(events.put_nowait, event)

        job = loop.run_in_executor(self.threads, work)
        job.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            await job  # raises what the thread raised
        finally:
            cancel.set()
            job.cancel()

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def send(**fields: object) -> None:
            writer.write(json.dumps(fields).encode() + b"\n")
            await writer.drain()

        history: list[dict[str, str]] = []
        over = contextlib.suppress(ConnectionError, asyncio.CancelledError)  # either side left
        with contextlib.closing(writer), over:
            async for line in reader:
                question = {"role": "user", "content": line.decode(errors="replace").strip()}
                answer = ""
                try:
                    async with contextlib.aclosing(self.chat([*history, question])) as events:
                        async for event in events:
                            if isinstance(event, Text):
                                answer += event.text
                                await send(text=event.text)
                            elif isinstance(event, Finished):
                                await send(finished=event.reason, reused=event.cached_tokens)
                except StreamError as error:
                    await send(error=str(error))
                else:
                    history += [question, {"role": "assistant", "content": answer}]


async def serve(host: Host, port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # the engine leaves signals to its host
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = await asyncio.start_server(host.converse, "127.0.0.1", port)
    print(f"Listening on port {server.sockets[0].getsockname()[1]}", flush=True)
    await stop.wait()
    server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a model over TCP.")
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=7000)
    parser.add_argument("--mem-budget")
    parser.add_argument("--max-tokens", type=int, default=512)
    args = parser.parse_args()
    with Engine.open(args.model, mem_budget=args.mem_budget) as engine:
        host = Host(engine, think="off", temperature=0, max_tokens=args.max_tokens)
        with host.threads:
            asyncio.run(serve(host, args.port))


if __name__ == "__main__":
    main()
