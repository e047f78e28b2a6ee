"""The origin of pooled leases, and the quick way to a block.

    lease  ->  PoolOrigin  ->  Heap  ->  Cache

An origin and a cache both stand for one queue in one heap, but references must run one way. A lease keeps
its heap and its engine alive through the origin. The heap, and the finalizer that frees its memory, hold the
caches. If a cache were also the origin, that finalizer would keep the heap alive for ever.
"""

from __future__ import annotations

from weakref import ref

from dnnl_mem.drivers.groups import Checker
from dnnl_mem.pool.heap import Heap
from dnnl_mem.pool.policy import MIN_ALIGNMENT
from dnnl_mem.runtime.lease import Lease, Origin
from dnnl_mem.runtime.queue import Queue


class PoolOrigin(Origin):
    """What all the leases that one queue takes from one heap have in common."""

    __slots__ = ("cache", "heap")

    def __init__(self, heap: Heap, home: Queue | None) -> None:
        super().__init__(heap.context, heap.kind, home, pooled=True)
        self.heap = heap
        self.cache = heap.open_cache(home)

    def take(self, nbytes: int, alignment: int = 0) -> Lease | None:
        """Lease the block dropped last if it suits, which needs no lock. If not, call `Heap.allocate`."""
        cache = self.cache
        if cache.returned:
            try:
                for block, _ in cache.pop_returned:
                    try:
                        if block.reusable_for == nbytes and not (alignment and block.address % alignment):
                            lease = Lease()
                            lease.block = block
                            lease.origin = self
                            block.watch = ref(lease, block.on_drop)
                            return lease
                    except BaseException:
                        if block.watch() is None:
                            cache.returned[block] = None
                        raise
                    cache.returned[block] = None
                    break
            except KeyError:
                pass
        return self.heap.allocate(self, cache, nbytes, alignment or MIN_ALIGNMENT)


class _CheckedOrigin(PoolOrigin):
    """Tells the driver's checker of each lease. As a subclass, it costs other drivers nothing."""

    __slots__ = ("_announce", "_stream")

    def __init__(self, heap: Heap, home: Queue | None, checker: Checker) -> None:
        super().__init__(heap, home)
        self._announce, self._stream = checker.lease, None if home is None else home.handle

    def take(self, nbytes: int, alignment: int = 0) -> Lease | None:
        lease = PoolOrigin.take(self, nbytes, alignment)
        if lease is not None:
            # Not `block.watch`: while that lives, its callback returns the block.
            self._announce(lease.block.address, nbytes, ref(lease), self._stream)
        return lease


def open_origin(heap: Heap, home: Queue | None) -> PoolOrigin:
    checker = heap.context.driver.checker
    return PoolOrigin(heap, home) if checker is None else _CheckedOrigin(heap, home, checker)
