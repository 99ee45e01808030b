"""What every call of llguidance shares: its limits, and the form of its input.

llguidance is imported on first use. Its Lark syntax is described in that project's docs/syntax.md.
"""

from __future__ import annotations

import json
import re
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import llguidance

# These bound one grammar's memory and time, so that it fits the room that the plan gives it.
_LIMITS: dict[str, Any] = {
    "max_grammar_size": 50_000,
    "initial_lexer_fuel": 200_000,
    "max_lexer_states": 16_000,
    "precompute_large_lexemes": False,
    "verbose_errors": False,
}
compile_lock = threading.RLock()  # the plan has room for one compilation at a time


def parser_limits(**overrides: Any) -> llguidance.LLParserLimits:
    import llguidance

    return llguidance.LLParserLimits(**_LIMITS | overrides)


def lark_grammar(rules: str, **named: str) -> str:
    """The JSON text that llguidance compiles. `rules` is Lark, and may use `named` as `@name`."""
    others = [{"name": name, "lark_grammar": text} for name, text in named.items()]
    # Forcing would allow only one tokenization of fixed text, and `logit_bias` may ban that one.
    main = {"lark_grammar": f'{rules}\n%llguidance {{"no_forcing": true}}'}
    return json.dumps({"grammars": [main, *others]}, ensure_ascii=False)


def lark_regex(pattern: str) -> str:
    """`pattern` as a regex in Lark. As in JSON Schema, \\d and \\w are ASCII."""
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def compile_error(grammar: str) -> str | None:
    """Why `grammar` does not compile, or None if it does."""
    import llguidance

    with compile_lock:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(
            grammar, limits=parser_limits()
        )
    return error_summary(messages[0]) if failed else None


def error_summary(message: str) -> str:
    """The first line of an llguidance error, without its position in the generated Lark."""
    return re.sub(r"^at \d+\(\d+\): ", "", message).partition("\n")[0][:200]
