"""The OpenAI- and Anthropic-compatible HTTP server, as an ASGI application."""
