"""Parses the messages and tools of three APIs into one `Request`, which a format renders."""

from .anthropic import read_messages
from .chat_completions import read_chat
from .conversation import Request, with_messages
from .images import ImageSet
from .responses import read_responses

READERS = {"chat": read_chat, "messages": read_messages, "responses": read_responses}

__all__ = ["READERS", "ImageSet", "Request", "read_chat", "with_messages"]
