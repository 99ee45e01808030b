"""Runs DeepSeek-V4.1-Flash from disk, inside a memory budget."""

if __name__ != "dsv41_stream":  # a second copy would have its own classes and errors
    raise ImportError("This package is imported as `dsv41_stream`. Install it: pip install .")

from .api.async_engine import AsyncContext, AsyncEngine
from .api.context import Context
from .api.engine import Engine
from .api.prepared import Conversation, PreparedRequest, Tool
from .chat.events import Event, Finished, Reasoning, Text, TokenLogprobs, ToolCall, ToolCallDelta
from .chat.prompts import PromptTooLong
from .config import EngineConfig
from .errors import BudgetError, Cancelled, InputError, ReadError, StreamError, WakeError
from .expert_store.telemetry import Stats
from .grammar.errors import InvalidOutput
from .memory.plan import Plan
from .memory.requests import RequestLimits
from .sampling.params import Grammar, SamplingParams
from .vision.images import Image

__all__ = [
    "AsyncContext",
    "AsyncEngine",
    "BudgetError",
    "Cancelled",
    "Context",
    "Conversation",
    "Engine",
    "EngineConfig",
    "Event",
    "Finished",
    "Grammar",
    "Image",
    "InputError",
    "InvalidOutput",
    "Plan",
    "PreparedRequest",
    "PromptTooLong",
    "ReadError",
    "Reasoning",
    "RequestLimits",
    "SamplingParams",
    "Stats",
    "StreamError",
    "Text",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
    "ToolCallDelta",
    "WakeError",
]
