"""Image input: decoding files, caching their embeddings, and their positions in a prompt."""
