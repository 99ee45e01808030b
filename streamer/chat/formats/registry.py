"""Which chat format an architecture has."""

from collections.abc import Callable

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

from .base import Format
from .deepseek import DeepseekFormat


def _granite(model: Model, tokenizer: Tokenizer) -> Format:
    from .granite import GraniteFormat  # only this one needs jinja

    return GraniteFormat(model, tokenizer)


FORMATS: dict[str, Callable[[Model, Tokenizer], Format]] = {
    "deepseek41": lambda model, tokenizer: DeepseekFormat(tokenizer, model.revision),
    "granitemoe": _granite,
}


def format_for(model: Model, tokenizer: Tokenizer) -> Format:
    if model.architecture not in FORMATS:
        raise InputError(
            f"There is no chat format for the architecture {model.architecture!r}. "
            "Write the prompt yourself, and give it to `feed` or `run --raw`."
        )
    return FORMATS[model.architecture](model, tokenizer)
