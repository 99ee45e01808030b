"""An argument parser that answers a slip with one line and the nearest name, not with its usage."""

from __future__ import annotations

import argparse
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from dsv41_stream import InputError

# Other engines' words for something that is related here, but not the same.
_RELATED = {
    "--backend": "-ngl --n-gpu-layers --gpu-layers -dev --device",
    "--mem-budget": "--gpu-memory-utilization --cpu-offload-gb -cmoe --cpu-moe -ncmoe --n-cpu-moe",
    "--kv": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype",
    "--wave": "-b -ub --batch-size --ubatch-size --max-num-batched-tokens",
    "--io": "--mmap --no-mmap -dio --direct-io",
    "--distributed": "--rpc -tp --tensor-parallel-size -pp --pipeline-parallel-size",
    "--state-dir": "--slot-save-path --prompt-cache",
    "--draft": "--speculative-config",
    "--think": "--reasoning --reasoning-budget",
    "--threads": "-tb --threads-batch",
    "--cors": "--allowed-origins",
    "run": "chat cli generate",
    "pull": "download list ls rm remove",
}
_UNNEEDED = ("-fa", "--flash-attn", "--jinja", "-cnv", "-cb", "--cont-batching", "--metrics")
_WORD_FLAG = re.compile(r"-[a-z][a-z-]+")  # argparse would read `-fa` as `-f a`


def suggestion(typed: str, names: Iterable[str]) -> str:
    """A sentence with the name that is nearest to `typed`. Empty if none is near."""
    by_word = {name.lstrip("-"): name for name in names}
    for name, others in _RELATED.items():
        if typed in others.split() and name in by_word.values():
            return f" The nearest is {name}."
    nearest = difflib.get_close_matches(typed.lstrip("-").lower(), by_word, 1, cutoff=0.5)
    return f" Did you mean {by_word[nearest[0]]}?" if nearest else ""


class Parser(argparse.ArgumentParser):
    """It raises InputError for bad arguments."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._refuse_unknown_flags(args)
        parsed, extra = self.parse_known_args(args, namespace)
        if extra:
            takes_prompt = "--prompt" in self._option_string_actions
            remedy = " A prompt goes after -p, in quotes." if takes_prompt else ""
            self._refuse(f"{extra[0][:60]!r} is one argument too many.{remedy}")
        if (model := vars(parsed).pop("model_flag", None)) is not None:  # see `add_model`
            if parsed.model is not None:
                self._refuse("Name the model once: with -m, or without.")
            parsed.model = model
        return parsed

    def error(self, message: str) -> NoReturn:
        # Of `argument -n/--max-tokens/--n-predict: ...`, keep only our own long flag.
        self._refuse(re.sub(r"^argument \S*?(--[\w-]+)\S*:", r"\1:", message))

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = list(map(str, action.choices))
            message = f"{value!r} is not one of {', '.join(choices)}."
            raise argparse.ArgumentError(action, message + suggestion(str(value), choices))

    def _refuse_unknown_flags(self, arguments: Sequence[str]) -> None:
        flags = self._option_string_actions
        for argument in arguments:
            if argument == "--":
                return
            typed = argument.partition("=")[0]
            if typed in flags or " " in argument or not re.fullmatch(r"--?[A-Za-z][\w.-]*", typed):
                continue
            if typed.startswith("--"):
                is_known = any(flag.startswith(typed) for flag in flags)  # an abbreviation
            else:
                is_known = typed[:2] in flags and not _WORD_FLAG.fullmatch(typed)  # as in `-n8`
            if typed in _UNNEEDED:
                self._refuse(f"{typed} is not needed here. Leave it out.")
            if not is_known:
                names = [flag for flag in flags if len(flag) > 3]
                self._refuse(f"There is no flag {typed[:60]}.{suggestion(typed, names)}")

    def _refuse(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise InputError(f"{' '.join(message.split())}{stop} See `{self.prog} --help`.")
