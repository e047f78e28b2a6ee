"""Cached pinned memory that stands in for device memory, under one limit.

Invariants:

- A staging block that has been dropped is idle: whoever queues work on one keeps its lease until that
  work has ended. So these heaps have no home queue, and any queue may use any block.
- But a mapped array lies in staging, and a framework may read it asynchronously. So the frameworks' queues,
  and those that use the mapped memory, are the block's guests. Whoever takes it next looks whether they are
  idle, and takes another block if not.
- Running out is no error. Callers then go without, more slowly.
- The scheduler's buffers have their own share, so that open maps cannot starve them.
"""

from __future__ import annotations

from functools import partial

from dnnl_mem._interrupts import WeakList
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import OutOfMemoryError
from dnnl_mem.pool.heap import Heap
from dnnl_mem.pool.ledger import Ledger
from dnnl_mem.pool.origin import PoolOrigin, open_origin
from dnnl_mem.pool.policy import MIB, Policy, Provider
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue

_BUFFERS_BYTES = 120 * MIB
_BUFFERS_SHARE = 4
# Pinning several buffers at once is quicker, above all beside a busy thread.
_BUFFERS_SLABS = 5


class Staging:
    """One engine's pinned memory for maps, small copies and large transfers."""

    def __init__(self, context: Context, limit: int, heaps: WeakList[Heap]) -> None:
        self._context = context
        self._heaps = heaps
        self.ledger = Ledger()
        self.buffer_limit = min(_BUFFERS_BYTES, limit // _BUFFERS_SHARE)
        self._general = self._new_heap(Ledger(limit - self.buffer_limit, self.ledger), Policy())
        slabs = Policy(min_slab=self.buffer_limit // _BUFFERS_SLABS)
        self._buffers = self._new_heap(Ledger(self.buffer_limit, self.ledger), slabs)

    @property
    def reserved(self) -> int:
        return self.ledger.reserved[Kind.HOST]

    def take(
        self, nbytes: int, copied_on: Queue | None = None, idle: set[object] | None = None
    ) -> Lease | None:
        """A block for the host to write; or, which is quicker, for a copy on the given queue.

        The queues that turn out to be idle are added to `idle`, so that the caller need not ask again.
        """
        while True:
            try:
                lease = self._general.take(nbytes) or self._take_uncached(self._general, nbytes)
            except OutOfMemoryError:
                lease = _take_after_trim(self._general, nbytes)
            if lease is None or (readers := lease.block.guests) is None:
                return lease
            for reader in readers:
                if not reader.exposed or reader is copied_on:
                    pass
                elif reader.is_quiet():
                    if idle is not None:
                        idle.add(reader)
                elif not reader.probe():
                    lease.block.mark_noted()
                    break
            else:
                lease.block.guests = None
                return lease
            del lease

    def forget(self, queue: Queue) -> None:
        """Stop asking after a borrowed queue, which its owner may now destroy."""
        for heap in self._heaps:
            for block, _ in heap.all_blocks():
                if (readers := block.guests) is not None and queue in readers:
                    block.guests = {each: ticket for each, ticket in readers.items() if each is not queue}

    def take_buffer(self, nbytes: int) -> Lease | None:
        try:
            return self._buffers.take(nbytes) or self._take_uncached(self._buffers, nbytes)
        except OutOfMemoryError:
            return _take_after_trim(self._buffers, nbytes)

    def retire(self) -> None:
        self._general.heap.retire()
        self._buffers.heap.retire()

    def _new_heap(self, ledger: Ledger, policy: Policy) -> PoolOrigin:
        driver = self._context.driver
        allocate, free = partial(driver.allocate, Kind.HOST), partial(driver.free, Kind.HOST)
        heap = Heap(Provider(self._context, Kind.HOST, ledger, allocate, free), policy, self._heaps)
        self._heaps.add(heap)
        return open_origin(heap, None)

    def _take_uncached(self, origin: PoolOrigin, nbytes: int) -> Lease | None:
        """For a closed engine, and for a finalizer that runs in the middle of the heap's own work."""
        return self._new_heap(origin.heap.provider.ledger, Policy(max_poolable=0)).take(nbytes)


def _take_after_trim(origin: PoolOrigin, nbytes: int) -> Lease | None:
    heap = origin.heap
    ledger = heap.provider.ledger
    assert ledger.limit is not None
    if nbytes > ledger.limit - ledger.reserved[Kind.HOST] + heap.idle_bytes():
        return None
    heap.trim()
    try:
        return origin.take(nbytes)
    except OutOfMemoryError:
        return None
