"""llguidance, inside limits: which tokens a grammar allows next. It is imported on first use.

A grammar here is the JSON text that llguidance reads. Its syntax is in that project's docs.
"""

from __future__ import annotations

import functools
import json
import re
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dsv41_stream.common.types import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.memory.grammars import history_bytes
from dsv41_stream.tokenizer import Tokenizer

from .errors import BadGrammar, too_complex

if TYPE_CHECKING:
    import llguidance

T = TypeVar("T")

# These bound the memory and the time that one grammar takes. The plan has room for them.
_LIMITS: dict[str, Any] = {
    "max_grammar_size": 50_000,
    "initial_lexer_fuel": 200_000,
    "max_lexer_states": 16_000,
    "precompute_large_lexemes": False,
    "verbose_errors": False,
}
# The parser keeps a row of items for every lexeme that it has read. These are their sizes.
_ITEM_BYTES = 16
_ROW_BYTES = 192
_TEXT_BYTES = 32  # for each byte of the answer
_ROW_WIDTHS = (64, 256, 1024, 4096, 10_000)  # limits on a row's items, tried in turn
_FULL = 0.8  # of the limit. Any closer, and the size would be measured at every few tokens
_REPLAY_TOKENS = 4096
# Tokens that match one of these are allowed together. llguidance's own four take 22 MiB more.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
_OVER_A_LIMIT = re.compile("too (large|big|deep)|stack level|fuel")
compiling = threading.RLock()  # the plan has room for one caller's compilation at a time

# What each of the 256 values of a mask's byte adds to its 8 tokens' logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIAS_OF_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)  # [256, 8]


def _first_line(message: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", message).partition("\n")[0][:200]


def _compile_error(message: str) -> InputError:
    reason = _first_line(message)
    return too_complex(reason) if _OVER_A_LIMIT.search(reason) else BadGrammar(reason)


def lark_grammar(rules: str, **named: str) -> str:
    """`rules` is Lark text, which can refer to each of the named Lark texts as `@name`."""
    others = [{"name": name, "lark_grammar": text} for name, text in named.items()]
    # Forcing would allow only one way to cut fixed text into tokens, which may be a banned one.
    main = {"lark_grammar": f'{rules}\n%llguidance {{"no_forcing": true}}'}
    return json.dumps({"grammars": [main, *others]}, ensure_ascii=False)


def regex(pattern: str) -> str:
    """`pattern` as a regex in Lark. As in JSON Schema, \\d and \\w are ASCII."""
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def compile_problem(grammar: str) -> str | None:
    """Why it does not compile, if it does not."""
    import llguidance

    limits = llguidance.LLParserLimits(**_LIMITS)
    with compiling:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            grammar, limits=limits
        )
    return _first_line(messages[0]) if failed else None


class _TokenTable:
    """What `llguidance.TokenizerWrapper` reads. A marker is special, so no text matches it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self.tokens = tokenizer.all_bytes()
        self.special_token_ids = tokenizer.special_tokens
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), special=False)


class MaskVocabulary:
    """llguidance's trie of the tokens, built on first use."""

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
    """Follows one text through a grammar, in the memory that the plan has for it.

    llguidance limits the width of a row, but neither limits nor reports the sum of the rows. So
    each byte is charged for a row of the greatest width. When the charges reach the limit, the true
    size is measured, and takes their place.
    """

    def __init__(self, vocabulary: MaskVocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._consumed = array("i")  # single bytes, since a row's width is checked between tokens
        self._num_tokens = 0
        self._widths = list(_ROW_WIDTHS)  # the first is in force
        self._charged = 0  # bytes of memory
        self._running: llguidance.LLMatcher | None = self._compile()

    def mask(self, logits: Floats) -> Floats:
        """Sets the logits of the forbidden tokens to -inf. `logits` is [vocab]."""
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
            self._charged += len(pieces) * (widest_row + _TEXT_BYTES)
            if self._charged > history_bytes(self._num_tokens):
                self._measure()

    def num_allowed(self, tokens: Sequence[int]) -> int:
        return self._run(lambda: self._matcher.validate_tokens(list(tokens)))

    def release(self) -> None:
        """Frees the parser. The next use makes a new one, which reads the text again."""
        self._running = None

    @property
    def _matcher(self) -> llguidance.LLMatcher:
        return self._running or self._restart()

    def _consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)

    def _compile(self, verbose: bool = False) -> llguidance.LLMatcher:
        import llguidance

        settings: dict[str, Any] = _LIMITS | {
            "max_items_in_row": self._widths[0],
            "verbose_errors": verbose,
        }
        limits = llguidance.LLParserLimits(**settings)
        trie = self._vocabulary.trie()
        matcher = llguidance.LLMatcher(trie, self._grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _compile_error(matcher.get_error())
        return matcher

    def _restart(self, verbose: bool = False) -> llguidance.LLMatcher:
        self.release()  # first, so that two never hold memory at once
        self._running = self._compile(verbose)
        for start in range(0, len(self._consumed), _REPLAY_TOKENS):
            self._running.consume_tokens(self._consumed[start : start + _REPLAY_TOKENS].tolist())
        return self._running

    def _measure(self) -> None:
        """llguidance gives its counts only in an error, and they include the work of every mask.

        So a parser that has made no mask reads the text, and is then given a token out of range.
        """
        self._restart(verbose=True)
        self._consume([self._vocabulary.trie().vocab_size])
        report = self._matcher.get_error().partition("</state>")[0].rpartition("Parser: {")[2]
        counts = {name: int(count) for name, count in re.findall(r'"(\w+)": (\d+)', report)}
        self._charged = counts["all_items"] * _ITEM_BYTES + counts["rows"] * _ROW_BYTES
        self._charged += len(self._consumed) * _TEXT_BYTES
        if self._charged > _FULL * history_bytes(self._num_tokens):
            raise _cannot_go_on(
                f"after {self._num_tokens:,} tokens, following it takes all of its memory"
            )
        self._restart()

    def _run(self, step: Callable[[], T]) -> T:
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
            raise _cannot_go_on(_first_line(self._matcher.get_error()))
        return result


def _cannot_go_on(reason: str) -> InputError:
    return InputError(
        f"The answer cannot go on under its grammar or schema: {reason}. Give a simpler one."
    )


def can_start_with(vocabulary: MaskVocabulary, grammar: str, tokens: Sequence[int]) -> bool:
    """Also compiles the grammar, so that a bad one is refused before any work is done."""
    with compiling:
        return Matcher(vocabulary, grammar).num_allowed(tokens) == len(tokens)
