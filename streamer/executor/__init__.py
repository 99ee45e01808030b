"""Where batches run. The engine above it deals in ids, and holds no device memory."""

from .base import Executor

__all__ = ["Executor"]
