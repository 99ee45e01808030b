"""Vector instructions for each weight in the published model's decode matmuls, by row count.

They are counted in the assembly for gfx1151, which needs no GPU. A matmul keeps up with the
memory bus while it stays under its limit. For experts, the rows are those that share one expert.

python benchmarks/kernel_instructions.py [--dense file q6_k q5_k] [--profile v4-pro]
"""

import argparse
import sys

from dsv41_stream.runtime.backends.gpu.profiling.inspection import inspect, instructions_per_weight
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.graph.views import DType, Space, View, row_bytes
from dsv41_stream.tools.synth.published_geometry import workload

TARGET = Target.named("gfx1151")
DENSE = {"file": DType.Q8_0, "q6_k": DType.Q6_K, "q5_k": DType.Q5_K}
ROWS = (1, 2, 4, 8, 16)
PROMISED_ROWS = 8


def with_dense_type(op, dtype):
    changes = {
        name: view._replace(dtype=dtype, stride=row_bytes(dtype, view.cols))
        for name, view in op._asdict().items()
        if isinstance(view, View) and view.space is Space.DENSE and view.dtype is DType.Q8_0
    }
    return op._replace(**changes)


def quantized_matmuls(formats, profile):
    """By name, and so one for each type and shape."""
    load = workload(profile, decoding=[True])
    programs = [
        program._replace(ops=[with_dense_type(op, DENSE[dense]) for op in program.ops])
        for dense in formats
        for program in load.programs
    ]
    return {
        variant.name: variant
        for variant in load._replace(programs=programs).variants(TARGET)
        if variant.kernel.__name__ == "gemv" and dict(variant.constants)["weight"].parts
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dense", nargs="+", choices=DENSE, default=list(DENSE))
    parser.add_argument("--profile", default="full", help="of synth, whose geometry is compiled")
    args = parser.parse_args()
    matmuls = quantized_matmuls(args.dense, args.profile)
    print(f"{'rows':>40}{''.join(f'{rows:7}' for rows in ROWS)}  limit  registers")
    too_slow = []
    for name, variant in matmuls.items():
        entry = inspect(TARGET, variant)
        limit = entry["per_weight_limit"]
        counts = "".join(f"{instructions_per_weight(entry, rows):7.2f}" for rows in ROWS)
        print(f"{name:40}{counts}{limit:7.1f}{entry['vgprs']:11}", flush=True)
        if instructions_per_weight(entry, PROMISED_ROWS) >= limit or entry["spills"]:
            too_slow.append(name)
    if too_slow:
        sys.exit(f"Spilling, or over the limit at {PROMISED_ROWS} rows: {', '.join(too_slow)}")


if __name__ == "__main__":
    main()
