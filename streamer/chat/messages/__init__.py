"""The requests of three APIs, checked and read into the one conversation that a format renders."""

from .chat_completions import read_chat
from .checks import Json
from .conversation import Request, with_messages
from .images import ImageSet
from .thinking import EFFORTS

__all__ = ["EFFORTS", "ImageSet", "Json", "Request", "read_chat", "with_messages"]
