"""Byte ranges on disk, leased into bounded caches. Knows nothing about models."""
