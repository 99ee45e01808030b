"""The file format of a saved context.

A file is MAGIC, a 32-bit version, one zstandard frame, and the SHA-256 of all that. The frame holds
the length of a JSON header, the header, the tokens, the files of any images, each cache's
append-only rows, and the rings of each checkpoint, of which the last is the live state. Numbers
are little-endian.

Version 2 added the model's revision to the header. A file without one loads under any. It also
names the dense format and the tail, and lists the images and the checkpoints that are not whole.

Version 3 names the model by its identity, and the image encoder too if any
position is an image's. Earlier versions have only a `fingerprint`, and are checked against that.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
import zstandard

from dsv41_stream.common.atomic import settle
from dsv41_stream.common.outputs import OutputKind, starting_with, writing_output
from dsv41_stream.common.types import Bytes
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.memory import PAGE
from dsv41_stream.runtime.gguf.header import Strings
from dsv41_stream.runtime.graph.views import View
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.runtime.models.base import Model, Network

from .cache import COPY_BYTES, history_spans
from .checkpoints import MAX_CHECKPOINTS, Checkpoint, rings

MAGIC = b"DSV41CTX"
_SAVED_CONTEXT = OutputKind("a saved context", starting_with(MAGIC), has_force_flag=False)
VERSION = 3
_WORD = struct.Struct("<I")
_DIGEST_BYTES = 32
_MAX_HEADER_BYTES = 1 << 20
_MAX_DRAFT_BYTES = 8 << 20
_MAX_WINDOW = 8 << 20  # of the decompressor; ours need far less
_SETTLE_BYTES = 8 << 20
_SAMPLE_BYTES = 256
_MAX_NUMBER = 1 << 31

FilePath = str | os.PathLike[str]
_Take = Callable[[int], Bytes]  # the frame's next bytes


class Cache(Protocol):
    """A `KVCache`, or one that is spread over several machines."""

    network: Network
    length: int

    def read(self, view: View) -> Bytes: ...
    def write(self, view: View, rows: Bytes) -> None: ...
    def poll(self) -> None: ...  # raises if the save or load was cancelled
    def all_checkpoints(self) -> list[Checkpoint]: ...
    def adopt(self, checkpoints: Sequence[Checkpoint]) -> None: ...


class SavedImage(NamedTuple):
    """The file behind the image positions from `start` to `end`."""

    start: int
    end: int
    low_detail: bool
    data: bytes


class Saved(NamedTuple):
    """What a file holds beside the cache."""

    tokens: array[int]
    prompt_end: int
    images: Sequence[SavedImage] = ()


class DamagedFile(InputError):
    """No engine can load it, whatever its model and options."""


class UnreadableFile(InputError):
    """The system could not open or read it. Another try may succeed."""


class _Damaged(Exception):
    pass


def fingerprint(model: Model) -> str:
    """A quick digest of the settings, the tensor table, and 768 bytes of every tensor.

    It needs no loaded weights, and misses most changes to single experts. Never alter it: it is
    how versions 1 and 2 name their model.
    """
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


def _encoder_identity(network: Network) -> str | None:
    encoder = network.model.encoder
    return encoder.files.identity if encoder else None


def _contents(saved: Saved, cache: Cache) -> Iterator[Any]:
    network = cache.network
    checkpoints = cache.all_checkpoints()
    header = {
        "model": network.model.files.identity,
        "encoder": _encoder_identity(network) if min(saved.tokens, default=0) < 0 else None,
        "revision": network.model.revision,
        "kv": network.sizes.kv,
        "dense": network.model.weights.dense_format,
        "tail": "bounded" if network.model.tail_window else "exact",
        "tokens": len(saved.tokens),
        "prompt_end": saved.prompt_end,
        "images": [[i.start, i.end, int(i.low_detail), len(i.data)] for i in saved.images],
        "rings": [[c.window + SPARE_ROWS, c.view.stride] for c in network.caches if c.window],
        "checkpoints": [[c.end, c.floor, c.top] for c in checkpoints],
        "partial": [c.top for c in checkpoints if not c.is_whole],
    }
    text = json.dumps(header).encode()
    yield _WORD.pack(len(text)) + text + np.array(saved.tokens, "<i4").tobytes()
    yield from (image.data for image in saved.images)
    yield from (cache.read(view).data for view in history_spans(network, cache.length))
    yield from (ring.data for checkpoint in checkpoints for ring in checkpoint.rings)


def write(path: FilePath, saved: Saved, cache: Cache) -> None:
    """Save a context. `path` is replaced only once all of it is on disk."""
    digest = hashlib.sha256()
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    with writing_output(path, _SAVED_CONTEXT, mode=0o600) as file:  # it holds a conversation

        def put(data: bytes) -> None:
            digest.update(data)
            file.write(data)
            if file.tell() % _SETTLE_BYTES < len(data):
                settle(file)

        put(MAGIC + _WORD.pack(VERSION))
        for piece in _contents(saved, cache):
            put(compressor.compress(piece))
        put(compressor.flush())
        file.write(digest.digest())
        settle(file)
        cache.poll()  # a save that hung and was cancelled must not replace the file later


def read(path: FilePath, cache: Cache, max_image_bytes: int = 0) -> Saved:
    """Load a context into an empty `cache`, which stays empty after any error."""
    path = Path(os.path.expanduser(path))
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a saved context.")
        with path.open("rb") as file:
            version = _verify(path, file, cache.poll)
            file.seek(len(MAGIC) + _WORD.size)
            frame = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW).stream_reader(file)

            def take(size: int) -> Bytes:
                data = frame.read(size) if size else b""
                _drop_pages(file)
                _require(len(data) == size)
                return np.frombuffer(data, np.uint8).copy()

            header = _take_header(take)
            _check_model(path, header, version, cache.network)
            _check_options(path, header, cache.network)
            saved = _take_saved(path, take, header, cache.network, max_image_bytes)
            _take_cache(take, header, cache)
            return saved
    except OSError as error:
        raise UnreadableFile(
            f"{path} could not be read: {error.strerror}. Check the path."
        ) from error
    except (_Damaged, zstandard.ZstdError) as error:
        raise DamagedFile(f"{path} is damaged. Feed the tokens again, and save anew.") from error


def _require(holds: object) -> None:
    if not holds:
        raise _Damaged


def _drop_pages(file: BinaryIO) -> None:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _verify(path: Path, file: BinaryIO, poll: Callable[[], None]) -> int:
    """Checks the file's SHA-256, and returns its version."""
    start = file.read(len(MAGIC) + _WORD.size)
    if not start.startswith(MAGIC):
        raise DamagedFile(f"{path} is not a saved context. Name a file that `save` wrote.")
    frame_bytes = os.fstat(file.fileno()).st_size - len(start) - _DIGEST_BYTES
    _require(frame_bytes > 0)
    [version] = _WORD.unpack_from(start, len(MAGIC))
    if not 1 <= version <= VERSION:
        raise InputError(
            f"{path} is damaged, or from a later release (format {version}). Upgrade dsv41-stream."
        )
    digest = hashlib.sha256(start)
    for at in range(0, frame_bytes, COPY_BYTES):
        digest.update(file.read(min(COPY_BYTES, frame_bytes - at)))
        _drop_pages(file)
        poll()
    _require(digest.digest() == file.read())
    return int(version)


def _numbers(value: Any, count: int) -> list[int]:
    _require(isinstance(value, list) and len(value) == count)
    _require(all(type(number) is int and 0 <= number <= _MAX_NUMBER for number in value))
    return list(value)


def _take_header(take: _Take) -> dict[str, Any]:
    [size] = _WORD.unpack(take(_WORD.size).data)
    _require(size <= _MAX_HEADER_BYTES)
    try:
        stored = json.loads(take(size).tobytes())
    except (ValueError, RecursionError) as error:
        raise _Damaged from error
    _require(isinstance(stored, dict))
    header: dict[str, Any] = {"dense": "file", "tail": "exact", "images": [], "partial": []}
    header |= stored  # version 1 lacks those
    _require(all(isinstance(header.get(key), str) for key in ("kv", "dense", "tail")))
    lists = ("images", "rings", "checkpoints", "partial")
    _require(all(isinstance(header.get(key), list) for key in lists))
    return header


def _check_model(path: Path, header: dict[str, Any], version: int, network: Network) -> None:
    files = network.model.files
    if version >= 3:
        own = files.identity
    else:
        own = fingerprint(network.model)
        for file in files.files:  # those were samples of the file as it is now
            file.check_unchanged()
    if header.get("model") != own:
        raise InputError(f"{path} was saved with a different model. Open that one to load it.")
    encoder = _encoder_identity(network)  # without one, only the text before the images is of use
    if encoder and header.get("encoder") not in (None, encoder):
        raise InputError(
            f"{path} cannot be loaded. Its images are another encoder's. Open the engine with "
            "that --vision file."
        )


def _check_options(path: Path, header: dict[str, Any], network: Network) -> None:
    if header["kv"] != network.sizes.kv:
        raise InputError(
            f"{path} was saved with the cache format {header['kv'][:20]}, and this engine uses "
            f"{network.sizes.kv}. Open the engine with that format."
        )
    revision = network.model.revision
    if header.get("revision", revision) != revision:
        raise InputError(
            f"{path} was saved under the revision {str(header['revision'])[:20]!r}, and this "
            f"engine computes as {revision!r}. Open the engine with that revision."
        )
    dense = network.model.weights.dense_format
    if header["dense"] != dense:
        raise InputError(
            f"{path} was saved with dense={header['dense'][:20]}, and this engine has "
            f"dense={dense}. Open the engine with the same, or feed the text again."
        )
    if header["tail"] != "exact" and not network.model.tail_window:
        raise InputError(
            f"{path} was saved with a bounded tail, and this engine is exact. Feed the tokens "
            "again, or open the engine with that tail."
        )


def _take_saved(
    path: Path, take: _Take, header: dict[str, Any], network: Network, max_image_bytes: int
) -> Saved:
    count, prompt_end = _numbers([header.get("tokens"), header.get("prompt_end")], 2)
    if count > network.sizes.context_length:
        raise InputError(
            f"{path} holds {count:,} tokens, and the context length is "
            f"{network.sizes.context_length:,}. Raise it."
        )
    tokens = take(4 * count).view("<i4")
    _require(prompt_end <= count and (tokens < network.model.vocab_size).all())

    listed = [_numbers(entry, 4) for entry in header["images"]]
    if sum(size for _, _, _, size in listed) > max_image_bytes:
        raise InputError(
            f"{path} holds images that this engine has no room for. Open it with the same "
            "--vision file, and as large a budget."
        )
    images = [
        SavedImage(start, end, bool(low_detail), take(size).tobytes())
        for start, end, low_detail, size in listed
    ]
    return Saved(array("i", tokens.tolist()), prompt_end, images)


def _take_cache(take: _Take, header: dict[str, Any], cache: Cache) -> None:
    network = cache.network
    spans = [_numbers(span, 3) for span in header["checkpoints"]]
    tops = [top for _, _, top in spans]
    _require(len(spans) <= MAX_CHECKPOINTS + 1 and tops == sorted(tops))
    _require(all(floor <= top <= min(end, header["tokens"]) and top for end, floor, top in spans))
    stored = [_numbers(ring, 2) for ring in header["rings"]]  # rows, and the bytes of one
    own = [[rows, view.stride] for view, rows in rings(network, _MAX_NUMBER)]
    # A draft's rings come last. Those of another draft, or none, only spoil a few draft tokens.
    needed = len(own) - sum(each.for_draft for each in network.caches)
    _require(stored[:needed] == own[:needed])
    _require(sum(rows * size for rows, size in stored[needed:]) <= _MAX_DRAFT_BYTES)

    for view in history_spans(network, max(tops, default=0)):
        cache.write(view, take(view.rows * view.stride).reshape(view.rows, -1))
    checkpoints = []
    for end, floor, top in spans:
        held = [take(min(rows, end) * size) for rows, size in stored]
        if stored != own:
            held[needed:] = [np.zeros(min(n, end) * size, np.uint8) for n, size in own[needed:]]
        held = [ring.reshape(-1, size) for ring, (_, size) in zip(held, own, strict=True)]
        checkpoints.append(Checkpoint(end, floor, top, held, top not in header["partial"]))
    cache.adopt(checkpoints)
