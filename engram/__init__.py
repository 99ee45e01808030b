"""Engram: tables of rows addressed by hashes of the last few tokens."""
