"""The CPU backend: all memory is the host's, and work is done by the call that submits it.

The driver takes no lock, so it works in a forked child whatever the parent's threads were doing.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np

from dnnl_mem.drivers import host_memory, host_walks
from dnnl_mem.drivers.base import (
    HUGE_PAGE,
    Allocation,
    DeviceInfo,
    Direction,
    Driver,
    Kind,
    NativeHandles,
    Priority,
    Traits,
    Walk,
)
from dnnl_mem.drivers.groups import DemandPaging, Ipc, RowKernel, StridedKernel
from dnnl_mem.drivers.host_memory import SharedMemory
from dnnl_mem.drivers.ranges import AddressRange, RangeTable
from dnnl_mem.errors import DriverError, InvalidArgumentError, UnsupportedError

_NAME = "cpu:0"
_ALIGNMENT = 64
_MAP_FROM = 64 << 10
"""Smaller segments come from the heap, where they need no system call and no whole page."""

# An event is complete when it is recorded, so its handle can be the time itself, plus this.
_TIMED = 1 << 62
_handles = itertools.count(1)


def _proc_field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(path, errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None


def _new_segment(nbytes: int) -> AddressRange:
    if nbytes < _MAP_FROM:
        try:
            array = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise host_memory.system_error("malloc", errno.ENOMEM, nbytes) from None
        start = array.ctypes.data
        return AddressRange(start + -start % _ALIGNMENT, nbytes, array)
    huge = nbytes >= 2 * HUGE_PAGE
    mapping, address = host_memory.map_anonymous(nbytes, HUGE_PAGE if huge else mmap.PAGESIZE)
    if huge:
        _prefer_huge_pages(mapping)
    return AddressRange(address, nbytes, mapping)


def _prefer_huge_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE)


def _segment_at(segments: RangeTable[AddressRange], address: int, call: str) -> AddressRange:
    segment = segments.find(address)
    if segment is None or segment.base != address:
        raise DriverError(f"{call}: no allocation of {_NAME} starts at {address:#x}", call, errno.EINVAL)
    return segment


class _CpuPaging(DemandPaging):
    page_size = HUGE_PAGE

    def __init__(self) -> None:
        self._reservations: dict[int, mmap.mmap] = {}

    def reserve(self, nbytes: int) -> int:
        mapping, address = host_memory.map_anonymous(nbytes, HUGE_PAGE, overcommit=True)
        _prefer_huge_pages(mapping)
        self._reservations[address] = mapping
        return address

    def release(self, address: int, nbytes: int) -> None:
        del self._reservations[address]

    def create_page(self, nbytes: int) -> int:
        return next(_handles)

    def destroy_page(self, page: int) -> None:
        pass

    def map(self, address: int, pages: Sequence[int], nbytes: int) -> None:
        pass

    def unmap(self, address: int, count: int, nbytes: int) -> None:
        host_memory.discard(address, count * nbytes)

    def discard(self, address: int, nbytes: int) -> None:
        host_memory.discard(address, nbytes)


class _CpuIpc(Ipc):
    kinds = (Kind.HOST,)
    granularity = mmap.PAGESIZE

    def __init__(self, segments: RangeTable[AddressRange]) -> None:
        self._segments = segments

    def _add(self, memory: SharedMemory) -> int:
        self._segments.add(AddressRange(memory.address, memory.nbytes, memory))
        return memory.address

    def allocate(self, kind: Kind, nbytes: int) -> int:
        return self._add(SharedMemory.create(nbytes))

    def free(self, address: int) -> None:
        self._segments.remove(_segment_at(self._segments, address, "free"))

    def export(self, address: int, importer: int) -> tuple[bytes, int | None]:
        memory = _segment_at(self._segments, address, "export").backing
        if not isinstance(memory, SharedMemory):
            raise DriverError(f"export: the memory at {address:#x} is not shareable", "export", errno.EINVAL)
        return b"", memory.export()

    def open(self, kind: Kind, nbytes: int, payload: bytes, descriptor: int | None) -> int:
        return self._add(SharedMemory.open(nbytes, descriptor))


class _CpuStridedKernel(StridedKernel):
    def copy(self, stream: int, dst: int, src: int, walk: Walk) -> None:
        host_walks.copy(dst, src, walk)

    def fill(self, stream: int, dst: int, pattern: bytes, walk: Walk) -> None:
        host_walks.fill(dst, pattern, walk)


class _CpuRowKernel(RowKernel):
    def copy(
        self,
        stream: int,
        dst: int,
        dst_table: int,
        src: int,
        src_table: int,
        count: int,
        nbytes: int,
        unit: int,
    ) -> None:
        host_walks.copy_rows(dst, dst_table, src, src_table, count, nbytes)


class CpuDriver(Driver):
    """Streams and events are only tokens, since nothing is ever pending."""

    traits = Traits(identity=_NAME, host_only=True, survives_fork=True)
    native = NativeHandles(0, 0, 0)

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._segments: RangeTable[AddressRange] = RangeTable()
        self.demand_paging = _CpuPaging()
        self.ipc = _CpuIpc(self._segments)
        self.row_kernel = _CpuRowKernel()
        self.strided_kernel = _CpuStridedKernel()

    def resolve_kind(self, kind: Kind, options: object) -> Kind:
        return Kind.HOST

    def allocate(
        self, kind: Kind, nbytes: int, options: object = None, device_read_only: bool = False
    ) -> int:
        segment = _new_segment(nbytes)
        self._segments.add(segment)
        return segment.base

    def free(self, kind: Kind, address: int) -> None:
        self._segments.remove(_segment_at(self._segments, address, "free"))

    def query(self, address: int) -> Allocation:
        segment = self._segments.find(address)
        return Allocation(Kind.HOST, segment.base, segment.nbytes) if segment else Allocation(Kind.HOST)

    def free_memory(self) -> int | None:
        available = _proc_field("/proc/meminfo", "MemAvailable")
        return int(available.split()[0]) << 10 if available else None

    def can_reach(self, other: Driver) -> bool:
        return isinstance(other, CpuDriver)

    def create_stream(self, priority: Priority = Priority.NORMAL) -> int:
        return next(_handles)

    def destroy_stream(self, stream: int) -> None:
        pass

    def copy(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> None:
        ctypes.memmove(dst, src, nbytes)

    def fill(self, stream: int, address: int, pattern: bytes, nbytes: int) -> None:
        ctypes.memset(address, pattern[0], nbytes)

    def synchronize(self, stream: int, timeout: float | None) -> bool:
        return True

    def synchronize_device(self) -> None:
        pass

    def record(self, stream: int, timing: bool = False) -> int:
        return _TIMED + time.monotonic_ns() if timing else next(_handles)

    def seconds_between(self, start: int, end: int) -> float:
        if min(start, end) < _TIMED:
            raise InvalidArgumentError("the event has no time; record it with timing=True")
        return (end - start) / 1e9

    def wait_event(self, stream: int, event: int) -> None:
        pass

    def synchronize_event(self, event: int, timeout: float | None) -> bool:
        return True

    def release_event(self, event: int) -> None:
        pass

    def close(self) -> None:
        pass


def list_devices() -> list[DeviceInfo]:
    """The host, as one device."""
    system = os.uname()
    return [
        DeviceInfo(
            name=_NAME,
            backend="cpu",
            product=_proc_field("/proc/cpuinfo", "model name") or system.machine,
            driver_version=f"{system.sysname} {system.release}",
            total_memory=os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE,
            max_allocation=None,
            page_size=mmap.PAGESIZE,
            kinds=(Kind.HOST,),
            abilities=frozenset({"ipc", "row_kernel", "strided_kernel"}),
            integrated=True,
        )
    ]


def open_device(name: str, share: Driver | None) -> Driver:
    """Open the host. It has no contexts, so `share` changes nothing."""
    return CpuDriver(list_devices()[0])


def adopt_device(context: int, device: int, driver: int | None) -> Driver:
    """Refuse, since there is no context to borrow."""
    raise UnsupportedError("the CPU has no native context to borrow; use Engine('cpu')")
