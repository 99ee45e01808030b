"""The C extensions. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def extension(name: str, folder: str) -> Extension:
    return Extension(
        f"dsv41_stream.{name}",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        # No contraction: a fused multiply-add appears only where the source asks for one, so
        # two copies of a loop cannot round differently.
        extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"],
        libraries=["m", "pthread"],
        py_limited_api=True,
        optional=True,  # without a compiler the package still runs, on `reference`
    )


setup(
    ext_modules=[
        extension("runtime.backends._kernels", "runtime/backends/csrc"),
        extension("expert_store._store", "expert_store/csrc"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
