"""The `triton` backend. `discovery` and `spec` are cheap to import; the others import Triton."""
