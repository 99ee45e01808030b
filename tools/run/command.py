"""`dsv41-stream run`: answer one prompt, or chat on a terminal."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator

from dsv41_stream import Image, InputError, SamplingParams
from dsv41_stream.common.text_files import file_chunks, stdin_chunks
from dsv41_stream.tools.common.flags import add_flags
from dsv41_stream.tools.common.tokenizing import read_prompt
from dsv41_stream.tools.startup import add_engine_options, open_engine, preload

from .answering import THINK_LEVELS, AnswerOptions, answer
from .conversation import Conversation
from .images import NO_ENCODER, check_readable, read_image

CHUNKS_AHEAD = 16  # of a prompt are read and checked before the model is loaded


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
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--think",
        choices=THINK_LEVELS,
        type=str.lower,
        help="V4.1's reasoning effort (default: high)",
    )
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--json", action="store_true", help="print one JSON object in place of the streamed text")
    add_flags(parser, "sampling", SamplingParams)
    add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    options = AnswerOptions.from_flags(args)  # bad flags are refused before the model is loaded
    _check_image_flags(args)
    prompt = _prompt_chunks(args)
    conversation = Conversation(args.system)
    with open_engine(args) as engine:
        if prompt is None:
            from .terminal import TerminalChat  # prompt_toolkit's memory counts in the budget

            preload(engine)
            TerminalChat(engine, options, conversation).run(args.image)
            return
        images: list[Image] = []
        for path in args.image:
            images.append(read_image(engine, path, beside=images))
        files = [image.data for image in images]
        messages = conversation.messages_for(read_prompt(engine, prompt), files)
        preload(engine)
        if answer(engine, options, messages).finish_reason == "cancelled":
            raise KeyboardInterrupt


def _check_image_flags(args: argparse.Namespace) -> None:
    if args.image and args.vision is None:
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
