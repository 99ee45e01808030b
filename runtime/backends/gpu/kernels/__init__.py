"""Triton kernels. `runtime/ops.py` says what each computes, and `lowering.py` launches them.

The last parameter, `C`, holds everything known at compile time: tiles, the operation's numbers,
and a `Shape` for each view. A view that is left out has no columns. Whatever varies with the wave
(row counts, `at`) is an ordinary argument, so one binary, and one order of sums, serves all waves.
"""
