"""Write a DeepSeek-V4.1 or V4 GGUF with random weights, laid out like the published files."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsv41_stream.common.atomic import settle
from dsv41_stream.common.outputs import OutputKind, check_output, writing_output
from dsv41_stream.errors import InputError
from dsv41_stream.runtime.models.deepseek_v41.draft_config import DRAFT_ARCHITECTURES
from dsv41_stream.runtime.models.deepseek_v41.vision.config import (
    DS4_ARCHITECTURE,
    MMPROJ_ARCHITECTURE,
)
from dsv41_stream.tools.common.gguf_writer import Entry, metadata_of, write_gguf

from . import v4
from .draft import draft_metadata, draft_tensors, lucebox_metadata, lucebox_tensors
from .ds4 import metadata, tensors
from .mainline import mainline_metadata, mainline_tensors
from .profiles import PROFILES, Profile
from .vision import encoder_metadata, encoder_tensors, mmproj_metadata, mmproj_tensors
from .vocabulary import real_vocabulary, toy_vocabulary
from .weights import Tensor, payload

MAX_SHARDS = 256
_ARCHITECTURES = {
    "model": ("deepseek41", v4.ARCHITECTURE),
    "draft": DRAFT_ARCHITECTURES,
    "encoder": (DS4_ARCHITECTURE, MMPROJ_ARCHITECTURE),
}
_LAYOUTS = {
    "ds4": (tensors, metadata),
    "mainline": (mainline_tensors, mainline_metadata),
    "draft": (draft_tensors, draft_metadata),
    "lucebox": (lucebox_tensors, lucebox_metadata),
    "ds4 encoder": (encoder_tensors, encoder_metadata),
    "mainline encoder": (mmproj_tensors, mmproj_metadata),
    "ds4 V4": (v4.tensors, v4.metadata),
    "mainline V4": (v4.mainline_tensors, v4.mainline_metadata),
}


class _File(NamedTuple):
    path: Path
    keys: dict[str, Any]
    entries: list[Entry]


def write_model(
    path: str | os.PathLike[str],
    profile: str | Profile,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    dialect: str = "ds4",
    shards: int = 1,
    draft: bool = False,
    vision: bool = False,
    revision: str | None = None,
    force: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Path:
    """Write a model, draft or encoder. Returns `path`, or the path of the first shard."""
    if not 1 <= shards <= MAX_SHARDS or (shards > 1 and draft):
        raise InputError(f"--shards takes 1 to {MAX_SHARDS}, and does not split a draft.")
    if vision and (draft or shards > 1):
        raise InputError("--vision writes the encoder as one file. Leave out --draft and --shards.")
    if dialect == "lucebox" and not draft:
        raise InputError("Only drafts have Lucebox's layout. Add --draft.")
    name = profile if isinstance(profile, str) else "custom"
    geometry = PROFILES[profile] if isinstance(profile, str) else profile
    if geometry.is_v4 and (draft or vision or revision):
        raise InputError("V4 takes no draft, encoder or mark of a revision. Leave that flag out.")
    if revision:
        geometry = replace(geometry, revision=revision)
    vocab = real_vocabulary(Path(tokenizer)) if tokenizer else toy_vocabulary()
    layout = f"{dialect} encoder" if vision else f"{dialect} V4" if geometry.is_v4 else dialect
    list_tensors, list_keys = _LAYOUTS["draft" if draft and dialect != "lucebox" else layout]
    done = 0
    total = 0

    def pieces(tensor: Tensor) -> Iterator[bytes]:
        nonlocal done
        for piece in tensor.derive() if tensor.derive else payload(tensor, geometry.seed):
            yield piece
            done += len(piece)
            progress(done, total)

    entries = []
    for tensor in list_tensors(geometry, len(vocab.tokens)):
        entry = Entry(tensor.name, tensor.shape, tensor.type, pieces=())
        if not (geometry.holes and tensor.streamed):
            entry = entry._replace(pieces=pieces(tensor))
            total += entry.size
        entries.append(entry)

    whole = _File(Path(path), list_keys(geometry, name, vocab), entries)
    files = _split(whole, shards) if shards > 1 else [whole]
    role = "draft" if draft else "encoder" if vision else "model"
    kind = _earlier_output(role, files[0].path)
    inputs = [tokenizer] if tokenizer else []
    for file in files:
        check_output(file.path, kind, force=force, inputs=inputs)
    with contextlib.ExitStack() as stack:  # no shard is replaced until all are written
        for file in files:
            out = stack.enter_context(writing_output(file.path, kind, force=force))
            write_gguf(out, file.keys, file.entries)
            settle(out)
    return files[0].path


def _earlier_output(role: str, first: Path) -> OutputKind:
    """Recognizes a random-weight file of the same role: a draft must not replace a model."""

    def recognizes(path: Path) -> bool:
        keys = metadata_of(path)
        if "general.name" not in keys and "split.no" in keys:  # only the first shard has a name
            keys = metadata_of(first)
        is_random = str(keys.get("general.name")).startswith(("Random weights", "Random V4"))
        return is_random and str(keys.get("general.architecture")) in _ARCHITECTURES[role]

    return OutputKind(f"an earlier {role} with random weights", recognizes)


def _split(whole: _File, count: int) -> list[_File]:
    """Split a file into `count` shards. The first has the metadata, and the others the tensors."""
    tensor_count = len(whole.entries)
    shards = []
    start = 0
    for number in range(count):
        keys: dict[str, Any] = {
            "split.no": np.array(number, "<u2"),
            "split.count": np.array(count, "<u2"),
            "split.tensors.count": np.array(tensor_count, "<i4"),
        }
        if number == 0:
            keys = whole.keys | keys
        end = tensor_count * number // (count - 1)
        name = f"{whole.path.stem}-{number + 1:05}-of-{count:05}{whole.path.suffix}"
        shards.append(_File(whole.path.parent / name, keys, whole.entries[start:end]))
        start = end
    return shards
