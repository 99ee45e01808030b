"""The former name of `discovery`."""

from .discovery import find, interpreting

__all__ = ["find", "interpreting"]
