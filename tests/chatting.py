"""Helpers for the chat and server tests."""

import contextlib
import json
import random
import re
import signal
import subprocess
import sys
import threading
import time

import anthropic
import openai

from dsv41_stream.chat import Finished, Reasoning, Text, ToolCall
from dsv41_stream.context import Context
from dsv41_stream.tools.serve.exchange import Options
from dsv41_stream.tools.serve.server import Server, listen, url_of

END = "<｜end▁of▁sentence｜>"
SCHEMA = {"type": "object", "properties": {"harbour": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": SCHEMA}}]
ARGUMENTS = {"harbour": 'Brest "é" <b>\n潮', "days": [1, 2]}
INVOKE = (
    '<｜DSML｜ invoke name="tides">\n'
    '<｜DSML｜ parameter name="harbour" string="true">Brest "é" <b>\n潮</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="days" string="false">[1, 2]</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n"
)


def calls_block(count=1):
    return f"\n\n<｜DSML｜ calls>\n{INVOKE * count}</｜DSML｜ calls>"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def prose(seed, tokens):
    """Exactly this many tokens of the toy vocabulary, which merges no digits."""
    return "".join(random.Random(seed).choices("0123456789", k=tokens))


class Answer:
    def __init__(self, events):
        events = list(events)
        self.text = "".join(e.text for e in events if isinstance(e, Text))
        self.reasoning = "".join(e.text for e in events if isinstance(e, Reasoning))
        self.calls = [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, ToolCall)]
        self.end = next((e for e in events if isinstance(e, Finished)), None)


class Script:
    """Random weights never write a tool call, so this says what the model writes.

    Only sampling is replaced: the engine reads every prompt, and every scripted token.
    """

    def __init__(self, engine, monkeypatch):
        self.text, self.error, self.prompts, self.options = "", None, [], []
        self.gate = threading.Event()
        self.gate.set()

        def generate(context, *, max_tokens=None, cancel=None, **options):
            self.prompts.append(context.tokens)
            self.options.append({"max_tokens": max_tokens, **options})
            while not self.gate.wait(0.005) and not cancel():
                pass
            if tokens := engine.encode(self.text)[:max_tokens]:
                context.feed(tokens, cancel=cancel)
            yield from tokens
            if self.error:
                raise self.error

        self._engine = engine
        monkeypatch.setattr(Context, "generate", generate)

    @property
    def prompt(self):
        return self._engine.decode(self.prompts[-1])


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


class Clients:
    def __init__(self, url, key="none"):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=300)

    def chat(self, messages, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def close(self):
        self.openai.close()
        self.anthropic.close()


@contextlib.contextmanager
def serving(engine, **options):
    """The real server on a real socket, in a thread, so that a Script can stand behind it."""
    defaults = {"workers": engine.plan.contexts, "queue": 4, "max_body": 1 << 20}
    options = Options(**{"model": "toy", "keep_alive": 10, "drain": 5, **defaults, **options})
    with listen("127.0.0.1", 0) as listener:
        server = Server(engine, options, lambda line: None)
        thread = threading.Thread(target=server.run, args=([listener],))
        with contextlib.closing(Clients(url_of(listener), options.api_key or "none")) as clients:
            thread.start()
            try:
                yield clients
            finally:
                server.handle_exit(signal.SIGTERM, None)
                thread.join()


@contextlib.contextmanager
def serve_command(model, *flags):
    """`dsv41-stream serve`, which must exit with 0 on SIGTERM."""
    command = [sys.executable, "-m", "dsv41_stream"]
    command += ["serve", str(model), "--port", "0", "--threads", "1", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log, signals = "", []
            while not (found := re.search(r"(http://\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with contextlib.closing(Clients(found[1])) as clients:
                clients.terminate = lambda: signals.append(process.terminate())
                yield clients
            if not signals:
                process.terminate()
            log += process.communicate(timeout=60)[1]
            assert process.returncode == 0 and "Traceback" not in log, log
        finally:
            process.kill()
