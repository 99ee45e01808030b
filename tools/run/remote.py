"""`run --server`: a running server, behind the part of `Engine`'s interface that `run` uses."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import http.client
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from dsv41_stream import (
    Engine,
    Event,
    Finished,
    Image,
    InputError,
    PromptTooLong,
    Reasoning,
    Stats,
    StreamError,
    Text,
)
from dsv41_stream.common.types import Progress

CONNECT_SECONDS = 10  # an answer itself may take any time

Json = dict[str, Any]


class RemotePlan(NamedTuple):
    context_length: int


class RemoteImageLimits(NamedTuple):
    """The most that any server takes. This one may refuse less."""

    file_bytes: int = 32 << 20
    total_bytes: int = 64 << 20


@dataclass(frozen=True)
class RemoteImage:
    data: bytes
    positions: int

    def __len__(self) -> int:
        return self.positions


@dataclass(frozen=True)
class RemoteFinished(Finished):
    """A server does not send the ids of the tokens, so `tokens` is empty."""

    completion_tokens: int = 0


def parse_address(text: str) -> SplitResult:
    """A server's address, as people type it: `http://` and `/v1` are optional."""
    url = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        address = urlsplit(url)
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    raise InputError(f"{url!r} is no address. Give one like localhost:8000.")


class RemoteEngine:
    def __init__(self, address: SplitResult, key: str | None) -> None:
        """Waits while the server loads its model. It uses no proxy, and follows no redirect."""
        self.url = address.geturl()
        self._address = address
        self._headers = {"content-type": "application/json"} | ({"x-api-key": key} if key else {})
        self._own = Stats()  # the tokens and times of this client's answers
        self._images: dict[bytes, RemoteImage] = {}
        try:
            model = self._call("/v1/models")["data"][0]
            self.name: str = model["id"]
            self.plan = RemotePlan(model["context_length"])
        except (LookupError, TypeError):
            raise self._not_ours() from None
        self.image_limits = RemoteImageLimits() if self._call("/live")["images"] else None

    @property
    def prefix(self) -> list[int]:
        return list(self._call("/tokenize", {"prompt": ""})["tokens"])

    def encode(self, text: str) -> list[int]:
        return list(self._call("/tokenize", {"content": text})["tokens"]) if text else []

    def decode(self, tokens: list[int]) -> str:
        return str(self._call("/detokenize", {"tokens": tokens})["content"])

    def encode_image(self, data: bytes, *, beside: Sequence[object] = ()) -> RemoteImage:
        """Have the server validate an image, and count its positions."""

        def count(*parts: Json) -> int:
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}]
            reply = self._call("/v1/messages/count_tokens", {"messages": messages})
            return int(reply["input_tokens"])

        if data not in self._images:
            encoded = base64.b64encode(data).decode()
            source = {"type": "base64", "media_type": "image/png", "data": encoded}
            positions = count({"type": "image", "source": source}) - count()
            self._images[data] = RemoteImage(data, positions)
        return self._images[data]

    def count_tokens(self, messages: Sequence[Json], think: str | None) -> int:
        positions = 0
        texts = []
        for message in messages:
            if isinstance(message["content"], list):  # `/tokenize` takes no images
                *images, last = message["content"]
                files = (
                    base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in images
                )
                positions += sum(len(self.encode_image(data)) for data in files)
                message = message | {"content": last["text"]}
            texts.append(message)
        body = {"messages": texts, "reasoning_effort": think}
        return positions + int(self._call("/tokenize", body)["count"])

    def stats(self) -> Stats:
        """The server's counters, but for the tokens and their times, which are this client's."""
        own = ("prefill_tokens", "prefill_seconds", "decode_tokens", "decode_seconds")
        counters = self._call("/live")["stats"] | {name: getattr(self._own, name) for name in own}
        return Stats(
            **{each.name: counters.get(each.name, 0) for each in dataclasses.fields(Stats)}
        )

    def generate(self, body: Json, progress: Progress) -> Iterator[Event]:
        """Stream the answer to a body with `messages`, or with a raw `prompt`."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self._open(path, body | {"stream": True, "return_progress": True}) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = self._parse(line.removeprefix(b"data: "), 500)
                if step := chunk.get("prompt_progress"):
                    progress(step["processed"] - step["cache"], step["total"] - step["cache"])
                choice = chunk["choices"][0]
                delta = choice.get("delta", {})
                if text := delta.get("reasoning_content"):
                    yield Reasoning(text)
                if text := delta.get("content") or choice.get("text"):
                    yield Text(text)
                if reason := choice["finish_reason"]:
                    yield self._finish(reason, chunk["timings"])
                    return
        raise StreamError(f"{self.url} hung up before the answer ended. See the server's log.")

    def _finish(self, reason: Any, timings: Json) -> RemoteFinished:
        self._own.prefill_tokens += timings["prompt_n"]
        self._own.prefill_seconds += timings["prompt_ms"] / 1000
        self._own.decode_tokens += timings["predicted_n"]
        self._own.decode_seconds += timings["predicted_ms"] / 1000
        cached = timings["cache_n"]
        prompt = cached + timings["prompt_n"]
        return RemoteFinished(reason, prompt, cached, (), completion_tokens=timings["predicted_n"])

    def _call(self, path: str, body: Json | None = None) -> Json:
        with self._open(path, body) as response:
            return self._parse(response.read(), 500)  # an error may follow keep-alives

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        address = self._address
        is_tls = address.scheme == "https"
        connect = http.client.HTTPSConnection if is_tls else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(address.netloc, timeout=CONNECT_SECONDS)) as link:
                link.connect()
                link.sock.settimeout(None)
                data = None if body is None else json.dumps(body)
                link.request("POST" if data else "GET", address.path + path, data, self._headers)
                with link.getresponse() as response:
                    if response.status != 200:
                        self._parse(response.read(), response.status)
                        raise self._not_ours()
                    yield response
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise StreamError(
                f"{self.url} does not answer: {getattr(error, 'strerror', None) or repr(error)}. "
                "Check the address, and that `dsv41-stream serve` is running."
            ) from error

    def _parse(self, data: bytes, error_status: int) -> Json:
        """Return a reply's JSON, or raise the error that it holds."""
        try:
            reply = dict(json.loads(data))
            if "error" not in reply:
                return reply
            message = " ".join(reply["error"]["message"].split())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_ours() from None
        if error_status == 401:
            raise InputError(
                f"{self.url} needs an API key, or another one. Give it with --api-key, "
                "--api-key-file or $DSV41_API_KEY."
            )
        if reply["error"].get("code") == "context_length_exceeded":
            raise PromptTooLong(message)
        raise (InputError if error_status in (400, 413) else StreamError)(message)

    def _not_ours(self) -> StreamError:
        return StreamError(
            f"{self.url} does not answer as `dsv41-stream serve`. Check the address."
        )


AnyEngine = Engine | RemoteEngine
AnyImage = Image | RemoteImage
