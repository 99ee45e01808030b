"""Runs a forward pass on a backend, and feeds it experts and table rows from the store."""
