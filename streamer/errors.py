"""The errors of every layer of the package."""


class StreamError(Exception):
    """Base of every error that a caller can cause or meet."""


class InputError(StreamError, ValueError):
    """A request, option or file that cannot be used. Nothing was changed."""


class BudgetError(InputError):
    """The memory budget cannot hold the model."""


class ReadError(StreamError):
    """The model file could not be read while running."""


class DeviceError(StreamError):
    """The GPU failed. What it holds can no longer be trusted, so the engine stops."""


class WakeError(StreamError):
    """A sleeping engine could not take its memory again. It stays asleep, and can try again."""


class Cancelled(StreamError):
    """The caller's `cancel` stopped a step."""
