"""The chat format of each architecture. A new one is a subclass of `Format`, and a line here."""

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.models.base import Model
from dsv41_stream.tokenizer import Tokenizer

from .base import Format
from .deepseek import V4Format, V41Format
from .granite import GraniteFormat

FORMATS: dict[str, type[Format]] = {  # by `general.architecture`
    "deepseek41": V41Format,
    "deepseek4": V4Format,
    "granitemoe": GraniteFormat,
}


def format_for(model: Model, tokenizer: Tokenizer) -> Format:
    if model.architecture not in FORMATS:
        raise InputError(
            f"There is no chat format for the architecture {model.architecture!r}. "
            "Write the prompt yourself, and give it to `feed` or `run --raw`."
        )
    return FORMATS[model.architecture](model, tokenizer)
