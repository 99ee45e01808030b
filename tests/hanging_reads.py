"""A drive that stops answering, or fails: a `pread` for LD_PRELOAD, which ctypes steers."""

import subprocess

SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static _Atomic int victims, failures;
static _Atomic int hanging;
static ino_t inode;

/* The next `hangs` reads of this file wait for `release`, and the `errors` after them fail. */
void spoil(long file, int hangs, int errors) {
    inode = file, victims = hangs, failures = errors, hanging = 1;
}
void release(void) { victims = failures = hanging = 0; }

ssize_t pread(int fd, void *to, size_t size, off_t at) {
    struct stat file;
    if (hanging && !fstat(fd, &file) && file.st_ino == inode) {
        if (victims > 0 && victims-- > 0) while (hanging) usleep(2000);
        else if (failures > 0 && failures-- > 0) return errno = EIO, -1;
    }
    return ((ssize_t (*)(int, void *, size_t, off_t))dlsym(RTLD_NEXT, "pread"))(fd, to, size, at);
}
ssize_t pread64(int fd, void *to, size_t size, off_t at) { return pread(fd, to, size, at); }
"""


def build(folder):
    """The path of the library."""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "hanging.so", "-ldl"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    return folder / "hanging.so"
