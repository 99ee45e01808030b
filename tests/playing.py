"""Plays a model: scripted logits go through a chat's sampler and parser, and no weights run."""

import numpy as np
from chatting import TOOLS, Answer, user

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
