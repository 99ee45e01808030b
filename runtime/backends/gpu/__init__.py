"""The `triton` backend. Importing `offer` costs nothing; the other modules import Triton."""
