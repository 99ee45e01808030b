"""The flags of `serve`, and its steps from opening the socket to the exit."""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsv41_stream import EngineConfig, InputError, SamplingParams, StreamError
from dsv41_stream.common.options import check_options, option
from dsv41_stream.common.types import FilePath
from dsv41_stream.server import ServerConfig, create_app
from dsv41_stream.server.loading import LoadingApp
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import add_flags, from_flags, values_of
from dsv41_stream.tools.common.signals import Stopped, stopping_by
from dsv41_stream.tools.startup import add_engine_options, engine_options, open_engine, preload

from .api_keys import read_api_keys, unsalted_key
from .connections import address_of, is_local, listen, url_of
from .http_server import HttpServer
from .systemd import activated_sockets

SWITCH_SECONDS = 2e-5  # the longest that the engine waits for Python code of another thread


@dataclass(kw_only=True)
class ServeConfig:
    """The options that a host of `create_app` has no use for: it owns the socket and the exit."""

    host: str = option("127.0.0.1", "the address to listen on", metavar="ADDRESS")
    port: int = option(8000, "the port to listen on; 0 takes a free one", high=65535)
    api_key_files: Sequence[FilePath] = option(
        (),
        "a file with one API key on each line; with no key flag, $DSV41_API_KEY is used",
        flags=["--api-key-file"],
    )
    no_api_key: bool = option(False, "need no API key, even on a network address")
    drain: float = option(
        60.0, "how long requests may go on after SIGTERM", high=86400, metavar="SECONDS"
    )

    def __post_init__(self) -> None:
        check_options(self)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser)
    parser.set_defaults(serving=True)  # the plan then sets memory aside for requests
    add_flags(parser, "listening", ServeConfig)
    add_flags(parser, "server", ServerConfig)
    add_flags(parser, "sampling, for requests that do not say", SamplingParams)
    add_flags(parser, "request limits", EngineConfig, group="server")


def server_config(args: argparse.Namespace) -> ServerConfig:
    """The server's options from the flags, with its keys. Raises InputError for a bad one."""
    serve = from_flags(ServeConfig, args)
    options = values_of(ServerConfig, args) | values_of(SamplingParams, args)
    options["api_keys"] = read_api_keys(args.api_keys, serve.api_key_files, serve.no_api_key)
    options["allowed_hosts"] = [*args.allowed_hosts, serve.host]
    return ServerConfig.of(**options)


def needs_a_key(host: str) -> InputError:
    return InputError(
        f"On --host {host}, anyone on the network could use the model. Give "
        "--api-key or --api-key-file, or allow that with --no-api-key."
    )


def run(args: argparse.Namespace) -> None:
    serve = from_flags(ServeConfig, args)
    config = server_config(args)
    front = LoadingApp(config, engine_options(args))
    # A signal during the load raises one of these. It is as clean an end as a later one.
    with contextlib.suppress(Stopped, KeyboardInterrupt), contextlib.ExitStack() as stack:
        listeners = activated_sockets() or [listen(serve.host, serve.port)]
        for listener in listeners:
            stack.enter_context(listener)
            if not (config.api_keys or serve.no_api_key or is_local(listener)):
                raise needs_a_key(listener.getsockname()[0])
        urls = " and ".join(f"{url_of(listener)}/v1" for listener in listeners)
        notice(f"Listening on {' and '.join(map(address_of, listeners))}, while the model loads.")
        stack.enter_context(_logging_to_stderr())
        server = HttpServer(front, serve.drain)
        stopped = stack.enter_context(server.running(listeners))

        engine = stack.enter_context(open_engine(args, front.progress_of("weights")))
        # A broken vocabulary or chat template shows now, and the first request does not wait.
        engine.chat([{"role": "user", "content": ""}], think="off")
        preload(engine, front.progress_of("experts"))
        config.unsalted_key = unsalted_key(engine.config.state_dir, config.api_keys)
        app = create_app(engine, **vars(config))
        _favour_the_engine_thread()

        with stopping_by(server.handle_exit):
            server.attach(app, engine)
            notice(
                f"Serving {config.alias or engine.name} at {urls}: "
                f"{engine.plan.contexts} at a time, with up to {app.limits.queue} waiting. "
                f"The web page is at {url_of(listeners[0])}/"
            )
            stopped.result()
        if failure := engine.failure:
            raise StreamError(failure)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not fail a request
            notice(self.format(record))


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("dsv41_stream.server")
    handler = _NoticeHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _favour_the_engine_thread() -> None:
    """Keep other threads from holding the GIL for long. These settings are process-wide."""
    sys.setswitchinterval(SWITCH_SECONDS)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer then releases the GIL
    gc.collect()
    gc.freeze()  # a full collection then skips the objects that loading made
