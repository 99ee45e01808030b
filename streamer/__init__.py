"""Runs DeepSeek-V4.1-Flash from disk, inside a memory budget."""

if __name__ != "dsv41_stream":  # a second copy would have its own classes and errors
    raise ImportError("This package is imported as `dsv41_stream`. Install it: pip install .")

from .api.async_engine import AsyncContext, AsyncEngine
from .api.context import Context
from .api.engine import Engine
from .chat.events import Finished, Reasoning, Text, TokenLogprobs, ToolCall
from .errors import BudgetError, Cancelled, InputError, ReadError, StreamError
from .grammar.errors import InvalidOutput
from .vision.images import Image

__all__ = [
    "AsyncContext",
    "AsyncEngine",
    "BudgetError",
    "Cancelled",
    "Context",
    "Engine",
    "Finished",
    "Image",
    "InputError",
    "InvalidOutput",
    "ReadError",
    "Reasoning",
    "StreamError",
    "Text",
    "TokenLogprobs",
    "ToolCall",
]
