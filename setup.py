"""The C extensions. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

NO_COMPILER = (
    "dsv41-stream needs a C compiler and Python's headers. Install them, then install again. "
    "Debian and Ubuntu: apt install build-essential python3-dev. "
    "Fedora: dnf install gcc python3-devel."
)

# The kernels need -O3, and the -O2 that environments put in CFLAGS must not replace it. A lower
# level there is meant: it asks for a quick build.
QUICK = [flag for flag in os.environ.get("CFLAGS", "").split() if flag in ("-O0", "-O1", "-Og")]
LEVEL = QUICK[-1] if QUICK else "-O3"


def extension(name: str, folder: str) -> Extension:
    return Extension(
        f"dsv41_stream.{name}",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        # No contraction: a fused multiply-add appears only where the source asks for one, so
        # two copies of a loop cannot round differently.
        extra_compile_args=[LEVEL, "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"],
        libraries=["m", "pthread"],
        py_limited_api=True,
    )


class ParallelBuild(build_ext):
    """setuptools compiles the files of one extension one after another."""

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_together(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = [pool.submit(compile_in_turn, [source], **options) for source in sources]
            return [path for job in jobs for path in job.result()]

        self.compiler.compile = compile_together
        try:
            super().build_extensions()
        except (CCompilerError, ExecError) as error:
            raise SystemExit(f"{error}\n{NO_COMPILER}") from error


setup(
    ext_modules=[
        extension("runtime.backends._kernels", "runtime/backends/csrc"),
        extension("expert_store._store", "expert_store/csrc"),
        extension("sampling._sampling", "streamer/sampling/csrc"),
    ],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
