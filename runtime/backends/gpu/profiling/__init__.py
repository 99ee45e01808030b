"""Kernel times, measured and modelled, for `doctor` and the benchmarks."""
