"""The OpenAI- and Anthropic-compatible server, as an ASGI application.

A request goes through `app` (routes), `access` (who may call), `handler` (the queue and the body),
a module of `apis` (parsing, and the reply's shape) and `streaming` (running it and sending it).
The server uses only the engine's public API. Sockets and signals are in `tools/serve`.
"""

from .app import App, create_app
from .config import ServerConfig

__all__ = ["App", "ServerConfig", "create_app"]
