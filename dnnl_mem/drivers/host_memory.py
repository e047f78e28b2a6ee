"""Memory from the operating system, for the CPU driver, the simulated device, and drivers that pin it.

Every mapping lies inside an anonymous `mmap.mmap`, even one of a file. So it is unmapped when its last
reference dies, whatever interrupted its creation, and it holds no file descriptor.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from dnnl_mem import _os
from dnnl_mem._interrupts import calls_under
from dnnl_mem.drivers.base import HUGE_PAGE, Unique
from dnnl_mem.errors import DriverError, Error, OutOfMemoryError

IPC_ALIGNMENT = 64 << 10
# A thread collapses about 5 GiB a second, so a share takes far longer than starting its thread does.
_MOST_THREADS, _LEAST_SHARE = 8, 4 << 20

# Linux's values on x86-64 and AArch64, which the mmap and os modules do not export.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_COLLAPSE = 25
_MS_ASYNC = 1
_PUNCH_HOLE_KEEP_SIZE = 3
# A Python that was built against an old glibc, as conda's are, lacks these and `os.memfd_create`.
_MFD_CLOEXEC_ALLOW_SEALING = 3
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 2

_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def system_error(call: str, code: int | None, nbytes: int) -> Error:
    """Our error for a system call that failed with the `errno` value `code`."""
    message = f"{call} failed for {nbytes} bytes of host memory: {os.strerror(code or 0)}"
    if code in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG):
        return OutOfMemoryError(f"{message}; ask for less, or free some")
    return DriverError(message, call, code or 0)


def map_anonymous(
    nbytes: int, alignment: int = mmap.PAGESIZE, *, overcommit: bool = False, accessible: bool = True
) -> tuple[mmap.mmap, int]:
    """Return a mapping and the address of zero pages that are private across fork and free until touched.

    Without `overcommit`, the kernel refuses sizes that the machine could never supply.
    """
    padded = nbytes + max(alignment - mmap.PAGESIZE, 0)
    if padded > sys.maxsize:
        raise system_error("mmap", errno.ENOMEM, nbytes)
    flags = _PRIVATE | _MAP_NORESERVE if overcommit else _PRIVATE
    try:
        mapping = mmap.mmap(-1, padded, flags, _READ_WRITE if accessible else 0)
    except OSError as error:
        raise system_error("mmap", error.errno, nbytes) from None
    start = _address_of(np.frombuffer(mapping, np.uint8))
    return mapping, start + -start % alignment


def _address_of(array: NDArray[np.uint8]) -> int:
    # `array.ctypes` imports a module, which fails while the interpreter exits.
    return int(array.__array_interface__["data"][0])


def _overlay(address: int, nbytes: int, flags: int, descriptor: int, offset: int) -> None:
    if _os.mmap(address, nbytes, _READ_WRITE, flags | _MAP_FIXED, descriptor, offset) != address:
        raise system_error("mmap", ctypes.get_errno(), nbytes)


def overlay_file(address: int, nbytes: int, descriptor: int, offset: int = 0) -> None:
    """Show part of a file in a range that `map_anonymous` gave."""
    _overlay(address, nbytes, mmap.MAP_SHARED, descriptor, offset)


def overlay_zeros(address: int, nbytes: int) -> None:
    """Undo `overlay_file`, keeping the addresses."""
    _overlay(address, nbytes, _PRIVATE | _MAP_NORESERVE, -1, 0)


def discard(address: int, nbytes: int) -> None:
    """Give the system back the whole pages within private memory, unless they are locked. They read as 0."""
    start, end = address + -address % mmap.PAGESIZE, (address + nbytes) & -mmap.PAGESIZE
    if start < end:
        _os.madvise(start, end - start, mmap.MADV_DONTNEED)


def map_huge_pages(nbytes: int) -> tuple[mmap.mmap, int] | None:
    """Return a mapping and the address of its zeroed huge pages, which a forked child shares, or `None`.

    Shared memory seldom gets huge pages unasked, but since Linux 6.1 it can be collapsed into them.
    """
    # Every page is taken at once, so for too large a size Linux would kill the process instead of refusing.
    if not HUGE_PAGE <= nbytes <= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        return None
    mapping, address = map_anonymous(nbytes, HUGE_PAGE, overcommit=True)
    _overlay(address, nbytes, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, -1, 0)
    first_bytes = as_array(address, nbytes - nbytes % HUGE_PAGE, mapping)[::HUGE_PAGE]
    count = 1 if sys.is_finalizing() else min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    count = max(min(count, nbytes // _LEAST_SHARE), 1)
    shares = [(_os.new_lock(), _collapsing(part)) for part in np.array_split(first_bytes, count)]
    # Whichever thread first gets a share's lock does its work, so we never wait for a thread to start. The
    # threads run no Python code, where a finalizer could wait for a lock that our caller holds.
    statuses: deque[object] = deque()
    with contextlib.suppress(RuntimeError):
        for share in shares[1:]:
            _thread.start_new_thread(statuses.extend, (calls_under(*share),))
    for share in shares:
        statuses.extend(calls_under(*share))
    return None if any(statuses) else (mapping, address)


def _collapsing(first_bytes: NDArray[np.uint8]) -> Iterator[Callable[[], object]]:
    """The calls that collapse the huge pages with these first bytes. They keep the mapping until they end."""
    collapse = partial(_os.madvise, _address_of(first_bytes), len(first_bytes) * HUGE_PAGE, _MADV_COLLAPSE)
    # Linux does not collapse a range in which no page has been touched.
    return iter((partial(first_bytes.fill, 0), collapse))


class MemoryFile(Unique):
    """A sparse file in memory, closed when dropped. It cannot shrink, so no mapping of it can fault."""

    descriptor = -1

    def __init__(self, nbytes: int) -> None:
        self.descriptor = _os.libc.memfd_create(b"dnnl_mem", _MFD_CLOEXEC_ALLOW_SEALING)
        if self.descriptor < 0:
            raise system_error("memfd_create", ctypes.get_errno(), nbytes)
        try:
            os.ftruncate(self.descriptor, nbytes)
            fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        except OSError as error:
            self.__del__()
            raise system_error("memfd_create", error.errno, nbytes) from None

    def discard(self, offset: int, nbytes: int) -> None:
        """Give the memory behind a range back to the system, if that can take it."""
        _os.fallocate(self.descriptor, _PUNCH_HOLE_KEEP_SIZE, offset, nbytes)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # In a cycle, later finalizers may still use this object, and must not reach someone else's file.
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            close(descriptor)


class SharedMemory:
    """A mapping that other processes can open. Dropping it unmaps it and closes its file."""

    __slots__ = ("_file", "_mapping", "address", "nbytes")

    def __init__(self, nbytes: int, *, overcommit: bool = False) -> None:
        self._file: MemoryFile | None = None
        self.nbytes = nbytes
        self._mapping, self.address = map_anonymous(nbytes, IPC_ALIGNMENT, overcommit=overcommit)

    @classmethod
    def create(cls, nbytes: int, *, overcommit: bool = False) -> SharedMemory:
        """Create memory that holds zeros."""
        self = cls(nbytes, overcommit=overcommit)
        self._file = MemoryFile(nbytes)
        overlay_file(self.address, nbytes, self._file.descriptor)
        return self

    @classmethod
    def open(cls, nbytes: int, descriptor: int | None) -> SharedMemory:
        """Map the memory behind a descriptor from `export`. The caller still closes the descriptor."""
        try:
            size = 0 if descriptor is None else os.fstat(descriptor).st_size
        except OSError as error:
            raise system_error("fstat", error.errno, nbytes) from None
        if descriptor is None or size < nbytes:
            raise DriverError(
                f"the handle describes {nbytes} bytes but leads to {size}; export it again",
                "fstat",
                errno.EINVAL,
            )
        self = cls(nbytes, overcommit=True)
        overlay_file(self.address, nbytes, descriptor)
        return self

    def export(self) -> int:
        """A new descriptor, which the caller closes."""
        if self._file is None:
            raise DriverError("only the process that allocated memory can export it", "dup", errno.EBADF)
        try:
            return os.dup(self._file.descriptor)
        except OSError as error:
            raise system_error("dup", error.errno, self.nbytes) from None


def is_mapped(address: int, nbytes: int) -> bool:
    """Whether this process has every page of a range, found without touching any."""
    skew = address % mmap.PAGESIZE
    return 0 < address < address + nbytes < 1 << 57 and not _os.msync(
        address - skew, nbytes + skew, _MS_ASYNC
    )


def as_array(address: int, nbytes: int, backing: object = None) -> NDArray[np.uint8]:
    """A writable array of the bytes at `address`, which keeps `backing` alive."""
    interface = {"version": 3, "data": (address, False), "shape": (nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, backing=backing))
