"""Reads a GGUF model's header and shards, and checks its tensors."""
