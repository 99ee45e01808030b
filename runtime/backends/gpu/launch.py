"""A kernel launch as plain data, and how to compile or interpret one.

Launches bypass Triton's JIT, which would pick a binary by the values of the arguments. So the
binary that `doctor --target` inspects is the one that runs, whatever the number of rows.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .kernels.probe import read_words
from .kernels.selection import simple_top_k, top_k
from .targets import Asm, Target


class Shape(NamedTuple):
    """What a kernel knows of a view. Matrices and caches count bytes; others count elements."""

    cols: int
    stride: int
    dtype: str = ""
    alignment: int = 1
    ratio: int = 1  # caches
    in_state: bool = False
    fp8_cols: int = 0  # of an FP8_ROPE cache
    rows: int = 0  # matrices
    parts: int = 0  # of 16 weights in a block; 0 for floats
    run: int = 1  # parts that a thread of `gemv` takes at once
    block_bytes: int = 0
    has_low: bool = False
    whole_words: bool = False  # 32-bit loads work anywhere in a block
    codebook: int = 0


class Argument(NamedTuple):
    type: str
    value: int
    shape: Shape | None = None


class Variant(NamedTuple):
    """A kernel with all its compile-time choices. Each variant is one binary."""

    kernel: Any
    types: tuple[str, ...]
    aligned: tuple[int, ...]  # the arguments that are multiples of 16
    constants: tuple[tuple[str, object], ...]
    warps: int
    stages: int

    @property
    def name(self) -> str:
        """Such as `gemv Q8_0 5120x8192`."""
        words = [self.kernel.__name__]
        for _, shape in self.constants:
            if isinstance(shape, Shape) and shape.dtype and shape.cols:
                size = f" {shape.rows}x{shape.cols}" if shape.rows else f" {shape.cols}"
                words.append(shape.dtype + size)
        given = {name for name, shape in self.constants if getattr(shape, "cols", 0)}
        if given & {"offsets", "routes"}:
            words.append("routed")
        return " ".join(dict.fromkeys(words))

    @property
    def key(self) -> str:
        """Names the binary in a self-check's record."""
        text = repr(self._replace(kernel=self.kernel.__name__))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def simpler(self) -> Variant | None:
        """A slower binary for the same launch that asks less of the compiler, if there is one.

        First go inline assembly, unaligned loads and the selection's table in registers. Then go
        wide loads and pipelined loops.
        """
        plain = self._replace(
            kernel=simple_top_k if self.kernel is top_k else self.kernel,
            constants=tuple((name, _plain(name, value)) for name, value in self.constants),
        )
        forms = plain, plain._replace(aligned=(), stages=1)
        return next((form for form in forms if form != self), None)

    def form_on(self, target: Target) -> Variant:
        """The binary that really runs: this one, unless it has failed the self-check."""
        if target.avoided and self.key in target.avoided and (simpler := self.simpler()):
            return simpler.form_on(target)
        return self


def _plain(name: str, value: object) -> object:
    """A kernel's constant, without intrinsics."""
    if isinstance(value, Asm):
        return Asm()
    if isinstance(value, Shape) and value.parts:
        return value._replace(whole_words=False)
    return False if name == "fence" else value


class Launch(NamedTuple):
    variant: Variant
    grid: tuple[int, int, int]
    arguments: tuple[int, ...]


def bind(
    kernel: Any, grid: tuple[int, ...], values: Mapping[str, object], warps: int, stages: int
) -> Launch:
    """Makes a launch. Values that match a kernel parameter are arguments; the rest go in `C`."""
    constants = dict(values)
    arguments = []
    aligned = []
    for index, name in enumerate(kernel.arg_names[:-1]):  # the last is `C`
        value = constants.pop(name)
        argument = Argument("i32", value) if isinstance(value, int) else value
        assert isinstance(argument, Argument), (kernel.__name__, name)
        arguments.append(argument)
        if argument.shape:
            constants[name] = argument.shape
            if argument.shape.alignment == 16:
                aligned.append(index)
    types = tuple(argument.type for argument in arguments)
    variant = Variant(kernel, types, tuple(aligned), tuple(constants.items()), warps, stages)
    x, y, z = grid + (1,) * (3 - len(grid))
    return Launch(variant, (x, y, z), tuple(argument.value for argument in arguments))


def read_probe(sums: int, address: int, size: int) -> tuple[Launch, int]:
    """A launch that reads most of `size` bytes, and how many. It overwrites 4096 at `sums`."""
    n = min(8192, 1 << (size // 4).bit_length() - 1)
    words = Argument("*i32", address, Shape(0, 0, alignment=16))
    values = {"sums": Argument("*i32", sums), "words": words, "n": n}
    return bind(read_words, (size // (4 * n),), values, 8, 1), size - size % (4 * n)


def _namespace(items: Iterable[tuple[str, Any]], wrap: Callable[[Any], Any]) -> SimpleNamespace:
    """Builds a kernel's `C`. Triton keys its cache by its repr, which lists every field."""
    fields = {}
    for name, value in items:
        if isinstance(value, Shape | Asm):
            value = _namespace(value._asdict().items(), wrap)
        fields[name] = wrap(value)
    return SimpleNamespace(**fields)


def compile_for(target: Target, variant: Variant) -> Any:
    """Compiles a variant, or its simpler form. Needs no GPU. Triton caches it on disk."""
    variant = variant.form_on(target)
    signature = dict(zip(variant.kernel.arg_names, (*variant.types, "constexpr"), strict=True))
    attributes = {(index,): [["tt.divisibility", 16]] for index in variant.aligned}
    constants = {"C": _namespace(variant.constants, tl.constexpr)}
    arch = target.arch if target.amd else int(target.arch.removeprefix("sm_"))
    return triton.compile(
        ASTSource(variant.kernel, signature, constants, attributes),
        target=GPUTarget("hip" if target.amd else "cuda", arch, target.warp_size),
        options={
            "num_warps": variant.warps,
            "num_stages": variant.stages,
            # Fusing a * b + c changes the last bits. Left out, this follows an environment
            # variable, and Triton 3.9 warns that its default will change.
            "enable_fp_fusion": True,
        },
    )


def interpret(launch: Launch) -> None:
    import torch

    dtypes = {"*u8": torch.uint8, "*i32": torch.int32, "*fp16": torch.half, "*fp32": torch.float}

    def argument(type_: str, value: int) -> object:
        if type_ in dtypes:  # the interpreter takes only the address and type of a tensor
            return torch.frombuffer((ctypes.c_char * 4).from_address(value), dtype=dtypes[type_])
        return value

    variant = launch.variant
    arguments = map(argument, variant.types, launch.arguments)
    with np.errstate(all="ignore"):  # as on a device
        variant.kernel[launch.grid](*arguments, _namespace(variant.constants, lambda value: value))
