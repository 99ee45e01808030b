"""The C extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "dsv41_stream.runtime.backends._kernels",
            sources=sorted(glob("runtime/backends/csrc/*.c")),
            depends=sorted(glob("runtime/backends/csrc/*.h")),
            # No contraction: a fused multiply-add appears only where the source asks for one, so
            # two copies of a loop cannot round differently.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"],
            libraries=["m", "pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler the package still runs, on `reference`
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
