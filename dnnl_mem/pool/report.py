"""Saying where memory went: totals, the list of blocks, and the out-of-memory message."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from types import FrameType

import attrs

from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import OutOfMemoryError
from dnnl_mem.pool.ledger import Ledger
from dnnl_mem.pool.pool_heap import PoolHeap
from dnnl_mem.pool.state import PoolState
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.ordering import busy_guests

_HOLDERS_NAMED = 5


@attrs.frozen(kw_only=True)
class Stats:
    """The memory of one kind, in bytes unless said otherwise."""

    requested: int
    """What the live allocations asked for."""
    reserved: int
    """Held from the driver."""
    peak_reserved: int
    """The most that `reserved` has been."""
    cached: int
    """Reserved and free to be allocated again."""
    pending: int
    """Dropped, but not reused until another stream has finished with it."""
    largest_free: int
    """The largest cached block."""
    allocations: int
    """The number of live allocations."""
    staging: int
    """Pinned for maps and transfers, apart from the pools and under `staging_limit`; of `host` only."""
    available: int | None
    """What the device itself has free; `None` for `host`, and where the driver cannot tell."""


@attrs.frozen(kw_only=True)
class BlockInfo:
    """One allocation in a snapshot."""

    address: int
    """Where it starts."""
    nbytes: int
    """Its size."""
    kind: Kind
    """Where it lives."""
    pool: str
    """The `name` of its pool."""
    stream: int
    """The native handle of the stream that it was allocated on."""
    tag: str | None
    """The `tag` that it was allocated with."""
    call_site: str | None
    """`file:line in function`, if call sites were being tracked when it was allocated."""
    held_by: tuple[str, ...]
    """What keeps it from being reused.

    Any of `"map"`, `"mapped array"`, `"export"`, `"graph"` and `"queued work"`. `"storage"`, which includes
    views, appears when none of the first four does.
    """


def stats(
    heaps: Iterable[PoolHeap], ledger: Ledger, kind: Kind, staging: int = 0, available: int | None = None
) -> Stats:
    usages = [heap.usage() for heap in heaps if heap.kind is kind]
    return Stats(
        requested=sum(usage.requested for usage in usages),
        reserved=ledger.reserved[kind],
        peak_reserved=ledger.peak[kind],
        cached=sum(usage.cached for usage in usages),
        pending=sum(usage.pending for usage in usages),
        largest_free=max((usage.largest_free for usage in usages), default=0),
        allocations=sum(usage.blocks for usage in usages),
        staging=staging,
        available=available,
    )


def snapshot(heaps: Iterable[PoolHeap], holders: Iterable[tuple[Lease | None, str]]) -> list[BlockInfo]:
    """The blocks that are not free, largest first."""
    roles: defaultdict[int, set[str]] = defaultdict(set)
    for lease, role in holders:
        if lease is not None:
            roles[id(lease.block)].add(role)
    found = []
    for heap in heaps:
        for block, cache in heap.blocks():
            # Storages are too quick to count; a lease that nothing else holds must be held by one.
            held_by = sorted(roles.get(id(block), ["storage"] if block.watch() is not None else []))
            if busy_guests(block):
                held_by.append("queued work")
            if held_by:
                found.append(
                    BlockInfo(
                        address=block.address,
                        nbytes=block.nbytes,
                        kind=heap.kind,
                        pool=heap.pool.name,
                        stream=cache.queue.handle if cache.queue else 0,
                        tag=block.tag,
                        call_site=block.site,
                        held_by=tuple(held_by),
                    )
                )
    return sorted(found, key=lambda info: (-info.nbytes, info.address))


def out_of_memory(
    pool: PoolState, heaps: Iterable[PoolHeap], kind: Kind, nbytes: int, reason: str
) -> OutOfMemoryError:
    totals = stats(pool.heaps, pool.ledger, kind)
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    holding = [heap for heap in heaps if not (heap.kind is Kind.DEVICE and heap.pool.sleep.asleep)]
    for info in snapshot([heap for heap in holding if heap.kind is kind], ()):
        label = repr(info.tag[:80]) if info.tag is not None else info.call_site or "untagged"
        label += "" if info.pool == pool.name else f" in {info.pool}"
        sizes[label] += info.nbytes
        counts[label] += 1
    holders = ", ".join(
        f"{label}: {size} bytes in {counts[label]}" for label, size in sizes.most_common(_HOLDERS_NAMED)
    )
    error = OutOfMemoryError(
        f"out of {kind} memory on {pool.context.driver.info.name} ({reason}): requested {nbytes} bytes; "
        f"{pool.name} has {totals.requested} live, {totals.cached} cached, and a largest free block of "
        f"{totals.largest_free}. Biggest holders: {holders or 'none'}. Drop some storages or ask for less; "
        "engine.snapshot() lists them"
    )
    error.requested, error.live = nbytes, totals.requested
    error.cached, error.largest_free = totals.cached, totals.largest_free
    return error


class CallSites:
    """Notes on each block the line, outside this package, that allocated it."""

    def allocated(self, lease: Lease, pool: str, offset: int = 0) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__", "").startswith("dnnl_mem."):
            frame = frame.f_back
        if frame is not None and lease.block.site is None:
            lease.block.mark_noted()
            lease.block.site = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
