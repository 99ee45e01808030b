"""Write a DeepSeek-V4.1 GGUF with random weights, laid out like the published files."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.atomic import replacing, settle

from ..gguf_writer import Entry, write_gguf
from .draft import draft_metadata, draft_tensors
from .ds4 import metadata, tensors
from .mainline import mainline_metadata, mainline_tensors
from .profiles import PROFILES, Profile
from .vocabulary import real_vocabulary, toy_vocabulary
from .weights import Tensor, payload

__all__ = ["PROFILES", "Profile", "write_model"]

MAX_SHARDS = 256
_LAYOUTS = {
    "ds4": (tensors, metadata),
    "mainline": (mainline_tensors, mainline_metadata),
    "draft": (draft_tensors, draft_metadata),
}
_Part = tuple[Path, dict[str, Any], list[Entry]]


def write_model(
    path: str | os.PathLike[str],
    profile: str | Profile,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    dialect: str = "ds4",
    shards: int = 1,
    draft: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Path:
    """Returns the file to open: `path`, or the first of its shards."""
    layout = "draft" if draft else dialect
    if not 1 <= shards <= MAX_SHARDS or (shards > 1 and layout != "mainline"):
        raise InputError(f"--shards takes 1 to {MAX_SHARDS}, and splits only a mainline model.")
    name, p = (profile, PROFILES[profile]) if isinstance(profile, str) else ("custom", profile)
    vocab = real_vocabulary(Path(tokenizer)) if tokenizer else toy_vocabulary()
    list_tensors, list_keys = _LAYOUTS[layout]
    plan, keys = list(list_tensors(p, len(vocab.tokens))), list_keys(p, name, vocab)
    solid = [t for t in plan if not (p.holes and t.streamed)]
    done, total = 0, sum(Entry(t.name, t.shape, t.type, ()).size for t in solid)

    def pieces(t: Tensor) -> Iterator[bytes]:
        nonlocal done
        for piece in t.derive() if t.derive else payload(t, p.seed):
            yield piece
            done += len(piece)
            progress(done, total)

    entries = [Entry(t.name, t.shape, t.type, pieces(t) if t in solid else ()) for t in plan]
    whole = Path(path), keys, entries
    parts = _split(whole, shards) if shards > 1 else [whole]
    with contextlib.ExitStack() as files:  # no shard is replaced until all are written
        for part, part_keys, part_entries in parts:
            out = files.enter_context(replacing(part))
            write_gguf(out, part_keys, part_entries)
            settle(out)
    return parts[0][0]


def _split(whole: _Part, count: int) -> list[_Part]:
    """NAME-00001-of-0000N.gguf holds the metadata; the others share the tensors."""
    path, keys, entries = whole
    cuts = [0] + [len(entries) * i // (count - 1) for i in range(count)]
    parts = []
    for i in range(count):
        split = {
            "split.no": np.array(i, "<u2"),
            "split.count": np.array(count, "<u2"),
            "split.tensors.count": np.array(len(entries), "<i4"),
        }
        shard = path.parent / f"{path.stem}-{i + 1:05}-of-{count:05}{path.suffix}"
        parts.append((shard, split if i else keys | split, entries[cuts[i] : cuts[i + 1]]))
    return parts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", type=str.lower, choices=PROFILES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", type=Path, help="tokenizer.json; default: 512 toy tokens")
    parser.add_argument("--dialect", type=str.lower, choices=("ds4", "mainline"), default="ds4")
    parser.add_argument("--shards", type=int, default=1, help="split a mainline model")
    parser.add_argument("--draft", action="store_true", help="write the profile's DSpark draft")


def run(args: argparse.Namespace) -> None:
    from ..options import Progress

    with Progress("Writing", "B") as progress:
        written = write_model(
            args.output,
            args.profile,
            tokenizer=args.tokenizer,
            dialect=args.dialect,
            shards=args.shards,
            draft=args.draft,
            progress=progress,
        )
    print(written)
