"""Serves the OpenAI and Anthropic APIs over HTTP."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import os
import re

from dsv41_stream.api.engine import Engine
from dsv41_stream.errors import InputError
from dsv41_stream.memory.sizes import parse_size

from ..options import add_engine_options, notice, open_engine, preload

BODY_BYTES_PER_TOKEN = 12  # Chinese text takes about 10, as JSON escapes
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
_LIMITS = {"port": (0, 65535), "queue": (0, 1024), "keep_alive": (0.01, 3600), "drain": (0, 86400)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.set_defaults(serving=True)  # the plan then has room for requests
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="what clients must send (default: $DSV41_API_KEY)")
    add(
        "--think",
        type=str.lower,
        choices=("off", "low", "high"),
        help="for requests that do not say (default: high, but off for Anthropic's API)",
    )
    add(
        "--cors",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages of this origin call, such as https://chat.example, or * (repeatable)",
    )
    add("--no-reuse", action="store_true", help="read every prompt from its start")
    add(
        "--queue",
        type=int,
        default=16,
        metavar="N",
        help="requests that may wait for a context; more get 429 (default: %(default)s)",
    )
    add("--max-body", metavar="SIZE", help="of a request (default: suits the context length)")
    add(
        "--keep-alive",
        type=float,
        default=10,
        metavar="SECONDS",
        help="longest silence on an open request (default: %(default)s)",
    )
    add(
        "--drain",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: %(default)s)",
    )


def _api_key(args: argparse.Namespace) -> str | None:
    key: str | None = os.environ.get("DSV41_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise InputError("The API key is empty or not plain ASCII. Give another, or none at all.")
    return key and key.strip()


def _origins(args: argparse.Namespace) -> tuple[str, ...]:
    """As browsers send them: in lower case, with no path."""
    origins = tuple(origin.strip().rstrip("/").lower() for origin in args.cors)
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise InputError(f"--cors {origin} is no origin. Give one like https://chat.example.")
    return origins


def _log(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not fail a request
        notice(line)


def _warm_up(engine: Engine) -> None:
    """Faults in the vocabulary or template show now, and the first request does not wait."""
    engine.chat([{"role": "user", "content": ""}], think="off")
    preload(engine)


def run(args: argparse.Namespace) -> None:
    from .options import Options
    from .server import Server, listen

    for name, (low, high) in _LIMITS.items():
        if not low <= getattr(args, name) <= high:
            raise InputError(f"--{name.replace('_', '-')} must be from {low} to {high}.")
    api_key = _api_key(args)
    origins = _origins(args)
    args.max_body = max_body = parse_size(args.max_body, 0) if args.max_body else None
    with listen(args.host, args.port) as listener, open_engine(args) as engine:
        _warm_up(engine)
        plan = engine.plan
        options = Options(
            model=engine._frontend.model_name,
            workers=plan.contexts,
            queue=args.queue,
            max_body=max_body or max(1 << 20, BODY_BYTES_PER_TOKEN * plan.context_length),
            keep_alive=args.keep_alive,
            drain=args.drain,
            api_key=api_key,
            think=args.think,
            reuse=not args.no_reuse,
            cors=origins,
        )
        if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            notice("Anyone who can reach this address can use the model. Set --api-key.")
        Server(engine, options, _log).run([listener])
