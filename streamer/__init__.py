"""Runs DeepSeek-V4.1-Flash from disk, inside a memory budget."""

from dsv41_stream.expert_store.errors import (
    BudgetError,
    Cancelled,
    InputError,
    ReadError,
    StreamError,
)

from .context import Context
from .engine import Engine

__all__ = [
    "BudgetError",
    "Cancelled",
    "Context",
    "Engine",
    "InputError",
    "ReadError",
    "StreamError",
]
