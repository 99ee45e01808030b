"""One module for each API: it parses a request, and turns the engine's events into a reply."""
