"""Moving pageable memory and files at the speed of the link.

One thread copies a fraction of what the link moves, so the work is cut into chunks that workers take through
pinned buffers: round a `Ring` while the GIL is free, and down `Lanes` while other threads keep it.

Invariants:

- All other work on the memory has ended before the first chunk moves. `run` leaves that to its caller.
- Moving a chunk again does no harm, so a transfer can change its way at any moment.
- However a transfer ends, no worker touches its memory afterwards, and its queues keep that memory and the
  buffers until their work has ended.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from dnnl_mem.drivers.base import Direction, Driver
from dnnl_mem.layout.host import Array, address_of
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.pool.pools import reclaiming
from dnnl_mem.runtime import ordering, visits
from dnnl_mem.runtime.context import release
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue, Queues
from dnnl_mem.transfer import contention
from dnnl_mem.transfer.chunks import Chunk
from dnnl_mem.transfer.lanes import DirectCopy, Lanes
from dnnl_mem.transfer.ring import Ring
from dnnl_mem.transfer.staging import Staging
from dnnl_mem.transfer.workers import Sender, Workers

HostCopy = Callable[[int, int, int], object]
"""Moves bytes between a buffer and the host side: called with the buffer's address, an offset and a size."""
Stretch = tuple[int, int, HostCopy]
"""A device address, a size, and the host side that goes with them."""
Cutter = Callable[[int, bool], Iterator[Chunk]]
"""Gives a transfer's chunks, for buffers of a size that are pinned or not."""

# Each chunk costs some 50 µs of hand-overs between threads, which bounds how small chunks and how many
# workers are worth having. Writing to ordinary memory is slower than reading it, so it gets more.
_BUFFER_BYTES = 4 * MIB
_MOST_READERS, _MOST_WRITERS = 13, 15
_SHORT_RUN_BYTES, _SHORT_RUN_CHUNK, _SHORT_RUN_WORKERS = 128 * MIB, 2 * MIB, 8
_SLOTS_PER_WORKER = 2
SMALLEST_BUFFER = 64 << 10
# While the caller waits for one copy, the next is already running.
_COPIES_IN_FLIGHT = 3

_UP, _DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST


def from_memory(address: int) -> HostCopy:
    return lambda buffer, offset, nbytes: ctypes.memmove(buffer, address + offset, nbytes)


def into_memory(address: int) -> HostCopy:
    return lambda buffer, offset, nbytes: ctypes.memmove(address + offset, buffer, nbytes)


def new_scratch(nbytes: int) -> Array:
    """Whole pages that cost nothing until touched. They are shared, as a direct read needs across a fork."""
    return reclaiming(partial(_map_pages, nbytes))


def _map_pages(nbytes: int) -> Array:
    try:
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    except OSError as error:
        raise MemoryError(f"cannot map a buffer of {nbytes:,} bytes ({error.strerror})") from None


class _Buffers:
    """One transfer's buffers, taken as they are needed. They are pageable if none can or need be pinned.

    Only the first is essential: a transfer makes do without those that memory has no room for.
    """

    def __init__(self, staging: Staging, size: int, count: int, pin: bool) -> None:
        self._staging = staging
        self._size = size
        self._count = count
        self._addresses: list[int] = []
        self.owners: list[object] = []
        self.pinned = pin and self._add_pinned()

    def __iter__(self) -> Iterator[int]:
        add = self._add_pinned if self.pinned else self._add_pageable
        for index in range(self._count):
            if index == len(self._addresses) and not add():
                return
            yield self._addresses[index]

    def _add_pinned(self) -> bool:
        if (lease := self._staging.take_for_pipeline(self._size)) is not None:
            self.owners.append(lease)
            self._addresses.append(lease.block.address)
        return lease is not None

    def _add_pageable(self) -> bool:
        try:
            self.owners.append(buffer := (_map_pages if self._addresses else new_scratch)(self._size))
        except MemoryError:
            if self._addresses:
                return False
            raise
        self._addresses.append(address_of(buffer))
        return True


class Pipeline:
    """One engine's workers and queues for large transfers."""

    def __init__(self, queues: Queues, staging: Staging) -> None:
        self._queues = queues
        self._staging = staging
        self._workers = Workers()
        self._idle_queues: list[list[Queue]] = []

    def copy(self, queue: Queue, region: Region, array: Array, host: int, direction: Direction) -> None:
        """Wait for a dense region's users and for `queue`, then move it to or from the array at `host`."""
        driver, device, nbytes = self._queues.context.driver, region.address, region.nbytes
        wait = partial(ordering.wait_to_transfer, region.lease, queue, direction is _UP)
        if contention.is_high:
            driver.keep_gil(wait)
        else:
            wait()
        stretch = (device, nbytes, from_memory(host) if direction is _UP else into_memory(host))
        dst, src = (device, host) if direction is _UP else (host, device)

        def direct(stream: int, offset: int, count: int) -> None:
            driver.copy(stream, dst + offset, src + offset, count, direction)

        cutter = partial(_cut_stretches, driver, [stretch], direction)
        self.run_chunks(cutter, nbytes, direction, (region.lease, array), direct=direct)

    def run(
        self,
        stretches: Iterable[Stretch],
        total: int,
        direction: Direction | None,
        keepalive: Sequence[object],
        progress: Callable[[int], object] | None = None,
    ) -> None:
        """Move the stretches, `total` bytes in all, which `keepalive` keep alive. Blocks until done.

        The first are under way while later ones are produced. With no direction their addresses are
        host memory. `stretches` and `progress` run on the calling thread.
        """
        cutter = partial(_cut_stretches, self._queues.context.driver, stretches, direction)
        self.run_chunks(cutter, total, direction, keepalive, progress)

    def run_chunks(
        self,
        cutter: Cutter,
        total: int,
        direction: Direction | None,
        keepalive: Sequence[object],
        progress: Callable[[int], object] | None = None,
        direct: DirectCopy | None = None,
        scratch: bool = False,
        from_disk: Callable[[], bool] = bool,
        in_order: bool = False,
    ) -> None:
        """`run` for chunks of any layout.

        With no direction, they get buffers only if they need `scratch`. Chunks that come `from_disk` leave
        their workers waiting, so there may be more of those than processors. Those that must be moved
        `in_order` get no workers.
        """
        contended, budget = contention.expected(), self._staging.pipeline_limit
        size = max(SMALLEST_BUFFER, min(_BUFFER_BYTES, budget // 4 // SMALLEST_BUFFER * SMALLEST_BUFFER))
        step, workers = size, _MOST_READERS if direction is _UP else _MOST_WRITERS
        if total < _SHORT_RUN_BYTES and not contended:
            step, workers = min(size, _SHORT_RUN_CHUNK), _SHORT_RUN_WORKERS
        workers = min(workers, min(budget // size, total // step) // _SLOTS_PER_WORKER)
        count = max(_SLOTS_PER_WORKER, budget // size)
        queues = [] if direction is None else self._borrow_queues()
        if (checker := self._queues.context.driver.checker) is not None:
            for queue in queues:
                checker.dedicate(queue.handle)
        pin = direction is not None
        buffers = _Buffers(self._staging, size, count, pin) if pin or scratch else None
        addresses: Iterable[int] = [0] * count if buffers is None else buffers
        owners = [] if buffers is None else buffers.owners
        crew = self._workers
        ring_senders, lane_senders = crew.senders(), crew.senders()
        if in_order:
            ring_senders.close()
            lane_senders.close()
        job = (queues, direction is _DOWN, _running_total(progress))
        visit = visits.Visit(partial(_leases_in, keepalive))
        try:
            visits.under_way.append(visit)
            visit.check()
            chunks: Iterator[Chunk] | None = cutter(step, buffers is not None and buffers.pinned)
            if chunks is not None and not contended:
                chunks = Ring(*job).run(chunks, _for_slots(ring_senders, workers, from_disk), iter(addresses))
            if chunks is not None:
                Lanes(self._queues.context.driver, *job).run(chunks, lane_senders, iter(addresses), direct)
        except BaseException:
            for queue in queues:
                queue.keep((*keepalive, *owners))
            for queue in queues:
                release(queue.is_idle, None)
            raise
        finally:
            visits.under_way.remove(visit)
            # An exception's traceback keeps this frame, and must not keep memory or threads with it.
            owners.clear()
            ring_senders.close()
            lane_senders.close()
            del crew
            if queues:
                self._idle_queues.append(queues)
            if self._queues.context.engine_closed:
                self.stop()

    def stop(self) -> None:
        """Drop the threads and the queues. A run that is under way keeps its own until it ends."""
        self._workers = Workers()
        self._idle_queues.clear()

    def _borrow_queues(self) -> list[Queue]:
        try:
            return self._idle_queues.pop()
        except IndexError:
            return [self._queues.create() for _ in range(_COPIES_IN_FLIGHT)]


def _leases_in(keepalive: Sequence[object]) -> list[Lease]:
    kept = [each.lease if isinstance(each, Region) else each for each in keepalive]
    return [each for each in kept if isinstance(each, Lease)]


def _for_slots(workers: Iterator[Sender], count: int, from_disk: Callable[[], bool]) -> list[Sender]:
    """A sender for each slot. With one processor, or no worker to be had, the caller works."""
    most = len(os.sched_getaffinity(0))
    if most < count and from_disk():
        most = count
    senders = list(itertools.islice(workers, min(count, most) if most > 1 else 0))
    return (senders or [operator.call]) * _SLOTS_PER_WORKER


def _running_total(progress: Callable[[int], object] | None) -> Callable[[int], None]:
    done = 0

    def report(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress is not None:
            progress(done)

    return report


def _cut_stretches(
    driver: Driver, stretches: Iterable[Stretch], direction: Direction | None, step: int, pinned: bool
) -> Iterator[Chunk]:
    def chunk(address: int, offset: int, nbytes: int, host_copy: HostCopy) -> Chunk:
        def on_device(stream: int, buffer: int) -> None:
            assert direction is not None
            dst, src = (address, buffer) if direction is _UP else (buffer, address)
            driver.copy(stream, dst, src, nbytes, direction)

        return Chunk(nbytes, lambda buffer: host_copy(buffer or address, offset, nbytes), on_device, offset)

    for address, nbytes, host_copy in stretches:
        for offset in range(0, nbytes, step):
            yield chunk(address + offset, offset, min(step, nbytes - offset), host_copy)
