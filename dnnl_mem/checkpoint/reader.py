"""Reading one version of a file, though other programs may write or replace it meanwhile.

Invariants:

- Bytes come only from the file that was first opened. While its descriptor is held, a rename over it or its
  removal does no harm; once the descriptor is given up, either makes the next read raise.
- Linux updates a file's times before its bytes, so `check_unchanged` vouches for all reads before it.
- A file that has once been found changed is never trusted again.
- Any thread may read or close. A read holds the descriptor until it ends, so its number is not reused.
"""

from __future__ import annotations

import operator
import os
import resource
import stat
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVarTuple

from dnnl_mem import _os
from dnnl_mem._interrupts import pipe
from dnnl_mem.checkpoint.descriptors import closer, is_spare, open_into, through_proc
from dnnl_mem.checkpoint.faults import DOWNLOAD, Fault, blame, cannot_load
from dnnl_mem.checkpoint.page_cache import SECTOR, PageCache, is_streamed
from dnnl_mem.drivers.base import Unique
from dnnl_mem.layout.host import Array, address_of, bytes_at

_Arguments = TypeVarTuple("_Arguments")

_CHANGED = "it was {} while being read; open the path and load it again once it has been written"
_version = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_mode", "st_uid", "st_gid")


class _Held:
    """A descriptor that closes with its last reference."""

    __slots__ = ("__del__", "cache", "descriptor", "direct", "opened")

    descriptor: int

    def __init__(self) -> None:
        self.opened: list[int] = []
        self.cache: PageCache | None = None
        self.direct: int | None = None
        """The same file, opened with `O_DIRECT`. That flag applies to every read of a descriptor."""
        self.__del__ = closer(self.opened)

    def page_cache(self, size: int) -> PageCache:
        cache = self.cache or PageCache(self.descriptor, size)
        # Its mapping is as large as the file, and would take address space that the tensors need.
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            self.cache = cache
        return cache

    def read_direct(self, address: int, offset: int, nbytes: int) -> bool:
        """Read from a sector's start, into whole sectors. Return whether all `nbytes` came."""
        try:
            if (direct := self.direct) is None:
                brief = _Held()
                direct = open_into(brief.opened, through_proc(self.descriptor), os.O_RDONLY | os.O_DIRECT)
                if is_spare(direct) and self.direct is None:
                    # With no GIL, an object that a worker has made may live until that worker next runs.
                    pipe(0, brief.opened.pop, self.opened.append)
                    self.direct = direct
            return os.preadv(direct, [bytes_at(address, nbytes + -nbytes % SECTOR)], offset) >= nbytes
        except OSError:
            # File systems refuse at the open or at the read, and so does some drivers' pinned memory.
            return False


class Reader(Unique):
    """A regular file as it was when opened. Every fault raises `InvalidArgumentError` naming it.

    Trust what has been read only after `check_unchanged`, which may follow any number of reads.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # The working directory may change before the file is opened again.
        self._absolute = path.absolute()
        self._closed = False
        self._changed = False
        self._reads_directly = True
        held = _Held()
        try:
            with blame(path):
                held.descriptor = self._open(held.opened)
                self._first = os.fstat(held.descriptor)
                if not stat.S_ISREG(self._first.st_mode):
                    raise Fault("it is not a regular file; save the checkpoint to one first")
                os.set_blocking(held.descriptor, True)
                self._seen = self._first.st_ctime_ns, _links(held.descriptor, self._first)
            self._held: _Held | None = held
        finally:
            # An exception's traceback keeps this frame, and must not keep the file open.
            del held
        self.size = self._first.st_size
        self.is_streamed = is_streamed(self._first.st_dev)
        # Linux cuts a read into small ones, and those of several threads would alternate.
        self._lock = _os.new_lock() if self.is_streamed else nullcontext()

    def close(self) -> None:
        """Give up the descriptor, and refuse later reads."""
        self._closed, self._held = True, None

    def give_up_descriptor(self) -> None:
        """Close the file if descriptors are scarce. Each later read then opens and checks it for itself."""
        if self._held is not None and not is_spare(self._held.descriptor):
            self._held = None

    def read(self, offset: int, nbytes: int) -> bytes:
        """Read bytes, and check that the file has not changed since it was opened."""
        buffer = bytearray(nbytes)
        self._call(self._fill, memoryview(buffer), offset)
        self.check_unchanged()
        return bytes(buffer)

    def read_to(self, address: int, offset: int, nbytes: int) -> None:
        self._call(self._fill, bytes_at(address, nbytes), offset)

    def scatter(self, vectors: Array, offset: int, nbytes: int) -> None:
        """Read `nbytes` in all to contiguous pairs of an address and a size, at most `IOV_MAX` of them."""
        self._call(self._scatter, vectors, offset, nbytes)

    def is_uncached(self, offset: int, nbytes: int) -> bool:
        """Whether these bytes are better read by `read_sectors`."""
        if not self._reads_directly or (held := self._held) is None or self.is_streamed:
            return False
        return held.page_cache(self.size).lacks(_sample_offset(offset, nbytes))

    def needs_order(self, offset: int, nbytes: int) -> bool:
        """Whether these bytes of a streamed file must be read from first to last, by one thread."""
        return (held := self._held) is None or not held.page_cache(self.size).holds(
            _sample_offset(offset, nbytes)
        )

    def read_sectors(self, buffer: int, offset: int, nbytes: int) -> None:
        """Read whole sectors, bypassing the page cache if possible. The bytes start at `offset % SECTOR`."""
        self._call(self._fill_sectors, buffer, offset, nbytes)

    def check_unchanged(self) -> None:
        self._call(self._compare)

    def is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._absolute), self._first)
        except OSError:
            return False

    def _call(self, action: Callable[[int, *_Arguments], None], *args: *_Arguments) -> None:
        """Call `action(descriptor, *args)`."""
        held = self._held
        try:
            if held is not None:
                with self._lock:
                    action(held.descriptor, *args)
            elif self._closed:
                raise Fault("it has been closed; read its tensors before the `with` block ends")
            else:
                self._call_reopened(action, *args)
        except Fault as fault:
            raise cannot_load(self.path, fault) from None
        except OSError as error:
            error.filename = str(self.path)
            raise
        finally:
            # An exception's traceback keeps this frame, and must not keep the file open.
            del held

    def _call_reopened(self, action: Callable[[int, *_Arguments], None], *args: *_Arguments) -> None:
        opened: list[int] = []
        close = closer(opened)
        try:
            descriptor = self._open(opened)
            self._compare(descriptor)
            os.set_blocking(descriptor, True)
            action(descriptor, *args)
            self._compare(descriptor)
        finally:
            close()

    def _open(self, opened: list[int]) -> int:
        try:
            # Opening a named pipe would otherwise wait for a writer.
            return open_into(opened, self._absolute, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            if os.path.islink(self._absolute):
                raise Fault(f"it is a link to a missing file; {DOWNLOAD}") from None
            # Our caller has just seen the file, so a concurrent save has removed it.
            raise Fault(_CHANGED.format("removed")) from None

    def _fill(self, descriptor: int, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(descriptor, [buffer], offset)
            if count == 0:
                raise Fault(_CHANGED.format("truncated"))
            buffer, offset = buffer[count:], offset + count

    def _scatter(self, descriptor: int, vectors: Array, offset: int, nbytes: int) -> None:
        # `os.preadv` would need a Python object for each buffer.
        if _os.preadv(descriptor, address_of(vectors), len(vectors), offset) != nbytes:
            # Plain reads either finish the job or name the fault.
            for address, count in vectors.tolist():
                self._fill(descriptor, bytes_at(address, count), offset)
                offset += count

    def _fill_sectors(self, descriptor: int, buffer: int, offset: int, nbytes: int) -> None:
        shift, held = offset % SECTOR, self._held
        if not (self._reads_directly and held and held.read_direct(buffer, offset - shift, shift + nbytes)):
            del held
            self._reads_directly = False
            self._fill(descriptor, bytes_at(buffer + shift, nbytes), offset)

    def _compare(self, descriptor: int) -> None:
        (change_time, links), now = self._seen, os.fstat(descriptor)
        if _version(now) != _version(self._first):
            self._changed = True
        elif now.st_ctime_ns != change_time:
            # A writer can put the modification time back, as `cp -p` may, but never the change time. That
            # also moves when the file gains or loses a name, so it may move once for each such change.
            seen = now.st_ctime_ns, _links(descriptor, now)
            if seen[1] == links:
                self._changed = True
            self._seen = seen
        if self._changed:
            raise Fault(_CHANGED.format("changed" if os.path.samestat(now, self._first) else "replaced"))


def _links(descriptor: int, status: os.stat_result) -> tuple[int, str]:
    """How many names the file has, and what has become of the one that it was opened by."""
    try:
        return status.st_nlink, os.readlink(through_proc(descriptor))
    except OSError:
        return status.st_nlink, ""


def _sample_offset(offset: int, nbytes: int) -> int:
    """A byte that tells whether a range is cached. It lies near the end, which read-ahead reaches last."""
    return offset + max(0, nbytes - SECTOR)
