"""llguidance, inside limits: which tokens a grammar allows next. It is imported on first use.

A grammar here is the JSON text that llguidance reads. Its syntax is in that project's docs.
"""

from __future__ import annotations

import json
import re
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dsv41_stream.engram.tables import Floats
from dsv41_stream.errors import InputError
from dsv41_stream.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

T = TypeVar("T")

# These bound the memory and the time that one grammar takes. The plan has room for them.
_LIMITS: dict[str, Any] = {
    "max_grammar_size": 50_000,
    "initial_lexer_fuel": 200_000,
    "max_lexer_states": 16_000,
    "max_items_in_row": 10_000,
    "precompute_large_lexemes": False,
    "verbose_errors": False,
}
# Tokens that match one of these are allowed together. llguidance's own four take 22 MiB more.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}', r'[^"\\\x00-\x1F\x7F]+']
_OVER_A_LIMIT = re.compile("too (large|big|deep)|stack level|fuel")
_compiling = threading.Lock()  # the plan has room for one caller's compilation at a time

# What each of the 256 values of a mask's byte adds to its 8 tokens' logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_BIAS_OF_BYTE = np.where(_BITS, 0, -np.inf).astype(np.float32)  # [256, 8]


class BadGrammar(InputError):
    """llguidance cannot compile it, though it is within the limits."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The grammar or schema cannot be used: {reason}. Correct it.")
        self.reason = reason


def too_complex(reason: str) -> InputError:
    return InputError(f"The grammar or schema is too complex: {reason}. Give a simpler one.")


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


def literal(text: str) -> str:
    """`text` as a string in Lark."""
    return json.dumps(text)


def regex(pattern: str) -> str:
    """`pattern` as a regex in Lark. As in JSON Schema, \\d and \\w are ASCII."""
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def check(grammar: str) -> list[str]:
    """Compiles it, and returns the warnings."""
    import llguidance

    limits = llguidance.LLParserLimits(**_LIMITS)
    with _compiling:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            grammar, limits=limits
        )
    if failed:
        raise _compile_error(messages[0])
    return messages


class _TokenTable:
    """What `llguidance.TokenizerWrapper` reads. A marker is special, so no text matches it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_id: int) -> None:
        self.eos_token_id = eos_token_id
        self.tokens = tokenizer.all_bytes()
        self.special_token_ids = tokenizer.special_tokens
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(), markers=False)


class MaskVocabulary:
    """llguidance's trie of the tokens, built on first use."""

    def __init__(self, tokenizer: Tokenizer, ends: frozenset[int]) -> None:
        self.ends = ends
        self._tokenizer = tokenizer
        self._trie: llguidance.LLTokenizer | None = None
        self._building = threading.Lock()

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
                table.tokens.clear()  # the trie has its own copy
            return self._trie


class Matcher:
    """Follows one text through a grammar."""

    def __init__(self, vocabulary: MaskVocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._consumed = array("i")
        self._matcher = self._compile()

    def mask(self, logits: Floats) -> Floats:
        """Sets the logits of the forbidden tokens to -inf. `logits` is [vocab]."""
        bitmask = self._run(lambda: self._matcher.compute_bitmask())
        allowed = np.frombuffer(bitmask, np.uint8)  # [vocab / 8]
        logits += _BIAS_OF_BYTE.take(allowed, axis=0).ravel()[: len(logits)]
        return logits

    def consume(self, tokens: Sequence[int]) -> None:
        self._run(lambda: self._matcher.consume_tokens(list(tokens)))
        self._consumed.extend(tokens)

    def num_allowed(self, tokens: Sequence[int]) -> int:
        return self._run(lambda: self._matcher.validate_tokens(list(tokens)))

    def _compile(self) -> llguidance.LLMatcher:
        import llguidance

        limits = llguidance.LLParserLimits(**_LIMITS)
        trie = self._vocabulary.trie()
        matcher = llguidance.LLMatcher(trie, self._grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _compile_error(matcher.get_error())
        return matcher

    def _run(self, step: Callable[[], T]) -> T:
        result = step()
        if "too many states" in self._matcher.get_error():
            # Most of the lexer's states are for tokens that were not drawn, so start afresh.
            self._matcher = self._compile()
            self._matcher.consume_tokens(self._consumed.tolist())
            result = step()
        if self._matcher.is_error():
            reason = _first_line(self._matcher.get_error())
            raise InputError(
                f"The answer cannot go on under its grammar or schema: {reason}. "
                "Give a simpler one."
            )
        return result


def can_start_with(vocabulary: MaskVocabulary, grammar: str, tokens: Sequence[int]) -> bool:
    """Also compiles the grammar, so that a bad one is refused before any work is done."""
    with _compiling:
        return Matcher(vocabulary, grammar).num_allowed(tokens) == len(tokens)
