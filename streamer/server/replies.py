"""What the four APIs have in common: a body becomes generations, and their events a reply."""

from __future__ import annotations

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from dsv41_stream.api.frontend import Frontend
from dsv41_stream.chat.events import Event
from dsv41_stream.chat.messages import ImageSet, Request
from dsv41_stream.chat.messages.tools import Declared
from dsv41_stream.common.validation import Json, parse
from dsv41_stream.core.generation import Generation

from .encoding import append_json
from .options import Options
from .refusals import Refusal
from .settings import Settings, answer_count, sampling_params, with_ollama_options

S = TypeVar("S", bound=Settings)


class Reply(ABC):
    """One request and its answer. Every event goes to `add`, whether or not it is streamed."""

    id_prefix: str
    most_answers = 1  # to one prompt
    bytes_per_value = 64  # a body may hold one JSON value for this many bytes of its limit
    last_frame = b""

    def __init__(
        self,
        body: Json,
        images: ImageSet,
        frontend: Frontend,
        options: Options,
        key_salt: str | None,
    ) -> None:
        """Bad input raises `InputError` here. It takes time, so it runs off the event loop."""
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.frontend = frontend
        self.options = options
        self._key_salt = key_salt
        self.streamed = False
        self.choices = 1  # generations, which run one after another
        self.ignored: list[str] = []  # fields of the body that have no effect
        self.notices: list[str] = []  # what is accepted and not enforced
        self.tools: Mapping[str, Declared] = {}
        self.generation = self.read(with_ollama_options(body), images)  # the one that runs now
        self.notices += self.generation.notices

    @abstractmethod
    def read(self, body: Json, images: ImageSet) -> Generation:
        """Returns the first generation."""

    def advance(self) -> None:
        """Makes the next generation, for an API that has `choices`. Runs off the event loop."""
        raise NotImplementedError

    @abstractmethod
    def start(self) -> Iterator[Json]:
        """The stream's first messages for a generation."""

    def progress(self, done: int, total: int) -> Iterator[Json]:
        """The stream's messages for a step of the prompt."""
        yield from ()

    @abstractmethod
    def pulse(self) -> Iterator[Json]:
        """Messages that add nothing. Agents time out on a stream that has only comments."""

    @abstractmethod
    def add(self, event: Event) -> Iterator[Json]:
        """The stream's messages for an event."""

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once every event is added."""

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many bytes of the answer it holds."""

    def failure(self, refusal: Refusal) -> Json:
        """The message that ends a stream which has failed."""
        return self.error(refusal)

    def write_frames(self, messages: Iterable[Json], buffer: bytearray) -> None:
        for message in messages:
            if self.streamed:
                if "type" in message:
                    buffer += f"event: {message['type']}\n".encode()
                buffer += b"data: "
                append_json(buffer, message)
                buffer += b"\n\n"

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "invalid_request_error"
        if refusal.status >= 500:
            kind = "server_error"
        elif refusal.status == 429:
            kind = "rate_limit_error"
        error = {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
        return {"error": error}

    def read_settings(self, body: Json, shape: type[S]) -> S:
        settings = parse(body, shape)
        self.streamed = bool(settings.stream)
        self.choices = answer_count(settings, self.most_answers)
        self.params = sampling_params(
            settings, body.get("tool_choice"), self.options.reuse, self._key_salt
        )
        self._setting_names = shape.__struct_fields__
        return settings

    def note_unread(self, names: Iterable[str]) -> None:
        self.ignored += [name for name in names if name not in self._setting_names]

    def chat(self, request: Request) -> Generation:
        self.note_unread(request.unread)
        self.notices += request.notices
        self.tools = request.tools
        self.params = dataclasses.replace(self.params, thinking_budget=request.thinking_budget)
        return self.frontend.chat(request, self.params)

    def declared(self, name: str) -> Declared:
        """The client's tool that the model has called by `name`."""
        return self.tools.get(name, Declared(name))
