"""Changes to the weights of a GGUF file, in place."""

import os
from contextlib import closing

from dsv41_stream.runtime.gguf.files import ModelFiles


def span_of(path, name):
    """The file that holds a tensor, its offset there, and its size."""
    with closing(ModelFiles(path)) as files:
        file, offset, size = files.tensors[name].extent
    return file.path, offset, size


def flip_bit(path, name, share):
    """Changes one byte, at this share of a tensor's length."""
    path, offset, size = span_of(path, name)
    at = offset + int(share * size)
    with path.open("r+b") as file:
        [byte] = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), at)
    return path
