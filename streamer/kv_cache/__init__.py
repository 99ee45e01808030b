"""A context's KV cache: in memory, at checkpoints and in files."""
