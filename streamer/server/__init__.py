"""The OpenAI- and Anthropic-compatible server, as an ASGI application.

A request goes through `guard` (who may call, and the log), `app` (routes), `handler` (the queue and
the body), a module of `apis` (parsing, and the reply's shape) and `streaming` (running it and
sending it). `loading` stands in for `app` until there is an engine.
The server uses only the engine's public API. Sockets and signals are in `tools/serve`.
"""

from .app import App, create_app
from .config import ServerConfig

__all__ = ["App", "ServerConfig", "create_app"]
