"""The server's options. Each is a keyword of `create_app`, and a flag of `serve`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dsv41_stream import InputError, SamplingParams
from dsv41_stream.common.efforts import EFFORTS
from dsv41_stream.common.json_data import well_formed
from dsv41_stream.common.options import check_options, option, options_of

NO_KEY = ""  # stands for the callers of a server that has no API keys
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")


@dataclass(kw_only=True, repr=False)  # a repr would show the keys
class ServerConfig:
    """`max_body` and `queue` are in `EngineConfig`, since the memory plan depends on them."""

    alias: str | None = option(
        None,
        "the model's name in replies and in /v1/models (default: the file's name)",
        flags=["-a", "--alias"],
        aliases=["--served-model-name"],
        metavar="NAME",
    )
    api_keys: Sequence[str] = option(
        (), "a key that clients must send", flags=["--api-key"], metavar="KEY"
    )
    allowed_hosts: Sequence[str] = option(
        (),
        "another host name that a server without API keys answers to, or * for any",
        flags=["--allowed-host"],
        metavar="NAME",
    )
    cors: Sequence[str] = option(
        (),
        "let web pages of this origin call, such as https://chat.example, or *",
        metavar="ORIGIN",
    )
    think: str | None = option(
        None,
        "reasoning effort for requests that set none: off, low, high, xhigh, max, or another of "
        "the API's words (default: high, but off for Anthropic's API)",
        choices=tuple(EFFORTS),
        metavar="LEVEL",
    )
    reuse: bool = option(
        True,
        "turn prefix caching off: prefill every prompt in full",
        flags=["--no-reuse"],
        aliases=["--no-cache-prompt", "--no-enable-prefix-caching"],
    )
    keep_alive: float = option(
        10.0, "the longest silence on an open request", low=0.01, high=3600, metavar="SECONDS"
    )
    sleep_idle_seconds: float = option(
        -1.0,
        "give the memory back after this long without a request; -1 is never",
        low=-1,
        high=1e8,
        metavar="SECONDS",
    )
    # Each API key has a cache salt of its own, except this one. See `tools/serve/api_keys.py`.
    unsalted_key: str | None = NO_KEY
    # Sampling options for the requests that do not set them.
    sampling: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Build one from keywords among which are the sampling defaults, such as `temperature`."""
        sampling = dict(options.pop("sampling", {}))
        for each in options_of(SamplingParams):
            if each.flags and (value := each.check(options.pop(each.name, None))) != each.default:
                sampling[each.name] = value
        return cls(**options, sampling=sampling)

    def __post_init__(self) -> None:
        check_options(self)
        self.alias = well_formed(self.alias or "").strip() or None
        self.api_keys = tuple(key.strip() for key in self.api_keys)
        if not all(key and key.isascii() and key.isprintable() for key in self.api_keys):
            raise InputError("An API key is empty or not plain ASCII. Give another, or none.")
        # As browsers send them: in lower case, with no path.
        self.cors = tuple(origin.strip().rstrip("/").lower() for origin in self.cors)
        for origin in self.cors:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(f"cors {origin} is no origin. Give one like https://chat.example.")
