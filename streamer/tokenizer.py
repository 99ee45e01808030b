"""The byte-level BPE tokenizer that a GGUF describes, built on Hugging Face `tokenizers`."""

from __future__ import annotations

import codecs
import os
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dsv41_stream.common.json_data import well_formed
from dsv41_stream.runtime.gguf.files import Keys
from dsv41_stream.runtime.models.base import Model

from .errors import InputError

_DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_GPT2_SPLITS = (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)
# The pre-tokenizer's regexes for each value of `tokenizer.ggml.pre`.
# llama.cpp labels Granite "refact" and splits its digits too. The model's own tokenizer does not.
_SPLITS = {
    "joyai-llm": _DEEPSEEK_SPLITS,
    "deepseek-v3": _DEEPSEEK_SPLITS,
    "gpt-2": _GPT2_SPLITS,
    "refact": _GPT2_SPLITS,
}
# By architecture, for a file without that key. With no entry here, such a file is refused.
_DEFAULT_PRE = {"deepseek41": "joyai-llm", "deepseek4": "joyai-llm", "granitemoe": "gpt-2"}
_UNUSED_TYPE = 5

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_OF_SYMBOL = str.maketrans(_BYTE_OF)

# Encoding takes hundreds of bytes for each byte of text, so it goes piece by piece. No
# pre-tokenizer regex matches across the end of a word, so a cut there changes no id.
_WORD_END = re.compile(r"[^\W_](?=[ \t\r\n!-/:-@，。、])")
_SHORTEST_PIECE = 1 << 12
_LONGEST_PIECE = 1 << 16
_OVERLAP = 1 << 12  # characters that are encoded twice where a piece has no end of a word
_SEARCH_WINDOW = 1 << 13  # characters: a search holds the GIL, and the engine's thread needs it


def _token_id(model: Model, name: str) -> int | None:
    keys = Keys(model.files, "tokenizer.ggml.")
    key = f"{name}_token_id"
    return keys.integer(key, 0, model.vocab_size - 1) if key in keys else None


def end_tokens(model: Model) -> frozenset[int]:
    """The ids that end an answer."""
    ids = (_token_id(model, name) for name in ("eos", "eot", "eom"))
    return frozenset(token for token in ids if token is not None)


def _word_end(text: str, start: int) -> int | None:
    """Where the piece that begins at `start` can end. None if no word ends within its reach."""
    limit = start + _LONGEST_PIECE
    for at in range(start + _SHORTEST_PIECE, limit, _SEARCH_WINDOW):
        if word := _WORD_END.search(text, at, min(at + _SEARCH_WINDOW + 1, limit)):
            return word.end()
    return len(text) if len(text) <= limit else None


class _Vocabulary:
    def __init__(self, model: Model) -> None:
        from tokenizers import Regex, models, pre_tokenizers
        from tokenizers import Tokenizer as Encoder

        files = model.files
        keys = Keys(files, "tokenizer.ggml.")
        keys.expect("model", "gpt2")
        keys.expect("pre", *_SPLITS)
        tokens = list(keys.strings("tokens"))
        ids = {text: token for token, text in enumerate(tokens)}
        # The file's token types miss most special tokens. They are those that no merge produces.
        ordinary = np.zeros(len(tokens), bool)
        ordinary[[ids[symbol] for symbol in _BYTE_OF if symbol in ids]] = True
        merges = []
        for merge in keys.strings("merges"):
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                raise files.invalid(f"the merge {merge[:40]!r} is not in its vocabulary")
            ordinary[ids[left + right]] = True
            merges.append((tokens[ids[left]], tokens[ids[right]]))  # shared strings: less memory
        self.spellings = {int(token): tokens[token] for token in np.flatnonzero(~ordinary)}
        types = keys.integers("token_type") if "token_type" in keys else np.zeros(0)
        unused = set(np.flatnonzero(types == _UNUSED_TYPE).tolist())
        self.special_ids = {
            text: token for token, text in self.spellings.items() if text and token not in unused
        }
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.longest_special = max(map(len, self.special_ids), default=0)
        self.encoder: Any = Encoder(models.BPE(ids, merges, cache_capacity=0))
        splits = _SPLITS[keys.text("pre", _DEFAULT_PRE.get(model.architecture))]
        self.encoder.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits]
            + [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )

    def encode_chunks(self, text: str) -> Iterator[list[int]]:
        start = 0
        while start < len(text):
            if end := _word_end(text, start):
                yield self._encode(text[start:end], offsets=False).ids
                start = end
            else:
                ids, length = self._encode_start(text[start : start + _LONGEST_PIECE])
                yield ids
                start += length

    def _encode_start(self, piece: str) -> tuple[list[int], int]:
        """For a piece that stops in mid-word: the ids of its start, and that start's length.

        The tokens near its end could merge with what follows, so they are left to the next piece.
        """
        encoding = self._encode(piece, offsets=True)
        at = len(piece) - _OVERLAP
        word_start, _ = encoding.word_to_chars(encoding.char_to_word(at))
        count = encoding.char_to_token(word_start if word_start > _OVERLAP else at)
        # A token may begin inside a character. Such a token is no place to cut.
        while count and encoding.token_to_chars(count - 1)[1] > encoding.token_to_chars(count)[0]:
            count -= 1
        if not count:
            return encoding.ids, len(piece)
        return encoding.ids[:count], encoding.token_to_chars(count)[0]

    def _encode(self, piece: str, offsets: bool) -> Any:
        """Only the batch calls release the GIL. Unless told not to, they start lasting threads."""
        if os.environ.get("TOKENIZERS_PARALLELISM") != "false":
            return self.encoder.encode(piece)
        batch = self.encoder.encode_batch if offsets else self.encoder.encode_batch_fast
        return batch([piece])[0]

    def bytes_of(self, token: int) -> bytes:
        if token in self.spellings:
            return self.spellings[token].encode()
        symbols: str = self.encoder.id_to_token(token) or ""
        return symbols.translate(_BYTE_OF_SYMBOL).encode("latin-1", "replace")


class Tokenizer:
    """Text to token ids and back. Special tokens are those like `<｜User｜>` and `</think>`.

    The vocabulary is built on first use.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._built: _Vocabulary | None = None
        self._building = threading.Lock()
        wanted = model.files.metadata.get("tokenizer.ggml.add_bos_token") is True
        self.bos = _token_id(model, "bos") if wanted else None

    @property
    def _vocabulary(self) -> _Vocabulary:
        with self._building:
            self._built = self._built or _Vocabulary(self._model)
            return self._built

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of `text`, with no BOS. `special=False` treats special tokens as plain text."""
        return [token for chunk in self.encode_chunks(text, special=special) for token in chunk]

    def encode_chunks(self, text: str, *, special: bool) -> Iterator[list[int]]:
        """`encode` in chunks, for callers that stop at a limit."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be encoded, not {type(text).__name__}. Pass a str.")
        vocabulary = self._vocabulary
        text = well_formed(text)
        for i, part in enumerate(self.split(text) if special else [text]):
            if i % 2:
                yield [vocabulary.special_ids[part]]
            else:
                yield from vocabulary.encode_chunks(part)

    def split(self, text: str) -> list[str]:
        """Split `text`: plain text at the even indexes, and special tokens at the odd ones."""
        vocabulary = self._vocabulary
        parts = []
        done = 0
        for at in range(0, len(text), _SEARCH_WINDOW):
            end = at + _SEARCH_WINDOW
            window = max(at, done), end + vocabulary.longest_special
            for found in vocabulary.special_pattern.finditer(text, *window):
                if found.start() < end:  # a later one may be the start of a longer one
                    parts += [text[done : found.start()], found[0]]
                    done = found.end()
        return [*parts, text[done:]]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        size = self._model.vocab_size
        if not isinstance(token, int | np.integer) or not 0 <= token < size:
            raise InputError(f"{token!r} is not a token. Use ids from 0 to {size - 1}.")
        return self._vocabulary.bytes_of(int(token))

    def all_bytes(self) -> list[bytes]:
        """Every token's bytes, by id."""
        return list(map(self._vocabulary.bytes_of, range(self._model.vocab_size)))

    @property
    def special_tokens(self) -> list[int]:
        """The ids that no plain text encodes to."""
        return list(self._vocabulary.spellings)

    def special_token(self, spelling: str) -> int:
        """The id of a special token. Raises InputError if the vocabulary lacks it."""
        special_ids = self._vocabulary.special_ids
        if spelling not in special_ids:
            raise self._model.files.invalid(f"its vocabulary lacks the special token {spelling}")
        return special_ids[spelling]

    def stream(self) -> TextStream:
        return TextStream(self)


class TextStream:
    """Decodes a token at a time, holding back the first bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._tokenizer.bytes_of(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
