"""A context's attention state: in memory, at checkpoints and in files."""
