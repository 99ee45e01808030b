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
from functools import partial
from typing import Any

from dsv41_stream import AsyncEngine, Finished, StreamError, Text


async def converse(
    engine: AsyncEngine, max_tokens: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """The engine runs the decode steps of all conversations as one batch."""

    async def send(**fields: object) -> None:
        writer.write(json.dumps(fields).encode() + b"\n")
        await writer.drain()

    history: list[dict[str, Any]] = []
    either_side_left = contextlib.suppress(ConnectionError, asyncio.CancelledError)
    with contextlib.closing(writer), either_side_left:
        async for line in reader:
            question = {"role": "user", "content": line.decode(errors="replace").strip()}
            messages = [*history, question]
            answer = engine.chat(messages, think="off", temperature=0, max_tokens=max_tokens)
            try:
                async with contextlib.aclosing(answer):  # closing it stops the engine's work
                    async for event in answer:
                        if isinstance(event, Text):
                            await send(text=event.text)
                        elif isinstance(event, Finished):
                            history = [*messages, event.message]
                            await send(finished=event.reason, reused=event.cached_tokens)
            except StreamError as error:
                await send(error=str(error))


async def serve(args: argparse.Namespace) -> None:
    async with await AsyncEngine.open(args.model, mem_budget=args.mem_budget) as engine:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):  # the engine leaves signals to its host
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        on_connection = partial(converse, engine, args.max_tokens)
        server = await asyncio.start_server(on_connection, "127.0.0.1", args.port)
        print(f"Listening on port {server.sockets[0].getsockname()[1]}", flush=True)
        await stop.wait()
        server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a model over TCP.")
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=7000)
    parser.add_argument("--mem-budget")
    parser.add_argument("--max-tokens", type=int, default=512)
    asyncio.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
