"""Plays a model: scripted logits go through a chat's sampler and parser, and no weights run."""

import itertools

import numpy as np
from chatting import TOOLS, Answer, user

from dsv41_stream import Reasoning, Text
from dsv41_stream.api.options import split_chat_options


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}


def parameter(key, text, string="true"):
    return f'<｜DSML｜ parameter name="{key}" string="{string}">{text}</｜DSML｜ parameter>\n'


def dsml_call(name, *parameters):
    invoke = f'<｜DSML｜ invoke name="{name}">\n{"".join(parameters)}</｜DSML｜ invoke>\n'
    return f"\n\n<｜DSML｜ calls>\n{invoke}</｜DSML｜ calls>"


class Spelled(str):
    """Written in ordinary tokens, as when the model quotes a file."""


class Model:
    def __init__(self, frontend, end):
        self.frontend = frontend
        self.end = end

    def tokens(self, *parts):
        encode = self.frontend.tokenizer.encode
        return [t for part in parts for t in encode(part, special=type(part) is not Spelled)]

    def letter_by_letter(self, text):
        parts = enumerate(self.frontend.tokenizer.split(text))
        return self.tokens(*(piece for i, part in parts for piece in ([part] if i % 2 else part)))

    def events(self, tokens, messages=None, slip=None, **options):
        """Writes `tokens` where they are allowed. `slip` is (index, a token it likes better)."""
        for_prompt, params = split_chat_options(
            {"tools": TOOLS, "think": "off", "temperature": 0, **options}
        )
        request = self.frontend.read_chat(messages or [user("?")], **for_prompt)
        generation = self.frontend.chat(request, params)
        events = []
        self.replaced = 0
        for index, wanted in enumerate(tokens):
            logits = np.zeros(self.frontend.vocab_size, np.float32)
            logits[wanted] = 1
            if slip and index == slip[0]:
                logits[slip[1]] = 2
            token = generation.sampler.sample(logits)
            self.replaced += token != wanted
            events += generation.output.push(token, logits)
            if generation.output.done:
                break
        return events + generation.output.finish(0, 0)

    def write(self, *parts, **options):
        return Answer(self.events(self.tokens(*parts, self.end), **options))


V4_SPELLINGS = {
    "｜DSML｜ calls": "｜DSML｜tool_calls",
    "｜DSML｜ invoke": "｜DSML｜invoke",
    "｜DSML｜ parameter": "｜DSML｜parameter",
}


def as_v4(text):
    for v41, v4 in V4_SPELLINGS.items():
        text = text.replace(v41, v4)
    return text


class V4Model(Model):
    """Takes scripts in V4.1's spelling and writes them in V4's. Its text is spelled back."""

    def tokens(self, *parts):
        return super().tokens(*(part if type(part) is Spelled else as_v4(part) for part in parts))

    def letter_by_letter(self, text):
        return super().letter_by_letter(as_v4(text))

    def events(self, *arguments, **options):
        events = []
        for kind, run in itertools.groupby(super().events(*arguments, **options), type):
            if kind in (Text, Reasoning):
                text = "".join(event.text for event in run)
                for v41, v4 in V4_SPELLINGS.items():
                    text = text.replace(v4, v41)
                events.append(kind(text))
            else:
                events += run
        return events
