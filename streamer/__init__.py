"""Runs DeepSeek-V4.1-Flash from disk, inside a memory budget."""

from dsv41_stream.expert_store.errors import (
    BudgetError,
    Cancelled,
    InputError,
    ReadError,
    StreamError,
)

from .chat import Finished, Reasoning, Text, ToolCall
from .context import Context
from .engine import Engine

__all__ = [
    "BudgetError",
    "Cancelled",
    "Context",
    "Engine",
    "Finished",
    "InputError",
    "ReadError",
    "Reasoning",
    "StreamError",
    "Text",
    "ToolCall",
]
