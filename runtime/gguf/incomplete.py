"""What an unfinished download looks like, and what to tell its owner."""

import errno
import os
import shlex
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from dsv41_stream.expert_store.files import ModelFile
from dsv41_stream.expert_store.memory import PAGE

from .header import Header, Tensor
from .shards import PART_NAME

LARGE_HOLE = 64 << 10  # a sparse copy of a good file has smaller ones, in padding and biases


def describe_truncation(file: ModelFile, header: Header) -> str:
    missing = header.end - file.size
    match = PART_NAME.fullmatch(file.path.name)
    if match:
        return _describe_parts(file.path, file.path.with_name(match["whole"]), missing, header)
    return (
        f"{file.path} is truncated: {missing:,} of {header.end:,} bytes are missing. "
        "Resume the download."
    )


def _describe_parts(first: Path, whole: Path, missing: int, header: Header) -> str:
    later: list[Path] = []
    while (part := Path(f"{whole}.part{len(later) + 2}")).is_file():
        later.append(part)
    later_bytes = sum(part.stat().st_size for part in later)
    what = f"{first} is the first part of one GGUF file"

    # Joining parts of the wrong length would spoil them, so only a fit gets the command.
    if later_bytes < missing:
        return (
            f"{what}, and {missing - later_bytes:,} of {header.end:,} bytes are missing from the "
            "parts. Download them all in full, and then join them."
        )
    if later_bytes - missing >= header.alignment:
        return (
            f"{what}, and the parts hold too much, as when a join was interrupted. Truncate it to "
            "its published size, and join them again."
        )
    append = f"cat {shlex.join(map(str, later))} >> {shlex.quote(str(first))}"
    rename = shlex.join(["mv", str(first), str(whole)])
    return f"{what}. Join the parts, which needs {later_bytes:,} more bytes: {append} && {rename}"


def describe_holes(file: ModelFile, header: Header, is_random: bool) -> str | None:
    """A downloader that sets the file's size first leaves holes, which read as zeros."""
    tensors = sorted(header.tensors.values(), key=lambda tensor: tensor.extent.offset)
    ends = [tensor.extent.offset + tensor.extent.size for tensor in tensors]
    first_name = None
    unwritten = 0
    for start, end in _holes(file):
        index = bisect_right(ends, start)
        while index < len(tensors) and tensors[index].extent.offset < end:
            tensor = tensors[index]
            overlap = min(end, ends[index]) - max(start, tensor.extent.offset)
            if end - start >= LARGE_HOLE or not _could_be_zeros(tensor, overlap):
                unwritten += overlap
                first_name = first_name or tensor.name
            index += 1
    if not unwritten:
        return None
    found = (
        f"{file.path} has holes where {unwritten:,} bytes of weights should be, the first in "
        f"{first_name}."
    )
    if is_random:
        return f"{found} They read as zeros. Its weights are random, so that spoils nothing."
    return f"{found} {_remedy(file)}"


def _could_be_zeros(tensor: Tensor, size: int) -> bool:
    """Whether a trained tensor may well hold `size` zero bytes in a row."""
    return tensor.name.endswith(".bias") or (size < PAGE and size == tensor.extent.size)


def describe_zeros(file: ModelFile, tensor_name: str) -> str:
    found = f"{file.path} has only zeros where weights of {tensor_name} should be."
    return f"{found} {_remedy(file)}"


def _remedy(file: ModelFile) -> str:
    return (
        "Finish the download with the program that began it, or download the file again. If its "
        "sha256 is the publisher's, the zeros are real: say so with "
        f"`touch {shlex.quote(str(_verified_file(file)))}`."
    )


def is_vouched_for(file: ModelFile) -> bool:
    """Whether the user has said, since the file was last written, that its zeros are real.

    Nothing else can tell: ZFS and `cp --sparse=always` store real zeros as holes too.
    """
    try:
        return _verified_file(file).stat().st_mtime_ns >= os.fstat(file.fd).st_mtime_ns
    except OSError:
        return False


def _verified_file(file: ModelFile) -> Path:
    return Path(f"{file.path}.verified")


def _holes(file: ModelFile) -> Iterator[tuple[int, int]]:
    """Starts and ends. A file system that does not track holes reports none."""
    end = 0
    while end < file.size:
        try:
            start = os.lseek(file.fd, end, os.SEEK_HOLE)
        except OSError:
            return
        try:
            end = max(os.lseek(file.fd, start, os.SEEK_DATA), start + 1)
        except OSError as error:
            if error.errno != errno.ENXIO:
                return
            end = file.size  # no data follows
        yield start, end
