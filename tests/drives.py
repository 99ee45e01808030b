"""Ways to put a test between the reader and the drive."""

import os

from dsv41_stream.expert_store import readers
from dsv41_stream.expert_store.files import ModelFile


def fail(code):
    raise OSError(code, os.strerror(code))


def reading_with(monkeypatch, read):
    """Every read ends up in `read`, which stands for `os.preadv`. As on a bad sector, the try in C
    fails and so does the mapping."""
    monkeypatch.setattr(os, "preadv", read)
    monkeypatch.setattr(ModelFile, "source", lambda file, direct: (-1, *file._stamp, -1))
    monkeypatch.setattr(readers, "_process_vm_readv", lambda *args: -1)


def break_descriptors(file):
    """From now on the kernel refuses each read of this open file, though its stamp is as it was."""
    unreadable = os.open(file.path, os.O_WRONLY)
    for fd in (file.fd, file.direct_fd):
        if fd is not None:
            os.dup2(unreadable, fd)
    os.close(unreadable)
