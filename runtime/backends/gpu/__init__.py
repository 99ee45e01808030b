"""The `triton` backend: the whole forward pass in Triton kernels, on ROCm or CUDA.

spec.py, discovery.py   find the GPU, and describe the backend to the memory planner
backend.py              the `Backend` that the model runner calls
lowering/               turns operations into kernel launches (`launch.py`), by `targets.py`'s tiles
kernels/                the Triton source
device/                 runs launches: HIP or CUDA calls, graphs, copies and pinned memory
workload.py             lists every binary that a model needs
selfcheck/              tests those binaries on the user's GPU before they are used
profiling/              measured and modelled kernel times, for `doctor` and the benchmarks
"""
