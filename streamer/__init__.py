"""Runs DeepSeek-V4.1-Flash from disk, inside a memory budget."""
