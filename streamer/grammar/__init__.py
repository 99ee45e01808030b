"""Constrained decoding: compiles schemas and grammars, and masks logits with llguidance."""
