"""Saved contexts.

A file is MAGIC, a 32-bit version, one zstandard frame, and the SHA-256 of all that. The frame holds
the length of a JSON header, the header, the tokens, each cache's append-only rows, and the rings
of each checkpoint, of which the last is the live state. Numbers are little-endian.

Version 2 added the model's revision to the header. A file without one loads under any. It also
marks state that was made with a bounded tail, and lists the checkpoints that are not whole.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import zstandard

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.atomic import replacing, settle
from dsv41_stream.expert_store.memory import PAGE, Bytes
from dsv41_stream.runtime.gguf_header import Strings
from dsv41_stream.runtime.network import Model
from dsv41_stream.runtime.wave import SPARE_ROWS

from .cache import COPY_BYTES, KVCache, history_spans
from .checkpoints import MAX_CHECKPOINTS, Checkpoint, rings

MAGIC = b"DSV41CTX"
VERSION = 2
_WORD = struct.Struct("<I")
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 1 << 20
_MAX_DRAFT_BYTES = 8 << 20
_MAX_WINDOW = 8 << 20  # of the decompressor; ours need far less
_SETTLE_BYTES = 8 << 20
_SAMPLE_BYTES = 256


def fingerprint(model: Model) -> str:
    """Covers what decides the logits: settings, the tensor table, and samples of every tensor."""
    digest = hashlib.sha256()
    for key, value in sorted(model.files.metadata.items()):
        if key.startswith((f"{model.architecture}.", "tokenizer.ggml.tokens")):
            plain = value.raw if isinstance(value, Strings) else np.asarray(value).tobytes()
            digest.update(key.encode() + plain)
    sample = memoryview(bytearray(_SAMPLE_BYTES))
    for name, tensor in sorted(model.files.tensors.items()):
        digest.update(f"{name} {tensor.shape} {tensor.type}".encode())
        file, offset, size = tensor.extent
        for at in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
            piece = sample[: size - at]
            file.read_into(piece, offset + at)
            file.drop_pages(offset + at, PAGE)
            digest.update(piece)
    return digest.hexdigest()


def _contents(model: str, tokens: array[int], prompt_end: int, state: KVCache) -> Iterator[Any]:
    network = state.network
    checkpoints = [*state.checkpoints, state.snapshot(state.length)] if state.length else []
    header = {
        "model": model,
        "revision": network.model.revision,
        "kv": network.sizes.kv,
        "tokens": len(tokens),
        "prompt_end": prompt_end,
        "rings": [[c.window + SPARE_ROWS, c.view.stride] for c in network.caches if c.window],
        "checkpoints": [[c.end, c.floor, c.top] for c in checkpoints],
        "tail": "bounded" if network.model.tail_window else "exact",
        "partial": [c.top for c in checkpoints if not c.is_whole],
    }
    text = json.dumps(header).encode()
    yield _WORD.pack(len(text)) + text + np.array(tokens, "<i4").tobytes()
    yield from (state.read(view).data for view in history_spans(network, state.length))
    yield from (ring.data for checkpoint in checkpoints for ring in checkpoint.rings)


def write(
    path: str | os.PathLike[str],
    model: str,
    tokens: array[int],
    prompt_end: int,
    state: KVCache,
) -> None:
    digest, compressor = hashlib.sha256(), zstandard.ZstdCompressor(level=1).compressobj()
    with replacing(path, mode=0o600) as file:  # it holds a conversation

        def put(data: bytes) -> None:
            digest.update(data)
            file.write(data)
            if file.tell() % _SETTLE_BYTES < len(data):
                settle(file)

        put(MAGIC + _WORD.pack(VERSION))
        for piece in _contents(model, tokens, prompt_end, state):
            put(compressor.compress(piece))
        put(compressor.flush())
        file.write(digest.digest())


def read(path: str | os.PathLike[str], model: str, state: KVCache) -> tuple[array[int], int]:
    """The tokens and where the prompt ends. `state` is empty, and stays so unless all is well."""
    path = Path(os.path.expanduser(path))
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a saved context.")
        with path.open("rb") as file:
            _verify(path, file)
            file.seek(len(MAGIC) + _WORD.size)
            frame = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW).stream_reader(file)

            def take(size: int) -> Bytes:
                data = frame.read(size) if size else b""
                _drop_pages(file)
                _require(len(data) == size)
                return np.frombuffer(data, np.uint8).copy()

            return _restore(path, take, model, state)
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. Check the path.") from error
    except (_Damaged, zstandard.ZstdError) as error:
        raise DamagedFile(f"{path} is damaged. Feed the tokens again, and save anew.") from error


class DamagedFile(InputError):
    """No engine can load it, whatever its model and options."""


class _Damaged(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Damaged


def _drop_pages(file: BinaryIO) -> None:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _verify(path: Path, file: BinaryIO) -> None:
    start = file.read(len(MAGIC) + _WORD.size)
    if not start.startswith(MAGIC):
        raise DamagedFile(f"{path} is not a saved context. Name a file that `save` wrote.")
    left, digest = (
        os.fstat(file.fileno()).st_size - len(start) - _DIGEST_BYTES,
        hashlib.sha256(start),
    )
    _require(left > 0)
    if (version := _WORD.unpack_from(start, len(MAGIC))[0]) not in (1, VERSION):
        raise InputError(
            f"{path} is damaged, or from a later release (format {version}). Upgrade dsv41-stream."
        )
    for at in range(0, left, COPY_BYTES):
        digest.update(file.read(min(COPY_BYTES, left - at)))
        _drop_pages(file)
    _require(digest.digest() == file.read())


def _numbers(value: Any, count: int, high: int) -> list[int]:
    _require(isinstance(value, list) and len(value) == count)
    _require(all(type(number) is int and 0 <= number <= high for number in value))
    return list(value)


def _header(path: Path, take: Callable[[int], Bytes], model: str, kv: str) -> dict[str, Any]:
    size = _WORD.unpack(take(_WORD.size).data)[0]
    _require(size <= _MAX_HEADER_BYTES)
    try:
        header: dict[str, Any] = json.loads(take(size).tobytes())
    except (ValueError, RecursionError) as error:
        raise _Damaged from error
    _require(isinstance(header, dict) and isinstance(header.get("kv"), str))
    _require(all(isinstance(header.get(key), list) for key in ("rings", "checkpoints")))
    if header.get("model") != model:
        raise InputError(f"{path} was saved with a different model. Open that one to load it.")
    if header["kv"] != kv:
        raise InputError(
            f"{path} was saved with the cache format {header['kv'][:20]}, and this engine uses "
            f"{kv}. Open the engine with that format."
        )
    return header


def _check_revision(path: Path, header: dict[str, Any], revision: str | None) -> None:
    saved = header.get("revision", revision)
    if saved != revision:
        raise InputError(
            f"{path} was saved under the revision {str(saved)[:20]!r}, and this engine computes "
            f"as {revision!r}. Open the engine with that revision."
        )


def _restore(
    path: Path, take: Callable[[int], Bytes], model: str, state: KVCache
) -> tuple[array[int], int]:
    network = state.network
    header = _header(path, take, model, network.sizes.kv)
    _check_revision(path, header, network.model.revision)
    if header.get("tail", "exact") != "exact" and not network.model.tail_window:
        raise InputError(
            f"{path} was saved with a bounded tail, and this engine is exact. Feed the tokens "
            "again, or open the engine with that tail."
        )
    partial = header.get("partial", [])
    _require(isinstance(partial, list))
    count, prompt_end = _numbers([header.get("tokens"), header.get("prompt_end")], 2, 1 << 31)
    if count > network.sizes.context_length:
        raise InputError(
            f"{path} holds {count:,} tokens, and the context length is "
            f"{network.sizes.context_length:,}. Raise it."
        )
    tokens = take(4 * count).view("<i4")
    _require(prompt_end <= count and ((tokens >= 0) & (tokens < network.model.vocab_size)).all())
    spans = [_numbers(span, 3, 1 << 31) for span in header["checkpoints"]]
    tops = [top for _, _, top in spans]
    _require(len(spans) <= MAX_CHECKPOINTS + 1 and tops == sorted(tops))
    _require(all(floor <= top <= min(end, count) and top for end, floor, top in spans))
    stored = [_numbers(ring, 2, 1 << 31) for ring in header["rings"]]
    own = [[rows, view.stride] for view, rows in rings(network, 1 << 31)]
    # A draft's rings come last. Those of another draft, or none, only spoil a few guesses.
    needed = len(own) - sum(cache.for_draft for cache in network.caches)
    _require(stored[:needed] == own[:needed])
    _require(sum(rows * size for rows, size in stored[needed:]) <= _MAX_DRAFT_BYTES)

    state.go_back(0)
    for view in history_spans(network, max(tops, default=0)):
        state.write(view, take(view.rows * view.stride).reshape(view.rows, -1))
    checkpoints = []
    for end, floor, top in spans:
        held = [take(min(rows, end) * size) for rows, size in stored]
        if stored != own:
            held[needed:] = [np.zeros(min(n, end) * size, np.uint8) for n, size in own[needed:]]
        held = [ring.reshape(-1, size) for ring, (_, size) in zip(held, own, strict=True)]
        checkpoints.append(Checkpoint(end, floor, top, held, top not in partial))
    if checkpoints:
        state.restore(checkpoints.pop())
        state.checkpoints = checkpoints
    return array("i", tokens.tolist()), prompt_end
