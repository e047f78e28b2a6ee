"""Asking whether a file's bytes are in Linux's page cache, and how to read those that are not.

We ask `mincore`, because a read with `RWF_NOWAIT` starts to fill the cache, and several file systems lack it.
The mapping that `mincore` needs is never accessible, so truncating the file cannot cause a fault. For a file
that the process neither owns nor may write, `mincore` says that everything is cached.
"""

from __future__ import annotations

import mmap
import os
import re
import weakref
from ctypes import byref, c_ubyte, c_void_p
from pathlib import Path

from dnnl_mem import _os

SECTOR = 4096
"""A direct read's address, offset and size are multiples of it, which suits nearly every disk."""
_PROT_NONE = 0
_MAP_FAILED = c_void_p(-1).value
_MOUNTS = Path("/proc/self/mountinfo")
# FUSE file systems that lie on local disks, or are made for parallel reads.
_RANDOM_ACCESS = (b".fuse-overlayfs", b".ceph-fuse", b".glusterfs", b".hf3fs", b".juicefs")


class PageCache:
    """What is cached of one file."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._past_end = size + mmap.PAGESIZE
        size = self._past_end + 1
        address = _os.mmap_keeping_gil(None, size, _PROT_NONE, mmap.MAP_PRIVATE, descriptor, 0)
        self._address: int | None = None if address == _MAP_FAILED else address
        if self._address is not None:
            weakref.finalize(self, _os.munmap, address, size).atexit = False

    def lacks(self, offset: int) -> bool:
        """Whether the byte at `offset` is known not to be cached."""
        if self._address is None:
            return False
        state = c_ubyte()
        failed = _os.mincore(self._address + offset - offset % mmap.PAGESIZE, 1, byref(state))
        return not failed and not state.value & 1

    def holds(self, offset: int) -> bool:
        """Whether the byte at `offset` is known to be cached."""
        # A page past the end is never cached, so asking about it shows whether Linux answers truly.
        return not self.lacks(offset) and self.lacks(self._past_end)


def is_streamed(device: int) -> bool:
    """Whether the device's files must be read in order, through one descriptor.

    FUSE mounts of object stores, such as rclone's, run one download for each descriptor and fetch far
    ahead. A read out of order throws that away and begins another.
    """
    if os.major(device):
        return False
    try:
        # `statfs` would ask the server, and gives one type for all of FUSE.
        mounts = _MOUNTS.read_bytes()
    except OSError:
        return False
    mount = re.search(rb"(?m)^\d+ \d+ 0:%d .* - fuse(\.\S+)? " % os.minor(device), mounts)
    return mount is not None and mount[1] not in _RANDOM_ACCESS
