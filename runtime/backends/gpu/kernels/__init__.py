"""Triton kernels. `runtime/graph/ops.py` says what each computes, and `lowering/` launches them.

A "program" is Triton's word for a workgroup. The last parameter of every kernel, `C`, holds all
that is known at compile time: tile sizes, the operation's constants, and a `Shape` for each buffer.
An optional buffer that is absent has `cols == 0`. Whatever varies with the batch (row counts, `at`)
is an ordinary argument, so one binary, with one order of summation, serves every batch size.
"""
