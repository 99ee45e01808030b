"""From a GGUF file to logits: validation, the forward passes, state and backends."""
