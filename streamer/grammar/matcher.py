"""Computes the mask of the tokens that a grammar allows next, with llguidance."""

from __future__ import annotations

import functools
import re
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.memory.grammars import history_bytes
from dsv41_stream.tokenizer import Tokenizer

from .errors import BadGrammar, too_complex
from .guidance import compile_lock, error_summary, parser_limits

if TYPE_CHECKING:
    import llguidance

T = TypeVar("T")

# The Earley parser keeps a row of items for every lexeme so far. These are their sizes.
_ITEM_BYTES = 16
_ROW_BYTES = 192
_TEXT_BYTES = 32  # for each byte of the answer
_ROW_WIDTHS = (64, 256, 1024, 4096, 10_000)  # limits on a row's items, tried in turn
_FULL = 0.8  # of the memory limit. Any closer, and the size would be measured at every few tokens
_REPLAY_TOKENS = 4096
# llguidance precomputes a mask for each of these regexes. Its default four take 22 MiB more.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
_OVER_A_LIMIT = re.compile("too (large|big|deep)|stack level|fuel")

# What each of the 256 values of a mask's byte adds to its 8 tokens' logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIAS_OF_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)  # [256, 8]


class _TokenTable:
    """The tokenizer as `llguidance.TokenizerWrapper` wants it. No text matches a special token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self.tokens = tokenizer.all_bytes()
        self.special_token_ids = tokenizer.special_tokens
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), special=False)


class MaskVocabulary:
    """llguidance's trie of the tokens, built on first use. `ends` are the end-of-sequence ids."""

    def __init__(self, tokenizer: Tokenizer, ends: frozenset[int]) -> None:
        self.ends = ends
        self._tokenizer = tokenizer
        self._trie: llguidance.LLTokenizer | None = None
        self._byte_tokens: dict[int, int] = {}
        self._special: frozenset[int] = frozenset()
        self._building = threading.Lock()

    def as_single_bytes(self, token: int) -> list[int]:
        """The tokens that spell `token` a byte at a time, or itself if there are none."""
        text = self._tokenizer.bytes_of(token)
        if token in self._special or not all(byte in self._byte_tokens for byte in text):
            return [token]
        return [self._byte_tokens[byte] for byte in text]

    def trie(self) -> llguidance.LLTokenizer:
        import llguidance

        if not self.ends:
            raise InputError("This model names no end token, so its output cannot be enforced.")
        with self._building:
            if self._trie is None:
                table = _TokenTable(self._tokenizer, min(self.ends))
                wrapper = llguidance.TokenizerWrapper(table)
                self._trie = llguidance.LLTokenizer(
                    wrapper, eos_token=sorted(self.ends), slices=_SLICES
                )
                self._special = frozenset(table.special_token_ids)
                self._byte_tokens = {
                    text[0]: token
                    for token, text in enumerate(table.tokens)
                    if len(text) == 1 and token not in self._special
                }
                table.tokens.clear()  # the trie has its own copy
            return self._trie


class Matcher:
    """The state of one answer in one grammar, kept inside the memory that the plan gives it.

    llguidance limits the items in one Earley row, but neither limits nor reports the total. So we
    keep an upper bound, as if every byte added a full row. When that bound reaches the memory
    limit, the true size is measured and replaces it.
    """

    def __init__(self, vocabulary: MaskVocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._consumed = array("i")  # single bytes, since a row's width is checked between tokens
        self._num_tokens = 0
        self._widths = list(_ROW_WIDTHS)  # the first is in force
        self._size_bound = 0  # an upper bound on the parser's memory
        self._llmatcher: llguidance.LLMatcher | None = self._compile()

    def mask(self, logits: Floats) -> Floats:
        """Set the logits of the forbidden tokens to -inf. `logits` is [vocab]."""
        bitmask = self._run(lambda: self._matcher.compute_bitmask())
        allowed = np.frombuffer(bitmask, np.uint8)  # [vocab / 8]
        logits += _BIAS_OF_BYTE.take(allowed, axis=0).ravel()[: len(logits)]
        return logits

    def consume(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            pieces = self._vocabulary.as_single_bytes(token)
            if len(pieces) > 1 and self.num_allowed(pieces) < len(pieces):
                pieces = [token]  # the grammar names it by its id
            self._run(functools.partial(self._consume, pieces))
            self._consumed.extend(pieces)
            self._num_tokens += 1
            widest_row = _ROW_BYTES + self._widths[0] * _ITEM_BYTES
            self._size_bound += len(pieces) * (widest_row + _TEXT_BYTES)
            if self._size_bound > history_bytes(self._num_tokens):
                self._measure()

    def num_allowed(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could come next, in order. It consumes none."""
        return self._run(lambda: self._matcher.validate_tokens(list(tokens)))

    def release(self) -> None:
        """Free the parser. The next use builds a new one, and replays the tokens."""
        self._llmatcher = None

    @property
    def _matcher(self) -> llguidance.LLMatcher:
        return self._llmatcher or self._restart()

    def _consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def _compile(self, verbose: bool = False) -> llguidance.LLMatcher:
        import llguidance

        limits = parser_limits(max_items_in_row=self._widths[0], verbose_errors=verbose)
        trie = self._vocabulary.trie()
        matcher = llguidance.LLMatcher(trie, self._grammar, log_level=0, limits=limits)
        if matcher.is_error():
            reason = error_summary(matcher.get_error())
            raise too_complex(reason) if _OVER_A_LIMIT.search(reason) else BadGrammar(reason)
        return matcher

    def _restart(self, verbose: bool = False) -> llguidance.LLMatcher:
        self.release()  # first, so that two never hold memory at once
        self._llmatcher = self._compile(verbose)
        for start in range(0, len(self._consumed), _REPLAY_TOKENS):
            self._llmatcher.consume_tokens(self._consumed[start : start + _REPLAY_TOKENS].tolist())
        return self._llmatcher

    def _measure(self) -> None:
        """Replace the upper bound by the true size. Raises InputError if that is too large.

        llguidance reports its counts only in an error, and they include the work of every mask.
        So a fresh parser replays the tokens, and is then given an id that is out of range.
        """
        self._restart(verbose=True)
        self._consume([self._vocabulary.trie().vocab_size])
        report = self._matcher.get_error().partition("</state>")[0].rpartition("Parser: {")[2]
        counts = {name: int(count) for name, count in re.findall(r'"(\w+)": (\d+)', report)}
        self._size_bound = counts["all_items"] * _ITEM_BYTES + counts["rows"] * _ROW_BYTES
        self._size_bound += len(self._consumed) * _TEXT_BYTES
        if self._size_bound > _FULL * history_bytes(self._num_tokens):
            raise _cannot_continue(
                f"after {self._num_tokens:,} tokens, its parser takes all of its memory"
            )
        self._restart()

    def _run(self, step: Callable[[], T]) -> T:
        """Run `step`, again on a fresh parser if it passes a limit that a restart lifts."""
        result = step()
        if "too many states" in self._matcher.get_error():
            # Most of the lexer's states are for tokens that were not drawn, so start afresh.
            self._restart()
            result = step()
        while "Current row has" in self._matcher.get_error() and len(self._widths) > 1:
            del self._widths[0]
            self._restart()
            result = step()
        if self._matcher.is_error():
            raise _cannot_continue(error_summary(self._matcher.get_error()))
        return result


def _cannot_continue(reason: str) -> InputError:
    return InputError(
        f"The answer cannot continue under its grammar or schema: {reason}. Give a simpler one."
    )


def can_start_with(vocabulary: MaskVocabulary, grammar: str, tokens: Sequence[int]) -> bool:
    """Whether an answer may start with `tokens`. Raises InputError if the grammar is bad."""
    with compile_lock:
        return Matcher(vocabulary, grammar).num_allowed(tokens) == len(tokens)
