"""Each decode kernel's time at the published shapes, beside the GPU's measured bandwidth.

python benchmarks/gpu_decode.py [gemv_lanes=64 gemv_depth=8 ...]
"""

import sys

from dsv41_stream import StreamError
from dsv41_stream.runtime.backends.gpu import discovery
from dsv41_stream.tools.synth.published_geometry import workload


def main() -> None:
    if discovery.interpreting():
        sys.exit("This times a real GPU. Unset TRITON_INTERPRET.")
    found = discovery.find()
    from dsv41_stream.runtime.backends.gpu.profiling import timing

    changes = {name: int(size) for name, size in (word.split("=") for word in sys.argv[1:])}
    target = found.target._replace(tiles=found.target.tiles._replace(**changes))
    with timing.open_bench(found, workload(decoding=[True], rows=1)) as bench:
        limit, timings = bench.read_speed(), bench.timings(target)
    print(f"{found.name} reads {limit / 1e9:.0f} GB/s. {target.tiles}")
    for variant, taken in timings.items():
        share = f"{taken.weight_bytes / taken.seconds / limit:5.0%}" if taken.weight_bytes else ""
        print(f"{variant.name:48}{taken.uses:4} x{taken.seconds * 1e6:8.1f} us{share}")
    print(f"Kernels alone: {1 / timing.total(timings):.1f} tokens/s")


if __name__ == "__main__":
    try:
        main()
    except StreamError as error:
        sys.exit(str(error))
