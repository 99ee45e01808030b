"""The engine inside other people's servers: asyncio, and FastAPI's streaming responses."""

import asyncio
import contextlib
import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvicorn
from chatting import TOOLS, Answer, user, wait_for
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from dsv41_stream import AsyncEngine, Engine, InputError

OPTIONS = {"context_length": 2048, "threads": 1, "contexts": 4}
GREEDY = {"think": "off", "temperature": 0, "ignore_eos": True}
TOKENS = list(range(5, 45))


@pytest.fixture(scope="module")
def engine(small):
    with Engine.open(small, **OPTIONS) as engine:
        yield engine


def answer(engine, text, count=8):
    return Answer(engine.chat([user(text)], max_tokens=count, **GREEDY)).end.tokens


def test_an_async_engine_gives_what_a_blocking_one_does(small, engine, tmp_path):
    async def chat(engine, text):
        events = [event async for event in engine.chat([user(text)], max_tokens=8, **GREEDY)]
        return events[-1].tokens

    async def main():
        async with await AsyncEngine.open(small, **OPTIONS) as engine:
            chats = await asyncio.gather(*(chat(engine, str(number)) for number in range(6)))
            async with engine.context() as context, engine.context() as loaded:
                logits = await context.feed(TOKENS)
                await context.save(tmp_path / "saved")
                await loaded.load(tmp_path / "saved")
                tokens = [token async for token in loaded.generate(max_tokens=5, seed=2)]
                with pytest.raises(InputError, match="no token 9999"):
                    await context.feed([9999])
        return chats, logits, tokens

    chats, logits, tokens = asyncio.run(main())
    assert chats == [answer(engine, str(number)) for number in range(6)]
    with engine.context() as context:
        np.testing.assert_array_equal(logits, context.feed(TOKENS))
        assert tokens == list(context.generate(max_tokens=5, seed=2))


def test_cancelling_a_task_stops_its_work(engine):
    async def main():
        started = asyncio.Event()
        loop = asyncio.get_running_loop()
        with AsyncEngine(engine).context() as context:
            feeding = context.feed(
                TOKENS * 50, progress=lambda *_: loop.call_soon_threadsafe(started.set)
            )
            task = asyncio.create_task(feeding)
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await context.feed(TOKENS)
            return context.tokens

    assert asyncio.run(main()) == TOKENS


def test_counted_tokens_are_those_that_the_chat_reads(engine):
    messages = [user("When is high water?")]
    counts = []
    for options in ({"think": "off"}, {"think": "off", "tools": TOOLS}):
        counts.append(engine.count_tokens(messages, **options))
        end = Answer(engine.chat(messages, max_tokens=0, **options)).end
        assert counts[-1] == end.prompt_tokens
    assert counts[0] < counts[1]
    assert engine.count_tokens([user("1" * 5000)]) > engine.plan.context_length


@pytest.fixture(scope="module")
def port(engine):
    app = FastAPI()

    @app.get("/chat")
    def chat(text: str, count: int):
        events = engine.chat([user(text)], max_tokens=count, **GREEDY)
        return StreamingResponse(f"{getattr(event, 'tokens', '')}\n" for event in events)

    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join(30)


@contextlib.contextmanager
def streamed(port, text, count):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        client.request("GET", f"/chat?text={text}&count={count}")
        with client.getresponse() as response:
            yield response


def last_line(port, text):
    with streamed(port, text, 8) as response:
        return response.read().decode().splitlines()[-1]


def test_fifty_streaming_responses_at_once_are_all_answered(engine, port):
    with ThreadPoolExecutor(50) as pool:
        got = list(pool.map(last_line, [port] * 50, [*range(5)] * 10))
    assert got == [str(answer(engine, str(number))) for number in range(5)] * 10


def test_clients_that_hang_up_keep_no_context(engine, port):
    for number in range(engine.plan.contexts):
        with streamed(port, number, 150) as response:
            response.readline()
    assert last_line(port, 0) == str(answer(engine, "0"))
