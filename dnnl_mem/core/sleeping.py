"""Putting a pool's device memory to sleep, and waking it at the same addresses.

Invariants:

- The gate refuses the pool's memory from the first step of `sleep` to the last step of `wake`.
- `pool.kept` is `None` while the blocks' bytes are in their own memory. Once it is set, that memory may be
  in any state, and the bytes are in each block's `saved`, or were not wanted.
- Unmapped pages keep their bytes until they are destroyed, so a sleep can be undone until then.
- Each step may be repeated. So wherever either call stops, even in its undoing, a later `wake` loses nothing.
- Memory that the system pages on demand is never unmapped. Its bytes stay in place, or are discarded.
- A sleep that does not keep the blocks still saves what is `always_kept` of each, on every engine. A wake
  puts that back last, over the zeros of `zero_init`.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cache, partial
from operator import index, itemgetter

import numpy as np

from dnnl_mem.core import addresses
from dnnl_mem.core.state import Core
from dnnl_mem.drivers.base import HUGE_PAGE, Direction
from dnnl_mem.errors import Error, InvalidArgumentError
from dnnl_mem.layout import host
from dnnl_mem.pool.arena import round_up
from dnnl_mem.pool.page_table import PageTable
from dnnl_mem.pool.pool_heap import PoolHeap
from dnnl_mem.pool.pools import new_array
from dnnl_mem.pool.state import PoolState
from dnnl_mem.runtime import access
from dnnl_mem.runtime.lease import Block, Lease, Ranges, Saved
from dnnl_mem.transfer.cutter import cut
from dnnl_mem.transfer.ends import DeviceEnd, End, HostEnd

_UP, _DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
_BYTE = np.dtype(np.uint8)
# Neighbouring blocks within one such cell are saved as one piece. No page is smaller than a cell.
_CELL = 64 << 10


def sleep(core: Core | None, pool: PoolState, keep: bool) -> int:
    """Return how many bytes the pool could not give back. `core` is `None` once no memory is live."""
    pool.check_can_sleep()
    # Wait for the calls in progress before taking the pool's lock, which their callbacks may need.
    access.let_calls_finish(pool.sleep)
    return pool.exclusively(partial(_sleep, core, pool, keep))


def wake(core: Core | None, pool: PoolState) -> None:
    pool.exclusively(partial(_wake, core, pool))


def _sleep(core: Core | None, pool: PoolState, keep: bool) -> int:
    if pool.kept is None:
        try:
            access.fall_asleep(pool.sleep, partial(_mark_asleep, pool))
            access.wait_until_idle(
                _leases(pool), [each for heap in pool.device_heaps() for each in heap.users()]
            )
            if core is not None:
                # A graph may be replayed on any queue.
                if any(lease.origin.sleep is pool.sleep for lease in access.held_by_graphs()):
                    core.unknown_queues.wait()
                core.pools.trim(pool.heaps)
            for heap in pool.device_heaps():
                heap.begin_sleep()
            if core is not None:
                _make_room(pool, keep)
                _move(core, pool, _DOWN)
            pool.kept = keep
            for heap, table in _page_tables(pool):
                heap.change(table.unmap_all)
        except BaseException:
            _undo_sleep(core, pool)
            raise
    else:
        _drop_pages(core, pool)
    _release_memory(pool)
    if pool.context.driver.demand_paging:
        return 0
    return sum(heap.placement.reserved for heap in pool.device_heaps())


def _wake(core: Core | None, pool: PoolState) -> None:
    if pool.kept is not None and core is not None:
        try:
            needed = sum(lease.block.nbytes for lease in _leases(pool))
            core.pools.insist(pool, pool.device_kind, needed, partial(_map_new_pages, core, pool))
            access.note_woken(core.service, _written_ranges(pool))
            if pool.settings.zero_init and not pool.kept:
                _zero(core, pool)
            _move(core, pool, _UP)
        except BaseException:
            _drop_pages_quietly(core, pool)
            raise
    _mark_awake(pool)


def _mark_asleep(pool: PoolState) -> None:
    for heap in pool.device_heaps():
        if heap.shareable and (shared := [lease.block.address for lease in heap.leases()]):
            raise InvalidArgumentError(
                f"{pool.name} cannot sleep: other processes may be using its shareable memory at "
                f"{shared[0]:#x}; drop that here and in them, or allocate it from another pool"
            )
    if (pinned := addresses.pinned_in(pool.sleep)) is not None:
        raise InvalidArgumentError(
            f"{pool.name} cannot sleep while another engine has pinned its memory at {pinned:#x}; "
            "drop that pin first"
        )
    pool.sleep.asleep = True


def _undo_sleep(core: Core | None, pool: PoolState) -> None:
    try:
        for heap, table in _page_tables(pool):
            if table.loose:
                heap.change(table.map_back)
    except Error:
        _drop_pages_quietly(core, pool)
    else:
        _mark_awake(pool)


def _mark_awake(pool: PoolState) -> None:
    pool.kept = None
    for heap in pool.device_heaps():
        heap.end_sleep()
    pool.ledger.count_again(pool.device_kind)
    pool.sleep.asleep = False


def _release_memory(pool: PoolState) -> None:
    """Destroy the unmapped pages; or discard what is paged on demand, except for blocks that are kept."""
    for heap, table in _page_tables(pool):
        heap.change(table.destroy_loose)
    for heap in pool.device_heaps():
        if pool.context.driver.demand_paging:
            kept = sorted((block.address, block.size) for block, _ in heap.all_blocks()) if pool.kept else []
            heap.change(partial(heap.placement.discard_all_but, kept))
        heap.collect(None)
    if pool.context.driver.demand_paging:
        pool.ledger.set_aside(pool.device_kind)


def _drop_pages(core: Core | None, pool: PoolState) -> None:
    """Give back the pages that an earlier attempt to sleep or wake has left."""
    if core is not None and any(table.mapped or table.loose for _, table in _page_tables(pool)):
        core.pools.wait_for_kept()
        for heap, table in _page_tables(pool):
            heap.change(table.unmap_all)
        _release_memory(pool)


def _drop_pages_quietly(core: Core | None, pool: PoolState) -> None:
    # If the driver refuses this too, the next attempt gives the pages back.
    with contextlib.suppress(Error):
        _drop_pages(core, pool)


def _map_new_pages(core: Core, pool: PoolState) -> None:
    def cover(heap: PoolHeap, table: PageTable) -> None:
        ranges = [(block.address, _paged_size(heap, block)) for block, _ in heap.all_blocks()]
        table.cover(sorted(each for each in ranges if each[1]))

    _drop_pages(core, pool)
    for heap, table in _page_tables(pool):
        heap.change(partial(cover, heap, table))


def _page_tables(pool: PoolState) -> list[tuple[PoolHeap, PageTable]]:
    """The heaps whose pages are unmapped while the pool sleeps, each with its table."""
    heaps = [] if pool.context.driver.demand_paging else pool.device_heaps()
    return [(heap, table) for heap in heaps if (table := heap.placement.table) is not None]


def _paged_size(heap: PoolHeap, block: Block) -> int:
    return heap.placement.paged_size(block.nbytes, block.size, block.size_class)


def _written_ranges(pool: PoolState) -> Iterator[tuple[int, int]]:
    # A piece that was saved whole may also bring back neighbours that have been dropped.
    pieces = [each.block.saved[0] if pool.kept else each.block for each in _paged_leases(pool)]
    yield from {piece.address: piece.nbytes for piece in pieces}.items()


def _leases(pool: PoolState) -> list[Lease]:
    return [lease for heap in pool.device_heaps() for lease in heap.leases()]


def _paged_leases(pool: PoolState) -> list[Lease]:
    """The leases that lose their bytes when the pages are destroyed, in order of address."""
    leases = (
        each for heap, _ in _page_tables(pool) for each in heap.leases() if _paged_size(heap, each.block)
    )
    return sorted(leases, key=lambda lease: lease.block.address)


def _zero(core: Core, pool: PoolState) -> None:
    # A queue of its own, since the service queue may be busy with a framework's work, or being captured.
    queue, leases = core.queues.create(), _leases(pool)

    def zero() -> None:
        for block in [lease.block for lease in leases if lease.block.nbytes]:
            core.driver.fill(queue.handle, block.address, b"\0", block.nbytes)
        queue.wait()

    try:
        access.on_private_queues([queue], zero, leases)
    finally:
        leases.clear()


def _move(core: Core, pool: PoolState, direction: Direction) -> None:
    """Copy the live blocks' saved pieces to the host, or put them back."""
    leases, host_only = _leases(pool), core.driver.traits.host_only
    try:
        pairs: list[tuple[End, End]] = []
        for address, nbytes, saved in sorted({piece[:3] for lease in leases for piece in lease.block.saved}):
            layout = (_BYTE, (nbytes,))
            ours = HostEnd(address, *layout) if host_only else DeviceEnd(core.driver, address, *layout)
            theirs = HostEnd(saved, *layout)
            pairs.append((ours, theirs) if direction is _UP else (theirs, ours))
        if total := sum(dst.nbytes for dst, _ in pairs):
            core.router.scheduler.run(partial(cut, pairs), total, None if host_only else direction, leases)
    finally:
        # An exception's traceback keeps this frame, and must not keep memory with it.
        leases.clear()


def _make_room(pool: PoolState, keep: bool) -> None:
    """Allocate the host memory for the pieces that are to be saved of each live block."""
    # Many blocks may share one function, and it may be slow.
    ask = cache(_ask)
    for block, functions in [(lease.block, getattr(lease, "always_kept", ())) for lease in _leases(pool)]:
        block.saved = ()
        if not keep:
            wanted = _merged(each for ranges in functions for each in _within(block, ask(ranges)))
            block.saved = tuple(_new_piece(*each) for each in wanted)
    for group in _neighbours([lease.block for lease in _paged_leases(pool)] if keep else []):
        piece = _new_piece(group[0].address, group[-1].address + group[-1].nbytes)
        for block in group:
            block.saved = (piece,)


def _ask(ranges: Ranges) -> list[tuple[int, int]]:
    given = ranges()
    try:
        pairs = [(index(start), index(end)) for start, end in given]
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"a function given to keep_during_sleep must give pairs of addresses: {error}"
        ) from None
    if any(end < start for start, end in pairs):
        raise InvalidArgumentError(
            "a function given to keep_during_sleep gave an end before its start; give addresses, not sizes"
        )
    return _merged(pairs)


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def _new_piece(start: int, end: int) -> Saved:
    nbytes = end - start
    # The chunks then lie in whole huge pages, which are quicker to fault in and to free.
    # The last huge page may be mostly waste, so small pieces are not aligned.
    alignment = HUGE_PAGE if nbytes >= 16 * HUGE_PAGE else 1
    array = new_array((nbytes + alignment - 1,), _BYTE)
    return Saved(start, nbytes, round_up(host.address_of(array), alignment), array)


def _within(block: Block, ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    low, high = block.address, block.address + block.nbytes
    first, last = bisect_right(ranges, low, key=itemgetter(1)), bisect_left(ranges, high, key=itemgetter(0))
    return [(max(start, low), min(end, high)) for start, end in ranges[first:last]]


def _neighbours(blocks: list[Block]) -> Iterator[list[Block]]:
    group: list[Block] = []
    for block in blocks:
        if group and (
            block.address != group[-1].address + group[-1].size
            or (block.address + block.nbytes - 1) // _CELL != group[0].address // _CELL
        ):
            yield group
            group = []
        group.append(block)
    if group:
        yield group
