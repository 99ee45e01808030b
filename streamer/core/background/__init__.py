"""Helper threads for work that may hang, so that the engine thread never does."""
