"""The model files that the machine can open. Each is a header, and a hole for its weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import sparse_files

from dsv41_stream.runtime.graph.views import DType, row_bytes
from dsv41_stream.tools.synth import ds4
from dsv41_stream.tools.synth.published_geometry import write_hollow

IQ1M_BYTES = 139_803_275_264  # shards 2 to 4 of unsloth's UD-IQ1_M: all but the Engram tables


class ModelFile(NamedTuple):
    write: Callable  # given a folder, returns the file's path
    write_draft: Callable | None


def _bytes(tensor, kind):
    *outer, cols = tensor.shape
    size = row_bytes(DType[kind], cols)
    for count in outer:
        size *= count
    return size


def _iq1m_tensors(profile, vocabulary):
    """Its header is unknown. Assume Q5_K dense weights, and experts that fill its size."""
    tensors = list(ds4.tensors(profile, vocabulary))
    kinds = {}
    for tensor in tensors:
        part = tensor.name.split(".")[-2]
        if part.endswith("_exps"):
            kinds[tensor.name] = "IQ2_XXS" if "down" in part else "IQ1_M"
        elif tensor.type == "Q8_0" or part in ("token_embd", "engram_kv"):
            kinds[tensor.name] = "Q5_K"
        elif part != "engram_embd":
            kinds[tensor.name] = tensor.type
    spare = IQ1M_BYTES - sum(_bytes(t, kinds[t.name]) for t in tensors if t.name in kinds)
    for tensor in tensors:
        if "down_exps" in tensor.name and spare > 0:
            kinds[tensor.name] = "Q2_K"
            spare -= _bytes(tensor, "Q2_K") - _bytes(tensor, "IQ2_XXS")
    return [replace(tensor, type=kinds.get(tensor.name, tensor.type)) for tensor in tensors]


def _write_iq1m(folder):
    return sparse_files.write_model(folder, _iq1m_tensors)


def _v4(profile):
    return ModelFile(lambda folder: write_hollow(folder / f"{profile}.gguf", profile), None)


FILES = {
    "q2": ModelFile(sparse_files.write_model, sparse_files.write_draft),
    "iq1m": ModelFile(_write_iq1m, sparse_files.write_draft),
    **{profile: _v4(profile) for profile in ("v4-flash", "v4-flash-q4", "v4-pro")},
}
