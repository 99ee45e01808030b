"""A toy vocabulary or a real one, with Engram's map from tokens to normalized classes."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, normalizers

from dsv41_stream.common.text_files import read_text
from dsv41_stream.errors import InputError


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[int]
    merges: list[str]
    engram_map: list[int]
    added: set[int]


def toy_vocabulary() -> Vocabulary:
    """512 tokens: three control tokens, every byte, letter pairs, and the chat's special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [chr(byte) for byte in printable] + [
        chr(256 + i) for i in range(256 - len(printable))
    ]
    controls = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
    chat_tokens = [
        "<｜System｜>",
        "<｜User｜>",
        "<｜Assistant｜>",
        "<think>",
        "</think>",
        "｜DSML｜",
    ]
    room = 512 - len(controls) - len(symbols) - len(chat_tokens)
    pairs = list(itertools.product("Ġetaoinshrdlcumw", "etaoinshrdlcumwf"))[:room]
    tokens = controls + symbols + ["".join(pair) for pair in pairs] + chat_tokens
    types = [3] * len(controls) + [1] * (len(tokens) - len(controls))
    merges = [" ".join(pair) for pair in pairs]
    added = {tokens.index(token) for token in controls + chat_tokens}
    return Vocabulary(tokens, types, merges, _number(map(str.lower, tokens)), added)


def real_vocabulary(path: Path) -> Vocabulary:
    """The vocabulary of a tokenizer.json."""
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
        spec = json.loads(text)
        merges = [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in spec["model"]["merges"]
        ]
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{path} is not a BPE tokenizer. Give a tokenizer.json.") from error
    tokens = [tokenizer.id_to_token(i) or "" for i in range(tokenizer.get_vocab_size())]
    special = {entry["id"] for entry in spec["added_tokens"] if entry["special"]}
    fold = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )

    def engram_key(token_id: int) -> str:
        text: str = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokens[token_id]
        folded = fold.normalize_str(text)
        words = folded.translate({9: " ", 10: " ", 13: " "}).split(" ")
        if folded and not any(words):
            return " "
        return normalizers.Strip().normalize_str(" ".join(filter(None, words))) or text

    return Vocabulary(
        tokens,
        [3 if i in special else 1 for i in range(len(tokens))],
        merges,
        _number(map(engram_key, range(len(tokens)))),
        {entry["id"] for entry in spec["added_tokens"]},
    )


def _number(keys: Iterator[str]) -> list[int]:
    """Number the distinct keys in order of appearance, and return each key's number."""
    ids: dict[str, int] = {}
    return [ids.setdefault(key, len(ids)) for key in keys]
