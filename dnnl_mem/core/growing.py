"""Growing a storage in place: checking that it may, mapping its new pages, and zeroing them."""

from __future__ import annotations

from functools import partial

from dnnl_mem.core.state import core_of
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.pool.growth import GrowingHeap
from dnnl_mem.pool.origin import PoolOrigin
from dnnl_mem.runtime import access
from dnnl_mem.runtime.lease import Lease, Span


def heap_of(lease: Lease) -> GrowingHeap:
    """Return the lease's heap. Raise unless the lease can grow and its pool is awake."""
    origin = lease.origin
    origin.context.check_process()
    access.check_awake(origin.sleep)
    if not (isinstance(origin, PoolOrigin) and isinstance(origin.heap, GrowingHeap)):
        raise InvalidArgumentError(
            "this storage cannot grow; allocate one that can with engine.allocate(nbytes, max_nbytes=...)"
        )
    return origin.heap


def prepare(span: Span, nbytes: int) -> bool:
    """Give a storage's block the memory for `nbytes`, or return `False` if it has them already.

    The caller holds the pool's lock until it has set the new size of both.
    """
    lease, address, size, read_only = span
    heap, block, core = heap_of(lease), lease.block, core_of(lease)
    if (address, size) != (block.address, block.nbytes):
        raise InvalidArgumentError(
            f"this storage has {size} of its allocation's {block.nbytes} bytes, and only one that has them "
            "all can grow; keep the storage that was allocated, or that grew last"
        )
    if read_only:
        raise InvalidArgumentError("cannot grow a read-only alias; grow the storage that was allocated")
    if nbytes > block.max_nbytes:
        raise InvalidArgumentError(
            f"cannot grow to {nbytes} bytes: the storage was allocated with max_nbytes={block.max_nbytes}"
        )
    if nbytes <= size:
        return False
    if heap.pool.settings.zero_init:
        # Each replay would zero the new bytes again.
        access.check_can_wait(core.queue_for(lease), "zero what a storage gains by growing")
    core.pools.insist(heap.pool, heap.kind, nbytes, partial(heap.back, block, nbytes))
    if heap.pool.settings.zero_init:
        _zero(lease, address + size, nbytes - size)
    return True


def announce(lease: Lease, old_nbytes: int) -> None:
    for observer in core_of(lease).pools.observers:
        observer.allocated(lease, heap_of(lease).pool.name, old_nbytes)


def _zero(lease: Lease, address: int, nbytes: int) -> None:
    core = core_of(lease)
    queue = core.queue_for(lease)
    access.zero(queue, lease, address, nbytes)
    if queue is not lease.origin.home:
        queue.wait()
    # A guest waits for home only before its first use.
    for guest in (lease.block.guests or {}).copy():
        if not guest.backlog.handed_back:
            guest.wait_for(queue)
