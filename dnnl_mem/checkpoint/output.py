"""Writing one new file from many threads, as fast as the disk takes it.

Buffered writes to a file run one at a time, and leave the disk idle until `fsync`. So whole pages bypass the
page cache where the system allows it, and the writeback of the rest is started at once. The file is never
mapped, since a full disk would then raise `SIGBUS`.
"""

from __future__ import annotations

import ctypes
import errno
import os
from mmap import PAGESIZE

from dnnl_mem import _os
from dnnl_mem.checkpoint.faults import naming
from dnnl_mem.layout.host import bytes_at

# A smaller write is not worth a trip to the disk of its own.
_LARGE_BYTES = 512 << 10
_SYNC_FILE_RANGE_WRITE = 2


class Output:
    """A file through a plain descriptor, and perhaps one with `O_DIRECT`. It owns neither.

    If it must be written `in_order`, each write has to start where the last one ended.
    """

    def __init__(self, path: str, plain: int, direct: int | None, in_order: bool) -> None:
        self.in_order = in_order
        self._path = path
        self._plain = plain
        self._direct = direct

    def reserve(self, nbytes: int) -> None:
        """Allocate the file, so that a full disk shows now and direct writes can run in parallel."""
        # Where the file system has no such call, `os.posix_fallocate` would write to every block instead.
        if not self.in_order and _os.fallocate(self._plain, 0, 0, nbytes):
            if (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OSError(code, os.strerror(code), self._path)

    def write(self, address: int, nbytes: int, offset: int) -> None:
        """Write host memory, which is quickest if it starts as far into a page as `offset` does."""
        data, direct = bytes_at(address, nbytes), self._direct
        if direct is not None and nbytes >= _LARGE_BYTES and (address - offset) % PAGESIZE == 0:
            head, tail = -offset % PAGESIZE, nbytes - (offset + nbytes) % PAGESIZE
            self.write_bytes(data[:head], offset)
            try:
                head += os.pwrite(direct, data[head:tail], offset + head)
            except OSError:
                # A file system may refuse direct writes, or a driver's memory. A real fault recurs below.
                self._direct = None
            data, offset = data[head:], offset + head
        self.write_bytes(data, offset)
        if len(data) >= _LARGE_BYTES:
            _os.sync_file_range(self._plain, offset, len(data), _SYNC_FILE_RANGE_WRITE)

    def write_bytes(self, data: bytes | memoryview, offset: int = 0) -> None:
        with naming(self._path):
            while data:
                count = os.pwrite(self._plain, data, offset)
                data, offset = memoryview(data)[count:], offset + count


def sync(descriptor: int) -> None:
    """Write a file or a folder through to the disk, if its file system has a call for that."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
