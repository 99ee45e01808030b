"""DeepSeek-V4, Flash and Pro, as its differences from V4.1."""
