"""Messages to prompts, and generated tokens to events. It never imports the engine."""
