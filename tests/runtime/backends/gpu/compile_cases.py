"""Compiles the self-check's kernels for a target: one that fails would turn the backend off."""

import sys

from dsv41_stream.runtime.backends.gpu.cases import CASES
from dsv41_stream.runtime.backends.gpu.launch import compile_for, reading
from dsv41_stream.runtime.backends.gpu.targets import Target
from dsv41_stream.runtime.backends.gpu.timing import Workload

target = Target.named(sys.argv[1])
plain = target._replace(intrinsics=False)
compile_for(target, reading(0, 0, 1 << 20)[0].variant)
for name, case in reversed(CASES.items()):
    trial = case()
    for own in (target, plain) if name in ("gemv IQ2_XXS", "gemm Q8_0") else (target,):
        for variant in Workload([(trial.ops, trial.decoding)], 0, 0).variants(own):
            print(variant.name, compile_for(own, variant).metadata.shared, flush=True)
