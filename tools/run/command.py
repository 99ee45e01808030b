"""`dsv41-stream run`: answer one prompt, or chat on a terminal."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from dsv41_stream import BudgetError, Engine, EngineConfig, InputError, SamplingParams
from dsv41_stream.common.efforts import EFFORTS
from dsv41_stream.common.text_files import file_chunks, stdin_chunks
from dsv41_stream.tools.common.console import notice
from dsv41_stream.tools.common.flags import add_flags, values_of
from dsv41_stream.tools.common.tokenizing import read_prompt
from dsv41_stream.tools.startup import add_engine_options, open_engine, preload

from .answering import AnswerOptions, answer
from .conversation import Conversation
from .images import NO_ENCODER, check_readable, read_image
from .local_servers import advice_to_use_a_server
from .remote import AnyEngine, AnyImage, RemoteEngine, parse_address

CHUNKS_AHEAD = 16  # of a prompt are read and checked before the model is loaded
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
KEY_FLAGS = {"api_keys", "api_key_files"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-p",
        "--prompt",
        metavar="TEXT",
        help="the prompt (default: stdin, or a chat on a terminal)",
    )
    add("-f", "--file", help="a file to use as the prompt, after any TEXT; - is stdin")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="an image to put before the prompt; needs --vision (repeatable)",
    )
    add(
        "--system",
        "-sys",
        "--system-prompt",
        metavar="TEXT",
        help="the system prompt",
    )
    add(
        "--think",
        choices=list(EFFORTS),
        metavar="LEVEL",
        type=str.lower,
        help="reasoning effort: off, low, high, xhigh, max, or another of the API's words "
        "(default: high)",
    )
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--json", action="store_true", help="print one JSON object in place of the streamed text")
    add_flags(parser, "sampling", SamplingParams)
    add_engine_options(parser)
    add = parser.add_argument_group(
        "talking to a running server, in place of loading the model"
    ).add_argument
    add(
        "--server",
        "--url",
        nargs="?",
        const="",
        metavar="URL",
        help="its address (default: localhost:8000, or the config file's host and port)",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}  # as in `serve` and its config
    add(
        "--api-key",
        dest="api_keys",
        metavar="KEY",
        help="its key (default: $DSV41_API_KEY)",
        **repeated,
    )
    add(
        "--api-key-file",
        dest="api_key_files",
        metavar="FILE",
        help="a file that starts with its key",
        **repeated,
    )
    parser.set_defaults(host="localhost", port=8000)


def run(args: argparse.Namespace) -> None:
    options = AnswerOptions.from_flags(args)  # bad flags are refused before the model is loaded
    _check_image_flags(args)
    prompt = _prompt_chunks(args)
    conversation = Conversation(args.system)
    with _engine_or_server(args) as engine:
        if prompt is None:
            from .terminal import TerminalChat  # prompt_toolkit's memory counts in the budget

            _preload(engine)
            TerminalChat(engine, options, conversation).run(args.image)
            return
        images: list[AnyImage] = []
        for path in args.image:
            images.append(read_image(engine, path, beside=images))
        files = [image.data for image in images]
        messages = conversation.messages_for(read_prompt(engine, prompt), files)
        _preload(engine)
        if answer(engine, options, messages).finish_reason == "cancelled":
            raise KeyboardInterrupt


@contextlib.contextmanager
def _engine_or_server(args: argparse.Namespace) -> Iterator[AnyEngine]:
    if args.server is not None:
        yield _connect(args)
        return
    if args.given & KEY_FLAGS:
        raise InputError("An API key is for a running server. Add --server, or leave it out.")
    try:
        with open_engine(args) as engine:
            yield engine
    except BudgetError as error:
        if advice := advice_to_use_a_server():
            raise BudgetError(f"{error} ({advice})") from error
        raise


def _connect(args: argparse.Namespace) -> RemoteEngine:
    from dsv41_stream.server import ServerConfig  # slow to import
    from dsv41_stream.tools.serve.api_keys import read_api_keys

    for name in sorted(args.given & {"model", *values_of(EngineConfig, args)}):
        flag = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
        raise InputError(f"With --server, the server has chosen {flag}. Leave it out.")
    host = f"[{args.host}]" if ":" in args.host else args.host
    address = parse_address(args.server or f"{host}:{args.port}")
    is_own_server = address.hostname in (args.host.lower(), *LOCAL_HOSTS)
    if is_own_server or args.given & KEY_FLAGS:
        keys = read_api_keys(args.api_keys, args.api_key_files, no_key=False)
    else:  # the config file's keys open the user's own server, so no other host may see them
        keys = read_api_keys([], [], no_key=False)
    valid_keys = ServerConfig(api_keys=keys).api_keys
    engine = RemoteEngine(address, valid_keys[0] if valid_keys else None)
    notice(f"Using {engine.name} at {engine.url}. Context: {engine.plan.context_length:,} tokens.")
    return engine


def _preload(engine: AnyEngine) -> None:
    if isinstance(engine, Engine):
        preload(engine)


def _check_image_flags(args: argparse.Namespace) -> None:
    if args.image and args.vision is None and args.server is None:
        raise InputError(NO_ENCODER)
    if args.image and args.raw:
        raise InputError("--raw uses no chat template, so it has no place for --image.")
    for path in args.image:
        check_readable(path)


def _prompt_chunks(args: argparse.Namespace) -> Iterator[str] | None:
    """The prompt's text in chunks, or None for an interactive chat.

    Only its start is read here, since the size limit depends on the context length.
    """
    on_terminal = sys.stdin is not None and sys.stdin.isatty()
    if args.file not in (None, "-"):
        rest = file_chunks(args.file)
    elif args.file == "-" or (args.prompt is None and not on_terminal):
        rest = stdin_chunks()
    elif args.prompt is not None:
        rest = None
    else:
        return None

    start = [] if args.prompt is None else [args.prompt]
    if rest is not None:
        if start:
            start.append("\n\n")
        start.extend(itertools.islice(rest, CHUNKS_AHEAD))
    if not "".join(start).strip() and not args.image:
        raise InputError("The prompt is empty. Give one with -p TEXT, -f FILE or on stdin.")
    return itertools.chain(start, rest or ())
