"""Helpers for the chat and server tests."""

import dataclasses
import functools
import json
import random
import threading
import time

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Finished, Reasoning, Text, ToolCall

END = "<｜end▁of▁sentence｜>"
SCRIPTED_OPTIONS = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos")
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

    It is one more logits processor of every chat, and the answer ends when `text` does. `text` is
    a string, in which special tokens are parsed, or a list of token ids.
    """

    def __init__(self, engine, monkeypatch):
        self.text = ""
        self.error = None  # raised in place of the token after the last
        self.prompts = []
        self.options = []
        self.gate = threading.Event()  # while it is clear, the engine stands still
        self.gate.set()
        self._engine = engine
        prepare = Frontend._generation

        def scripted(frontend, prompt, parser, params, *more):
            tokens = engine.encode(self.text) if isinstance(self.text, str) else self.text
            count = len(tokens) + bool(self.error)
            if params.max_tokens is not None:
                count = min(count, params.max_tokens)
            self.prompts.append(prompt.tokens.tolist())
            self.options.append({name: getattr(params, name) for name in SCRIPTED_OPTIONS})
            forced = [functools.partial(self._force, tokens, self.error)]
            params = dataclasses.replace(params, max_tokens=count, logits_processors=forced)
            return prepare(frontend, prompt, parser, params, *more)

        monkeypatch.setattr(Frontend, "_generation", scripted)

    def _force(self, tokens, error, generated, logits):
        assert self.gate.wait(60)
        if len(generated) == len(tokens):
            raise error
        logits[tokens[len(generated)]] = 1e9
        return logits

    @property
    def prompt(self):
        return self._engine.decode(self.prompts[-1])


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
