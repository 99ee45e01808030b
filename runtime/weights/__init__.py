"""Loads a model's weights: dense ones into memory, experts and table rows into caches."""
