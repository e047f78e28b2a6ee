"""Running a large transfer at the speed of the link.

One thread copies a fraction of what the link moves, so the work is cut into chunks, which lanes take through
pinned buffers. Copies, loads, saves and sleep all come here. One that has no end on a device needs no engine.

Invariants:

- The caller has passed the gate, so all other work on the memory has ended.
- However a transfer ends, no worker touches its memory afterwards, and its queues keep that memory and the
  buffers until their work has ended.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from dnnl_mem.drivers.base import Direction
from dnnl_mem.layout.host import Array, address_of
from dnnl_mem.pool.policy import MIB
from dnnl_mem.pool.pools import reclaiming
from dnnl_mem.runtime import access
from dnnl_mem.runtime.queue import Queue, Queues
from dnnl_mem.transfer import contention
from dnnl_mem.transfer.cutter import Chunk
from dnnl_mem.transfer.lanes import DirectCopy, Lanes
from dnnl_mem.transfer.staging import Staging
from dnnl_mem.transfer.workers import Workers

Cutter = Callable[[int, bool], Iterator[Chunk]]
"""Gives a transfer's chunks, for buffers of a size that are pinned or not."""

# Each chunk costs some 50 µs of hand-overs between threads, which bounds how small chunks and how many
# workers are worth having. Writing to ordinary memory is slower than reading it, so it gets more.
_BUFFER_BYTES = 4 * MIB
_MOST_READERS, _MOST_WRITERS = 13, 15
_SHORT_RUN_BYTES, _SHORT_RUN_CHUNK, _SHORT_RUN_WORKERS = 128 * MIB, 2 * MIB, 8
SMALLEST_BUFFER = 64 << 10
_BYTES_WITHOUT_ENGINE = 24 * MIB
_QUEUES = 3


class Scheduler:
    """The workers for large transfers; and if they are an engine's, its pinned buffers and queues."""

    def __init__(self, queues: Queues | None = None, staging: Staging | None = None) -> None:
        self._queues = queues
        self._staging = staging
        self._workers = Workers()
        self._idle_queues: list[list[Queue]] = []

    def run(
        self,
        cutter: Cutter,
        total: int,
        direction: Direction | None,
        keepalive: Iterable[object],
        report: Callable[[int], object] = bool,
        direct: DirectCopy | None = None,
        from_disk: Callable[[], bool] = bool,
        in_order: bool = False,
    ) -> None:
        """Move about `total` bytes, whose memory `keepalive` keeps alive. Blocks until they have moved.

        There is no `direction` if no end is on a device. `cutter` and `report`, which is given the size of
        each part that has moved, run on the calling thread. Chunks that come `from_disk` leave their workers
        waiting, so those may outnumber the processors. Chunks that must move `in_order` get no workers.
        """
        contended = contention.expected()
        budget = _BYTES_WITHOUT_ENGINE if self._staging is None else self._staging.buffer_limit
        size = max(SMALLEST_BUFFER, min(_BUFFER_BYTES, budget // 4 // SMALLEST_BUFFER * SMALLEST_BUFFER))
        downwards = direction is Direction.DEVICE_TO_HOST
        step, width = size, _MOST_WRITERS if downwards else _MOST_READERS
        if total < _SHORT_RUN_BYTES and not contended:
            step, width = min(size, _SHORT_RUN_CHUNK), _SHORT_RUN_WORKERS
        width = min(width, total // step // 2)
        if (processors := len(os.sched_getaffinity(0))) < width and not from_disk():
            width = processors if processors > 1 else 0
        width = 0 if in_order else max(width, contended)
        count = max(2, budget // size)
        if in_order and self._staging is None:
            # Nothing overlaps here, and a tensor that has to be permuted costs less in larger parts.
            step, size, count = budget, budget, 1
        queues = [] if direction is None else self._borrow_queues()
        buffers = _Buffers(self._staging if queues else None, size, count)
        workers = self._workers
        senders = workers.senders()
        try:
            lanes = Lanes(queues, downwards, senders, iter(buffers), width, contended, report)
            work = partial(lanes.run, cutter(step, buffers.pinned), direct)
            access.on_private_queues(queues, work, keepalive, buffers.owners)
        finally:
            # An exception's traceback keeps this frame, and must not keep memory or threads with it.
            buffers.owners.clear()
            senders.close()
            del workers, keepalive
            if queues:
                self._idle_queues.append(queues)
            if self._queues is None or self._queues.context.engine_closed:
                self.stop()

    def stop(self) -> None:
        """Drop the threads and the queues. A run that is under way keeps its own until it ends."""
        self._workers = Workers()
        self._idle_queues.clear()

    def _borrow_queues(self) -> list[Queue]:
        assert self._queues is not None
        try:
            return self._idle_queues.pop()
        except IndexError:
            return [self._queues.create() for _ in range(_QUEUES)]


class _Buffers:
    """One transfer's buffers, taken as they are needed. They are pageable if none can or need be pinned.

    Only the first is essential: a transfer makes do without those that memory has no room for.
    """

    def __init__(self, staging: Staging | None, size: int, count: int) -> None:
        self._staging, self._size, self._count = staging, size, count
        self.owners: list[object] = []
        self._first = self._take_pinned()
        self.pinned = self._first is not None

    def __iter__(self) -> Iterator[int]:
        yield self._first or self._keep(new_scratch(self._size))
        for _ in range(1, self._count):
            try:
                address = self._take_pinned() if self.pinned else self._keep(_map_pages(self._size))
            except MemoryError:
                return
            if address is None:
                return
            yield address

    def _take_pinned(self) -> int | None:
        if self._staging is None or (lease := self._staging.take_buffer(self._size)) is None:
            return None
        self.owners.append(lease)
        return lease.block.address

    def _keep(self, pages: Array) -> int:
        address = _Address(address_of(pages))
        address.pages = pages
        self.owners.append(address)
        return address


class _Address(int):
    """The address of a pageable buffer, which lasts as long as this does."""

    pages: Array


def running_total(progress: Callable[[int, int], object] | None, total: int) -> Callable[[int], None]:
    """A `report` that calls the user's `progress(done, total)`."""
    done = 0

    def report(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress is not None:
            progress(done, total)

    return report


def new_scratch(nbytes: int) -> Array:
    """Whole pages that cost nothing until touched. They are shared, as a direct read needs across a fork."""
    return reclaiming(partial(_map_pages, nbytes))


def _map_pages(nbytes: int) -> Array:
    try:
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
    except OSError as error:
        raise MemoryError(f"cannot map a buffer of {nbytes:,} bytes ({error.strerror})") from None
