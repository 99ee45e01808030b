"""Rows of every kind to and from float32, for the `reference` backend."""

import gguf
import torch
from torch import Tensor
from torch.nn import functional

from dsv41_stream.engram.tables import dequantize
from dsv41_stream.runtime.graph.views import DType, fp8_channels

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
_RUNS = {DType.FP8: 32, DType.FP4_16: 16, DType.FP4_32: 32, DType.FP8_ROPE: 64}


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _from_e4m3(codes: Tensor) -> Tensor:
    return codes.contiguous().view(torch.float8_e4m3fn).float()


def _to_e2m1(x: Tensor) -> Tensor:
    middles, size = (_E2M1[1:] + _E2M1[:-1]) / 2, x.abs()
    down, up = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return (torch.where(down % 2 == 0, down, up) + 8 * x.signbit()).to(torch.uint8)


def _power_above(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x)
    return (exponent + 127 - (mantissa == 0.5).int()).to(torch.uint8)


def _scale_values(dtype: DType, scales: Tensor) -> Tensor:
    return _from_e4m3(scales) if dtype is DType.FP4_16 else (scales.int() << 23).view(torch.float32)


def _to_fp8(x: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales."""
    runs = x.unflatten(1, (x.shape[1] // run, run))
    scales = _power_above(runs.abs().amax(2).clamp(min=1e-4) / 448)
    return _to_e4m3(runs / _scale_values(DType.FP8, scales)[..., None]).flatten(1), scales


def pack(dtype: DType, x: Tensor, size: int = 0) -> Tensor:
    """The bytes of cache rows. FP8_ROPE needs the `size` of a row."""
    if dtype is DType.F32:
        return x.contiguous().view(torch.uint8)
    if dtype is DType.F16:
        return x.clamp(-65504, 65504).half().view(torch.uint8)
    if dtype is DType.Q8_0:
        return torch.from_numpy(gguf.quants.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0))
    if dtype is DType.FP8:
        return torch.cat(_to_fp8(x, _RUNS[dtype]), 1)
    if dtype is DType.FP8_ROPE:
        split = fp8_channels(x.shape[1], size)
        codes, scales = _to_fp8(x[:, :split], _RUNS[dtype])
        rows = torch.cat([codes, x[:, split:].bfloat16().view(torch.uint8), scales], 1)
        return functional.pad(rows, (0, size - rows.shape[1]))
    runs = x.unflatten(1, (-1, _RUNS[dtype]))
    largest = runs.abs().amax(2)
    if dtype is DType.FP4_16:
        scales = _to_e4m3(largest.clamp(min=6 * 2.0**-9) / 6)
    else:
        scales = _power_above(largest.clamp(min=6 * 2.0**-126) / 6)
    scaled = (runs / _scale_values(dtype, scales)[..., None]).flatten(1)
    low, high = _to_e2m1(scaled).unflatten(1, (-1, 2, 16)).unbind(2)
    return torch.cat([(low | high << 4).flatten(1), scales], 1)


def unpack(dtype: DType, raw: Tensor, cols: int) -> Tensor:
    """The values of weight or cache rows."""
    if dtype not in _RUNS:
        return torch.from_numpy(dequantize(raw.contiguous().numpy(), dtype.name))
    if dtype is DType.FP8_ROPE:
        split = fp8_channels(cols, raw.shape[1])
        codes, rope, scales = raw.tensor_split([split, 2 * cols - split], dim=1)
        factors = _scale_values(dtype, scales).repeat_interleave(_RUNS[dtype], 1)[:, :split]
        rope = rope.contiguous().view(torch.bfloat16).float()
        return torch.cat([_from_e4m3(codes) * factors, rope], 1)
    codes, scales = raw.tensor_split([-cols // _RUNS[dtype]], dim=1)
    if dtype is DType.FP8:
        x = _from_e4m3(codes)
    else:
        pairs = codes.unflatten(1, (-1, 16)).long()
        x = torch.cat([_E2M1, -_E2M1])[torch.cat([pairs & 15, pairs >> 4], 2)].flatten(1)
    runs: Tensor = x.unflatten(1, (-1, _RUNS[dtype]))
    return (runs * _scale_values(dtype, scales)[..., None]).flatten(1)
