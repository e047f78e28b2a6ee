"""The blocks of one kind that are reused in the order of one queue.

A block goes round: leased -> `_returned` -> `_parked` -> free. Invariants:

- Dropping a lease runs no Python code: the weak reference's callback is a C call that puts the block in
  `_returned`. It takes no lock, calls no driver and cannot swallow a Ctrl-C. Only a heap that must give
  memory back promptly adds a Python step, and that never waits for the lock.
- Whoever pops a block from `_returned` owns it, so taking back the last block dropped needs no lock.
- A block stays parked until its guests have finished with it, or home has been ordered after them.
- `_blocks`, and what `Segments` and `Pages` own, are the truth. Everything else is derived, and is rebuilt
  when `_dirty` shows that a change was interrupted.
- The collector may re-enter us on the thread that holds the lock. `_busy` shows that, and such a call
  leaves this heap alone.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import ref

from dnnl_mem.errors import DeviceLostError, OutOfMemoryError
from dnnl_mem.pool.pages import PAGED, Pages
from dnnl_mem.pool.policy import GRANULE, MIB, MIN_ALIGNMENT, Policy, Supply
from dnnl_mem.pool.segments import DEDICATED, Segments
from dnnl_mem.runtime import backlog, fork
from dnnl_mem.runtime.lease import Block, Lease, Origin
from dnnl_mem.runtime.locks import if_free
from dnnl_mem.runtime.queue import Queue, busy_guests
from dnnl_mem.runtime.roster import Roster

T = TypeVar("T")

# Making home wait for a guest couples the two, so the heap grows instead until this much is parked.
_PARKED_FLOOR = 32 * MIB
_PARKED_SHARE = 16


class Usage(NamedTuple):
    requested: int = 0
    blocks: int = 0
    pending: int = 0
    cached: int = 0
    largest_free: int = 0


class Heap(Origin):
    def __init__(self, supply: Supply, policy: Policy, home: Queue | None, siblings: Roster[Heap]) -> None:
        super().__init__(supply.context, supply.kind, home)
        self.supply = supply
        self.retired = False
        self._policy = policy
        self._siblings = siblings
        self._padding = supply.context.driver.traits.tail_padding
        self._segments = Segments(supply, policy)
        memory = supply.context.driver.virtual_memory
        self._pages = Pages(supply, memory) if policy.paged and memory is not None else None
        self._blocks: dict[int, Block] = {}
        self._starts: list[int] = []
        self._returned: dict[Block, object] = {}
        # Popping through a `for` leaves no gap before the block has a name, in which Ctrl-C could lose it.
        self._pop_returned = iter(self._returned.popitem, None)
        self._parked: dict[Block, None] = {}
        # Guests of blocks that will not be reused; their memory is freed once these have passed too.
        self._departed: dict[Queue, None] = {}
        self._requested = self._carved = self._peak = 0
        self._lock = threading.RLock()
        self._busy = self._dirty = False
        self._on_drop: Callable[[Block, object], object] = self._returned.__setitem__
        self._acts_on_free = policy.acts_on_free
        if self._acts_on_free:
            self._on_drop = partial(_drop_and_settle, ref(self))
        self.context.finalize(
            self, _demolish, self._blocks, self._segments, self._pages, home, self._departed
        )
        siblings.add(self)
        fork.watch(self)

    def take(self, nbytes: int) -> Lease | None:
        """`allocate` with default arguments, for speed."""
        if self._returned:
            try:
                for block, _ in self._pop_returned:
                    try:
                        if block.key == nbytes:
                            lease = Lease()
                            lease.block = block
                            lease.origin = self
                            block.watch = ref(lease, block.put)
                            return lease
                    except BaseException:
                        if block.watch() is None:
                            self._returned[block] = None
                        raise
                    self._returned[block] = None
                    break
            except KeyError:
                pass
        return self.allocate(nbytes, MIN_ALIGNMENT)

    def allocate(self, nbytes: int, alignment: int, grow: bool = True) -> Lease | None:
        """Lease a block. `None` means that this heap is retired, or busy further up this thread's stack."""
        with self._lock:
            if self._busy or (self.retired and grow):
                return None
            try:
                self._busy = True
                self._begin()
                size = (nbytes + self._padding + GRANULE - 1) & -GRANULE
                limit = self._policy.max_poolable
                dedicated = limit is not None and nbytes > limit
                place = None if dedicated else self._fit(size, alignment, not grow)
                if place is None and not grow:
                    self._dirty = False
                    return None
                address, band = place or self._grow(size, alignment, dedicated)
                block = Block(address, nbytes, size, band)
                block.put = partial(self._on_drop, block)
                lease = Lease()
                lease.block = block
                lease.origin = self
                block.watch = ref(lease, block.put)
                self._blocks[address] = block
                block.key = 0 if dedicated else nbytes
                insort(self._starts, address)
                self._requested += nbytes
                self._carved += size
                if self._carved > self._peak:
                    self._peak = self._carved
                self._dirty = False
                return lease
            finally:
                self._busy = False

    def spare(self, nbytes: int, alignment: int) -> Lease | None:
        """Lease a block only if one is free already, even in a retired heap. May block."""
        lease = self.allocate(nbytes, alignment or 1, grow=False)
        if lease is not None:
            for guest in self._departed.copy():
                guest.wait()
        return lease

    def find(self, address: int) -> Lease | bool:
        """The live lease that holds `address`; failing that, whether the address is this heap's at all."""
        with self._lock:
            if self._dirty or self._busy:
                blocks = [block for block in self._blocks.copy().values() if block.address <= address]
                block = max(blocks, key=lambda block: block.address, default=None)
            else:
                at = bisect_right(self._starts, address)
                block = self._blocks[self._starts[at - 1]] if at else None
            if block is not None and address < block.address + block.nbytes:
                return block.watch() or True
            if self._pages is not None and self._pages.contains(address):
                return True
            return not self._dirty and self._segments.contains(address)

    def blocks(self) -> list[Block]:
        """The blocks that are leased or parked."""
        self._locked(self._free_passed)
        return list(self._blocks.copy().values())

    def usage(self) -> Usage:
        return self._locked(self._usage) or Usage()

    def idle_bytes(self) -> int:
        """Memory that holds no block and could go back to the driver. Never waits for the lock."""
        pages = self._pages
        return (
            if_free(self._lock, lambda: self._segments.idle_bytes + (pages.idle_bytes if pages else 0)) or 0
        )

    def trim(self) -> None:
        """Wait for the parked blocks, then start freeing all idle memory."""
        waiting = self._locked(lambda: {block: busy_guests(block) for block in self._parked}) or {}
        for guest in {guest for guests in waiting.values() for guest in guests}:
            guest.wait()

        def release_idle() -> None:
            for block in waiting.keys() & self._parked.keys():
                self._free(block)
            _release_idle(self._segments, self._pages, self.home, self._departed)
            self._peak = self._carved

        self._locked(release_idle)

    def retire(self) -> None:
        """Stop caching: free what is idle now, and the rest as it is dropped. Finalizers may call this."""
        self.retired = True
        self._on_drop = partial(_drop_and_settle, ref(self))
        for block in self._blocks.copy().values():
            if (lease := block.watch()) is not None:
                block.put = partial(self._on_drop, block)
                block.watch = ref(lease, block.put)
        self.settle()

    def settle(self) -> None:
        """Act on dropped blocks now, unless someone holds the lock; then their next call does."""
        if_free(self._lock, partial(self._locked, lambda: None))

    def _locked(self, action: Callable[[], T]) -> T | None:
        with self._lock:
            if self._busy:
                return None
            try:
                self._busy = True
                self._begin()
                result = action()
                self._dirty = False
                return result
            finally:
                self._busy = False

    def _begin(self) -> None:
        """Start a change: repair an interrupted one, then collect the blocks dropped since."""
        if self._dirty:
            self._rebuild()
        self._dirty = True
        if self._returned:
            try:
                for block, _ in self._pop_returned:
                    self._parked[block] = None
                    if block.guests is None or not busy_guests(block):
                        self._free(block)
                    elif block.band == DEDICATED:
                        self._depart(block)
                    if not self._returned:
                        break
            except KeyError:
                pass
        if self.retired or self._acts_on_free:
            self._give_back()

    def _give_back(self) -> None:
        if self.retired:
            for block in list(self._parked):
                self._depart(block)
            _release_idle(self._segments, self._pages, self.home, self._departed)
            return
        allowed: float = math.inf
        if (cap := self._policy.max_idle) is not None:
            allowed = max(0, cap - sum(heap.idle_bytes() for heap in self._siblings if heap is not self))
        queues = _queues(self.home, self._departed)
        self._segments.enforce(allowed, queues)
        if self._pages is not None and cap is not None:
            self._pages.release_idle(queues, keep=max(0, allowed - self._segments.idle_bytes))
        self._departed.clear()

    def _depart(self, block: Block) -> None:
        self._departed.update(dict.fromkeys(busy_guests(block)))
        self._free(block)

    def _free(self, block: Block) -> None:
        address = block.address
        if self._blocks.get(address) is block:
            del self._blocks[address]
            del self._starts[bisect_left(self._starts, address)]
            self._requested -= block.nbytes
            self._carved -= block.size
            if block.band == PAGED:
                self._pages.free.give(address, block.size)  # type: ignore[union-attr]
            else:
                self._segments.give(address, block.size, block.band)
        del self._parked[block]
        block.put = block.guests = block.tenant = None

    def _fit(self, size: int, alignment: int, any_band: bool = False) -> tuple[int, int] | None:
        if self._pages is not None:
            address = self._pages.free.take(size, alignment)
            if address is not None:
                return address, PAGED
        return self._segments.take(size, alignment, any_band)

    def _grow(self, size: int, alignment: int, dedicated: bool) -> tuple[int, int]:
        backlog.reap()
        if dedicated:
            return self._segments.grow(size, alignment, dedicated=True, exact=True)
        if self._parked:
            pending = sum(block.size for block in self._parked)
            self._unpark(force=pending > max(_PARKED_FLOOR, self._peak // _PARKED_SHARE))
            if place := self._fit(size, alignment):
                return place
        peak = max(self._peak, self._carved + size)
        try:
            if self._pages is None:
                self._segments.make_way(size, peak, _queues(self.home, {}))
                return self._segments.grow(size, alignment, dedicated=False, exact=False)
            self._pages.grow(size, alignment, peak, self.home)
        except OutOfMemoryError:
            self._unpark(force=True)
        # Short of memory, any band will do, and a small exact segment may fit where a page does not.
        return self._fit(size, alignment, any_band=True) or self._segments.grow(
            size, alignment, dedicated=False, exact=True
        )

    def _unpark(self, force: bool) -> None:
        """Free the parked blocks whose guests are idle; with `force`, order home after the others."""
        batch = {block: busy_guests(block) for block in self._parked}
        busy = {
            guest for guest in {guest for guests in batch.values() for guest in guests} if not guest.is_idle()
        }
        if force:
            for guest in busy:
                guest.wait() if self.home is None else guest.lead(self.home)
            busy.clear()
        for block, guests in batch.items():
            if busy.isdisjoint(guests):
                self._free(block)

    def _free_passed(self) -> None:
        """For reports. A declared use has no ticket to pass, so only its queue can say that it has ended."""
        with contextlib.suppress(DeviceLostError):
            self._unpark(force=False)

    def _usage(self) -> Usage:
        self._free_passed()
        pages = self._pages
        return Usage(
            requested=self._requested - sum(block.nbytes for block in self._parked),
            blocks=len(self._blocks) - len(self._parked),
            pending=sum(block.size for block in self._parked),
            cached=self._segments.reserved + (pages.reserved if pages else 0) - self._carved,
            largest_free=max(self._segments.largest_free, pages.free.largest if pages else 0),
        )

    def _rebuild(self) -> None:
        blocks = self._blocks
        self._parked = {block: None for block in self._parked if blocks.get(block.address) is block}
        self._starts = sorted(blocks)
        self._requested = sum(block.nbytes for block in blocks.values())
        self._carved = sum(block.size for block in blocks.values())
        used = [(address, blocks[address].size) for address in self._starts]
        self._segments.rebuild(used)
        if self._pages is not None:
            self._pages.rebuild(used)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._busy = False


def _drop_and_settle(
    watch: ref[Heap], block: Block, _: object, finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if (heap := watch()) is not None:
        heap._returned[block] = None
        if not (finalizing() or heap.context.forked):
            heap.settle()


def _queues(home: Queue | None, departed: dict[Queue, None]) -> list[Queue]:
    return [*departed] if home is None else [home, *departed]


def _release_idle(
    segments: Segments, pages: Pages | None, home: Queue | None, departed: dict[Queue, None]
) -> None:
    queues = _queues(home, departed)
    segments.release_idle(queues)
    if pages is not None:
        pages.release_idle(queues)


def _demolish(
    blocks: dict[int, Block],
    segments: Segments,
    pages: Pages | None,
    home: Queue | None,
    departed: dict[Queue, None],
) -> None:
    for block in blocks.values():
        departed.update(dict.fromkeys(busy_guests(block)))
        block.put = block.guests = block.tenant = None
    segments.rebuild([])
    if pages is not None:
        pages.rebuild([])
    _release_idle(segments, pages, home, departed)
