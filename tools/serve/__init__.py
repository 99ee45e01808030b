"""Serves the OpenAI and Anthropic APIs over HTTP."""

from __future__ import annotations

import argparse
import contextlib
import gc
import ipaddress
import os
import socket
import sys

from dsv41_stream.api.engine import Engine
from dsv41_stream.config import EngineConfig
from dsv41_stream.errors import InputError, StreamError
from dsv41_stream.memory.requests import default_max_body
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import add_flags
from dsv41_stream.tools.startup import add_engine_options, open_engine, preload

SWITCH_SECONDS = 2e-5  # the longest that the engine waits for Python code of another thread
_LIMITS = {
    "port": (0, 65535),
    "keep_alive": (0.01, 3600),
    "drain": (0, 86400),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.set_defaults(serving=True)  # the plan then has room for requests
    add_flags(parser, "requests", EngineConfig, group="server")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="a key that clients may send (repeatable; default: $DSV41_API_KEY)",
    )
    add(
        "--api-key-file",
        action="append",
        default=[],
        metavar="FILE",
        help="a file with one such key on each line",
    )
    add("--no-api-key", action="store_true", help="need no key, even on an address of a network")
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


def _log(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not fail a request
        notice(line)


def _warm_up(engine: Engine) -> None:
    """Faults in the vocabulary or template show now, and the first request does not wait."""
    engine.chat([{"role": "user", "content": ""}], think="off")
    preload(engine)


def _favour_the_engine() -> None:
    """Keeps other threads from holding the GIL for long. These settings are the whole process's."""
    sys.setswitchinterval(SWITCH_SECONDS)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer then releases it
    gc.collect()
    gc.freeze()  # a full collection then skips what loading has made


def _is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(args: argparse.Namespace) -> None:
    from dsv41_stream.server.access import read_api_keys, read_origins
    from dsv41_stream.server.connections import listen
    from dsv41_stream.server.heir import heir_of
    from dsv41_stream.server.options import Options
    from dsv41_stream.server.server import Server

    for name, (low, high) in _LIMITS.items():
        if not low <= getattr(args, name) <= high:
            raise InputError(f"--{name.replace('_', '-')} must be from {low} to {high}.")
    api_keys = read_api_keys(args.api_key, args.api_key_file, args.no_api_key)
    origins = read_origins(args.cors)
    with listen(args.host, args.port) as listener:
        if not (api_keys or args.no_api_key or _is_loopback(listener)):
            raise InputError(
                f"On --host {args.host}, anyone on the network could use the model. Give "
                "--api-key or --api-key-file, or allow that with --no-api-key."
            )
        with open_engine(args) as engine:
            _warm_up(engine)
            options = Options(
                model=engine.name,
                workers=engine.plan.contexts,
                queue=args.queue,
                max_body=args.max_body or default_max_body(engine.plan.context_length),
                keep_alive=args.keep_alive,
                drain=args.drain,
                api_keys=api_keys,
                heir=heir_of(args.state_dir, api_keys),
                host=args.host,
                think=args.think,
                reuse=not args.no_reuse,
                cors=origins,
            )
            _favour_the_engine()
            Server(engine, options, _log).run([listener])
            if failure := engine.failure:
                raise StreamError(failure)
