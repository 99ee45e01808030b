"""`dsv41-stream VERB`. Each verb is a package with `add_arguments` and `run`."""

import argparse
import importlib
import importlib.metadata
import io
import os
import sys
from collections.abc import Sequence

from dsv41_stream import InputError, StreamError

from .common.parser import Parser, suggestion
from .common.signals import Stopped, stopping_at_signals
from .config_file import add_config_flag, apply_config, given_flags

VERBS = {
    "pull": "list the published V4.1 and V4 files, or download, verify or remove one",
    "run": "answer a prompt, or chat on a terminal",
    "serve": "serve the OpenAI and Anthropic APIs over HTTP",
    "service": "print or install a systemd unit that runs serve with these flags",
    "plan": "show how the memory budget would be used, without loading the model",
    "doctor": "check the host, the disk and the kernels, and say what to change",
    "bench": "measure prefill and decode speed, and compare with this machine's limits",
    "eval": "measure perplexity on a text",
    "verify": "score the engine against the answers of DeepSeek's own service",
    "telemetry": "summarize, replay and plot a --telemetry recording",
    "synth": "write a V4.1 or V4 file with random weights",
    "convert": "convert the demo model from safetensors to GGUF",
}
CONFIGURED_VERBS = ("run", "serve", "service", "plan", "doctor", "bench", "eval", "verify")


def verb_parser(name: str) -> argparse.ArgumentParser:
    """The parser of one verb's arguments. This imports the verb."""
    summary = VERBS[name]
    parser = Parser(prog=f"dsv41-stream {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    module = importlib.import_module(f"{__package__}.{name}")
    module.add_arguments(parser)
    if name in CONFIGURED_VERBS:
        add_config_flag(parser)
    parser.set_defaults(verb=module.run, verb_name=name)
    return parser


def _parse_verb(name: str, arguments: Sequence[str]) -> argparse.Namespace:
    parser = verb_parser(name)
    args = parser.parse_args(arguments)
    if name in CONFIGURED_VERBS:
        args.given = given_flags(parser, arguments, args)
        if "before_config" in args:
            args.before_config()
        apply_config(args)
    return args


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    if arguments and arguments[0] in VERBS:
        return _parse_verb(arguments[0], arguments[1:])
    if arguments and arguments[0] not in ("-h", "--help", "help", "--version"):
        typed = arguments[0][:60]
        if typed.startswith("-"):
            raise InputError("The verb comes first, as in `dsv41-stream run -m MODEL`.")
        raise InputError(
            f"There is no verb {typed!r}.{suggestion(typed, VERBS)} See `dsv41-stream --help`."
        )
    if len(arguments) > 1 and arguments[1] in VERBS:  # `help serve`
        return _parse_verb(arguments[1], ["--help"])
    parser = argparse.ArgumentParser(
        prog="dsv41-stream",
        description="Runs DeepSeek-V4.1-Flash and V4 from disk, inside a memory budget.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("dsv41-stream")
    )
    verbs = parser.add_subparsers(metavar="VERB", required=True)
    for name, summary in VERBS.items():
        verbs.add_parser(name, help=summary)
    return parser.parse_args(["--version" if "--version" in arguments else "--help"])  # it exits


def _run(args: argparse.Namespace) -> None:
    if getattr(args, "distributed", False) and args.verb_name not in ("plan", "service"):
        from .startup import run_as_rank

        run_as_rank(args)
    else:
        args.verb(args)
    sys.stdout.flush()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns its exit status: 2 for bad input, and 1 for other errors."""
    os.environ.setdefault("DSV41_BLOCKING_WAITS", "1")  # or an idle ROCm spins a core
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # in case the locale is not UTF-8
    try:
        with stopping_at_signals():
            _run(_parse(sys.argv[1:] if arguments is None else arguments))
    except Stopped as stop:
        return stop.status
    except StreamError as error:
        print(f"dsv41-stream: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"dsv41-stream: {error}", file=sys.stderr)
        return 1
    return 0
