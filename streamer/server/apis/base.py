"""`Reply`: the base class of the APIs that run the model."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, TypeVar

from dsv41_stream import Conversation, Engine, Event, PreparedRequest, RequestLimits, Tool
from dsv41_stream.common.validation import Json, parse

from ..config import ServerConfig
from ..errors import HttpError
from ..http.bodies import ImageData
from ..http.json_writer import append_json
from .sampling import SamplingFields, choice_count, sampling_options, with_ollama_options

F = TypeVar("F", bound=SamplingFields)
Api = Literal["chat", "responses", "messages"]


def parse_chat(
    engine: Engine, config: ServerConfig, api: Api, body: Json, images: ImageData
) -> Conversation:
    """Validate a body's prompt. Anthropic's clients expect no thinking unless they ask for it."""
    think = config.think or ("off" if api == "messages" else "high")
    return engine.parse_chat(body, api=api, think=think, image_data=images)


class Reply(ABC):
    """Parses one request, and builds its reply from the engine's events.

    The methods that yield give the messages of a stream. They are called for a reply that is not
    streamed too. Their messages are then dropped, and `body` gives the reply at the end.
    """

    id_prefix: str
    max_choices = 1  # the limit of `n`
    bytes_per_value = 64  # a body may hold one JSON value for this many bytes of `max_body`
    stream_end = b""  # what follows a stream's last message

    def __init__(
        self,
        engine: Engine,
        config: ServerConfig,
        limits: RequestLimits,
        key_salt: str | None,
        body: Json,
        images: ImageData,
    ) -> None:
        """Raises InputError for a bad request. It is slow, so it runs off the event loop."""
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.engine = engine
        self.model_name = config.alias or engine.name
        self.config = config
        self.limits = limits
        self._key_salt = key_salt
        self.streamed = False
        self.num_choices = 1  # the engine runs several at once. They are added one after another
        self.ignored_fields: list[str] = []  # those of the body that have no effect
        self.notices: list[str] = []  # what is accepted but not enforced
        self.tools: Mapping[str, Tool] = {}
        # Slow work to do off the event loop, before the running choice's first event is added.
        self.after_prefill: Callable[[], None] | None = None
        self.request = self.prepare(with_ollama_options(body), images)  # the running choice's
        self.notices += self.request.notices

    @abstractmethod
    def prepare(self, body: Json, images: ImageData) -> PreparedRequest:
        """Parse the body, and return the engine's request for the first choice."""

    def max_together(self) -> int:
        """How many of its choices the engine may hold at once."""
        return 1

    def prepare_choice(self, index: int) -> PreparedRequest:
        """A later choice's request, in an API that has `n`. Runs off the event loop."""
        raise NotImplementedError

    def next_choice(self, request: PreparedRequest) -> None:
        """Turn to the next choice, whose request this is. Runs off the event loop."""
        raise NotImplementedError

    def start(self) -> Iterator[Json]:
        """The messages that open a choice."""
        yield from ()

    def progress(self, done: int, total: int) -> Iterator[Json]:
        """The messages for a step of prefill. `total` leaves out the cached tokens."""
        yield from ()

    @abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """Messages that add nothing. Agents time out on a stream that has only SSE comments."""

    @abstractmethod
    def add(self, event: Event) -> Iterator[Json]:
        """Take in an event, and yield its messages."""

    @abstractmethod
    def body(self) -> object:
        """The reply that is not streamed, once every event has been added."""

    @property
    @abstractmethod
    def size(self) -> int:
        """About how many bytes of the answer it holds."""

    def error_event(self, error: HttpError) -> Json:
        """The message that ends a stream which has failed."""
        return self.error_body(error)

    @staticmethod
    def error_body(error: HttpError) -> Json:
        """An error in OpenAI's shape."""
        kind = "invalid_request_error"
        if error.status >= 500:
            kind = "server_error"
        elif error.status == 429:
            kind = "rate_limit_error"
        return {
            "error": {"message": error.message, "type": kind, "param": None, "code": error.code}
        }

    def write_events(self, messages: Iterable[Json], buffer: bytearray) -> None:
        """Append the messages as server-sent events. If not streamed, just consume them."""
        for message in messages:
            if self.streamed:
                if "type" in message:
                    buffer += f"event: {message['type']}\n".encode()
                buffer += b"data: "
                append_json(buffer, message)
                buffer += b"\n\n"

    # For subclasses

    def parse_fields(self, body: Json, struct: type[F]) -> F:
        """Validate the fields beside the prompt, and set `options` for `Engine.prepare`."""
        fields = parse(body, struct)
        self.streamed = bool(fields.stream)
        self.num_choices = choice_count(fields, self.max_choices)
        self.options = sampling_options(fields, self.config, self._key_salt)
        self._field_names = struct.__struct_fields__
        return fields

    def parse_prompt(self, api: Api, body: Json, images: ImageData) -> Conversation:
        """Validate the messages and tools. Call `parse_fields` first."""
        conversation = parse_chat(self.engine, self.config, api, body, images)
        self.note_unused(conversation.unused_fields)
        self.notices += conversation.notices
        self.tools = conversation.tools
        return conversation

    def note_unused(self, names: Iterable[str]) -> None:
        """Of these fields of the body, record those that `parse_fields` did not read either."""
        self.ignored_fields += [name for name in names if name not in self._field_names]

    def tool(self, name: str) -> Tool:
        """The client's tool that the model has called by `name`."""
        return self.tools.get(name) or Tool(name, None, "function")
