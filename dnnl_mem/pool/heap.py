"""The blocks of one pool and kind, for all queues.

A block is leased, then lies in its cache's `returned`, then is parked, and then is free. Invariants:

- Dropping a lease runs no Python code: the weak reference's callback is a C call that puts the block in
  `returned`. It takes no lock, calls no driver and cannot swallow a Ctrl-C. Only a heap that must give memory
  back promptly, and a queue that has closed, add a Python step, and that never waits for the lock.
- Only one thread can pop a block from `returned`, so taking back the last block dropped needs no lock.
- A block stays parked until its guests have finished with it, or its home has been ordered after them.
- Jobs ask for the same sizes again and again, so the primary queue (see `reuse.py`) leaves small blocks
  parked, as spares, and leases them again with no search. Any other change frees them first, as does growth.
- `_blocks`, and the memory that `Placement` holds, are the truth. Everything else is derived, and is rebuilt
  when `_dirty` shows that a change was interrupted.
- The collector may re-enter us on the thread that holds the lock. `_busy` shows that, and such a call
  leaves this heap alone.
"""

from __future__ import annotations

import contextlib
import math
import sys
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Container, Iterable
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple, TypeVar
from weakref import ref

from dnnl_mem import _os
from dnnl_mem._caller import finalizer
from dnnl_mem._interrupts import if_free
from dnnl_mem.drivers.base import CapturedError
from dnnl_mem.errors import DeviceLostError, Error, OutOfMemoryError
from dnnl_mem.pool.cache import Cache
from dnnl_mem.pool.ledger import ReclaimingError
from dnnl_mem.pool.placement import Place, Placement
from dnnl_mem.pool.policy import GRANULE, MIB, Policy, Provider
from dnnl_mem.pool.reuse import Reuse
from dnnl_mem.pool.segments import DEDICATED
from dnnl_mem.runtime import backlog, cleanup
from dnnl_mem.runtime.lease import Block, Lease, Origin
from dnnl_mem.runtime.ordering import busy_guests, end_use
from dnnl_mem.runtime.queue import Queue

T = TypeVar("T")

# Making home wait for a guest couples the two, so the heap grows instead until this much is parked.
_PARKED_FLOOR = 32 * MIB
_PARKED_SHARE = 16
# Caches are harvested in batches, so that their ranges can merge and yet a request need not ask every queue.
_CACHES_AT_ONCE = 32
# Larger spares would stand in the way of later requests, which would then have to move pages.
_LARGEST_SPARE = MIB // 2
_MOST_SPARES = 256


class Usage(NamedTuple):
    requested: int = 0
    blocks: int = 0
    pending: int = 0
    cached: int = 0
    largest_free: int = 0


class Heap:
    """Leases blocks, and frees them when their guests have finished. `Reuse` says who may have them next."""

    def __init__(
        self, provider: Provider, policy: Policy, siblings: Iterable[Heap], placement: Placement | None = None
    ) -> None:
        self.provider = provider
        self.context, self.kind = provider.context, provider.kind
        # It leases no more, and keeps no free memory. Any thread may set this, without the lock.
        self.retired = False
        self._policy = policy
        self._siblings = siblings
        self._padding = provider.context.driver.traits.tail_padding + GRANULE - 1
        self.placement = placement or Placement(provider, policy)
        self._reuse = Reuse(self.context, self.placement)
        # By address, each block and the cache of the queue that it was allocated on.
        self._blocks: dict[int, tuple[Block, Cache]] = {}
        # Their addresses in order, kept only once `find` has needed them.
        self._starts: list[int] | None = None
        self._parked: dict[Block, Cache] = {}
        # The small sizes that have been placed lately, and the spares of those that were placed twice.
        self._sizes: set[int] = set()
        self._spares: dict[int, list[Block]] = {}
        # Of the blocks: the bytes asked for; their sizes, spares apart; and the most that those have been.
        self._requested = self._carved = self._peak = 0
        self._lock = _os.new_lock()
        self._busy = self._dirty = False
        self._acts_on_free = policy.acts_on_free
        cleanup.when_dead(self.context, self, partial(_destroy, self._blocks, self._reuse))
        _os.watch_forks(self)

    def open_cache(self, queue: Queue | None) -> Cache:
        cache = Cache(queue)
        self._reuse.caches[cache] = None
        return cache

    def allocate(self, origin: Origin, cache: Cache, nbytes: int, alignment: int) -> Lease | None:
        """Lease a block. `None` means that this heap or cache has closed, or is busy further up the stack."""
        with self._lock:
            if self._busy or self.retired or cache.closed or self.placement.asleep:
                return None
            try:
                self._busy = True
                reuse, size, place = self._reuse, (nbytes + self._padding) & -GRANULE, None
                if self._dirty or self._acts_on_free or reuse.reuse_after or cache is not reuse.primary:
                    self._begin()
                    self._settle(cache)
                    if self.retired:
                        # `_settle` may have seen that too, and freed blocks that queues are still using.
                        self._dirty = False
                        return None
                    reuse.wait_before_reuse()
                else:
                    # The common case, inlined for speed: the primary queue of a heap that keeps everything.
                    self._dirty = True
                    if cache.returned:
                        self._collect(cache)
                    if nbytes <= _LARGEST_SPARE and (lease := self._take_spare(origin, nbytes, alignment)):
                        self._dirty = False
                        return lease
                    place = self.placement.take_first_choice(size, alignment, reuse.is_idle)
                address, size_class = place or self._place(cache, nbytes, size, alignment)
                block = Block(address, nbytes, size, size_class)
                if self._acts_on_free or self.retired or cache.closed:
                    block.on_drop = self._on_drop_collect(block, cache)
                else:
                    block.on_drop = partial(cache.returned.__setitem__, block)
                lease = Lease()
                lease.block = block
                lease.origin = origin
                block.watch = ref(lease, block.on_drop)
                self._blocks[address] = block, cache
                block.reusable_for = 0 if size_class == DEDICATED else nbytes
                if self._starts is not None:
                    insort(self._starts, address)
                cache.blocks += 1
                self._requested += nbytes
                self._carved += size
                # Other queues' dropped blocks still count as carved, until `_find` collects them.
                if self._carved > self._peak and cache is reuse.primary:
                    self._peak = self._carved
                self._dirty = False
                return lease
            except OutOfMemoryError:
                # A refusal leaves the tables whole, and a rebuild would wait for every queue.
                self._dirty = False
                raise
            finally:
                self._busy = False

    def find(self, address: int) -> Lease | None:
        """The live lease that holds `address`."""
        with self._lock:
            starts = self._starts
            if starts is None or self._dirty or self._busy:
                starts = sorted(self._blocks.copy())
                self._starts = self._starts if self._dirty or self._busy else starts
            at = bisect_right(starts, address)
            block = self._blocks[starts[at - 1]][0] if at else None
            return block.watch() if block is not None and address < block.address + block.nbytes else None

    def contains(self, address: int) -> bool:
        """Whether the address lies in this heap's memory, leased or free."""
        with self._lock:
            return self.placement.contains(address, intact=not self._dirty)

    def blocks(self) -> list[tuple[Block, Cache]]:
        """The blocks that are leased or parked."""
        self._locked(self._free_passed)
        return self.all_blocks()

    def all_blocks(self) -> list[tuple[Block, Cache]]:
        """Like `blocks`, but takes no lock, and so may include dropped blocks that could be freed."""
        return list(self._blocks.copy().values())

    def usage(self) -> Usage:
        return self._locked(self._usage) or Usage()

    def idle_bytes(self) -> int:
        """Memory that holds no block and could go back to the driver. Never waits for the lock."""
        return if_free(self._lock, lambda: self.placement.idle_bytes) or 0

    def trim(self) -> None:
        """Wait for the parked and cached blocks, without the lock, then start freeing all idle memory."""
        reuse = self._reuse

        def parked() -> dict[Block, list[Queue]]:
            self._settle_all()
            return {block: busy_guests(block) for block in self._parked}

        def harvest() -> list[Queue]:
            for block in waiting.keys() & self._parked.keys():
                self._free(block, self._parked[block])
            waiting.clear()
            for cache in reuse.caches.copy():
                reuse.harvest(cache)
            return [cache.queue for cache in reuse.caches.copy() if cache.queue and cache.has_ranges()]

        def release_idle() -> list[Queue]:
            harvest()
            self.placement.release_idle(reuse.defer)
            self._peak = self._carved
            return list(reuse.reuse_after)

        waiting = self._locked(parked) or {}
        captured = {guest for guest in set().union(*waiting.values()) if not guest.try_wait()}
        waiting = {block: guests for block, guests in waiting.items() if captured.isdisjoint(guests)}
        # A cache gives up one of its two generations for each wait.
        for step in (harvest, harvest, release_idle):
            for queue in self._locked(step) or ():
                queue.try_wait()
        self._locked(reuse.forget_passed)
        self._locked(self._settle_all)

    def retire(self, only: Cache | None = None) -> None:
        """Stop caching for one queue, whose memory goes to the others, or for all. Safe in a finalizer."""
        if only is None:
            self.retired = True
        else:
            only.closed = True
        if only is None or only.blocks:
            self._collect_when_dropped(only)
        self.collect(only)

    def collect(self, cache: Cache | None) -> None:
        """Act on the dropped blocks of one cache, or of all. If someone holds the lock, a later call does."""
        settle = self._settle_all if cache is None else partial(self._settle, cache)
        if_free(self._lock, partial(self._locked, settle))

    def _collect_when_dropped(self, only: Cache | None) -> None:
        for block, cache in self.all_blocks():
            if (only is None or cache is only) and (lease := block.watch()) is not None:
                # With no GIL the old weak reference may live on, and return the block a second time.
                block.mark_noted()
                block.on_drop = self._on_drop_collect(block, cache)
                block.watch = ref(lease, block.on_drop)

    def _on_drop_collect(self, block: Block, cache: Cache) -> Callable[[object], object]:
        """A callback that returns the block in C, where Ctrl-C cannot lose it, and then calls `collect`."""
        returning = map(cache.returned.__setitem__, repeat(block), repeat(None))
        return partial(
            next, zip(returning, iter(partial(_collect, ref(self), ref(cache)), True), strict=False)
        )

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
        """Start a change. If the last one was interrupted, repair that first."""
        if self._dirty:
            self._rebuild()
        self._dirty = True
        if self._spares:
            self._free_spares()

    def _collect(self, cache: Cache) -> None:
        """Free or park the blocks that a queue has dropped. The commonest `_free` is inlined for speed."""
        is_primary = cache is self._reuse.primary
        try:
            for block, _ in cache.pop_returned:
                if block.on_drop is None:
                    # It has been freed already; see `_collect_when_dropped`.
                    continue
                if not (is_primary and block.reusable_for) or block.guests is not None:
                    self._parked[block] = cache
                    is_unused = block.guests is None and block.undeclared is None
                    if is_unused or not end_use(block, cache.queue) or block.size_class == DEDICATED:
                        self._free(block, cache)
                elif block.nbytes in self._spares:
                    self._parked[block] = cache
                    self._carved -= block.size
                    self._spares[block.nbytes].append(block)
                else:
                    del self._blocks[block.address]
                    if self._starts is not None:
                        del self._starts[bisect_left(self._starts, block.address)]
                    cache.blocks -= 1
                    self._requested -= block.nbytes
                    self._carved -= block.size
                    block.on_drop = None
                    self.placement.give(block.address, block.size, block.size_class)
                if not cache.returned:
                    break
        except KeyError:
            pass

    def _free_spares(self) -> None:
        while self._spares:
            for block in self._spares.popitem()[1]:
                self._carved += block.size
                self._free(block, self._parked[block])

    def _settle_all(self) -> None:
        for cache in self._reuse.caches.copy():
            self._settle(cache)

    def _settle(self, cache: Cache) -> None:
        """Collect the blocks that a queue has dropped, and give back whatever the heap may not keep."""
        reuse = self._reuse
        if cache.returned:
            self._collect(cache)
        if self.retired or self.placement.asleep:
            for block, home in self._parked.copy().items():
                _release_after(reuse, block, home)
                self._free(block, home)
            reuse.merge_caches()
            self.placement.release_idle(reuse.defer)
        elif self._acts_on_free or cache.closed:
            # A finalizer cannot raise. What a driver call leaves undone here waits for the next allocation.
            with contextlib.suppress(Error):
                if self._acts_on_free:
                    self._enforce(cache)
                if cache.closed:
                    reuse.let_go(cache)
                    if cache.has_ranges() and cache.queue is not None:
                        cleanup.after(self.context, [cache.queue], partial(_collect, ref(self), ref(cache)))

    def _enforce(self, cache: Cache) -> None:
        reuse, allowed = self._reuse, math.inf
        if (cap := self._policy.max_idle) is not None:
            allowed = max(0, cap - sum(heap.idle_bytes() for heap in self._siblings if heap is not self))
        if cache.has_ranges():
            reuse.promote(cache)
        self.placement.enforce(allowed, reuse.defer)
        reuse.release_after.clear()

    def _free(self, block: Block, cache: Cache) -> None:
        address, size, size_class = block.address, block.size, block.size_class
        if size_class == DEDICATED:
            _release_after(self._reuse, block, cache)
        del self._blocks[address]
        if self._starts is not None:
            del self._starts[bisect_left(self._starts, address)]
        cache.blocks -= 1
        self._requested -= block.nbytes
        self._carved -= size
        if cache is not self._reuse.primary and size_class != DEDICATED:
            cache.give(self.placement, address, size, size_class)
        else:
            self.placement.give(address, size, size_class)
        del self._parked[block]
        block.on_drop = block.guests = None
        block.saved = ()

    def _take_spare(self, origin: Origin, nbytes: int, alignment: int) -> Lease | None:
        if (spares := self._spares.get(nbytes)) and not spares[-1].address % alignment:
            lease = Lease()
            lease.block = block = spares.pop()
            lease.origin = origin
            block.watch = ref(lease, block.on_drop)
            del self._parked[block]
            self._carved += block.size
            return lease
        if len(self._parked) > _MOST_SPARES or len(self._sizes) > _MOST_SPARES:
            self._free_spares()
            self._sizes.clear()
        if nbytes in self._sizes:
            self._spares.setdefault(nbytes, [])
        self._sizes.add(nbytes)
        return None

    def _place(self, cache: Cache, nbytes: int, size: int, alignment: int) -> Place:
        if self._spares:
            self._free_spares()
        limit = self._policy.max_poolable
        if limit is not None and nbytes > limit:
            backlog.reap()
            return self.placement.dedicate(size, alignment)
        return self._reuse.take(cache, size, alignment) or self._find(cache, size, alignment)

    def _find(self, cache: Cache, size: int, alignment: int) -> Place:
        """Nothing fits at once. Try the parked blocks, other queues' memory, and then the driver's."""
        backlog.reap()
        reuse, placement = self._reuse, self.placement
        if self._parked:
            pending = sum(block.size for block, home in self._parked.items() if home is cache)
            crowded = cache.queue is not None and pending > max(_PARKED_FLOOR, self._peak // _PARKED_SHARE)
            self._unpark([cache] if crowded else [])
            if place := reuse.take(cache, size, alignment):
                return place
        caches = iter(reuse.caches.copy())
        while batch := list(islice(caches, _CACHES_AT_ONCE)):
            for other in batch:
                if other.returned:
                    self._collect(other)
            if sum(map(reuse.harvest, batch)) and (place := placement.take(size, alignment, reuse.is_idle)):
                return place
        if reuse.should_promote(cache):
            reuse.promote(cache)
            if place := placement.take(size, alignment, reuse.is_idle):
                return place
        peak = max(self._peak, self._carved + size)
        try:
            place = placement.grow(size, alignment, peak, reuse.defer, reuse.is_idle)
        except ReclaimingError:
            raise
        except OutOfMemoryError:
            self._unpark(reuse.caches)
            reuse.take_from_all(cache)
            place = placement.squeeze(size, alignment, reuse.is_idle)
        self._peak = peak
        return place

    def _unpark(self, forced: Container[Cache] = ()) -> None:
        """Free the parked blocks whose guests are idle. A `forced` cache's queue follows the busy ones."""
        batch = {block: (cache, busy_guests(block)) for block, cache in self._parked.items()}
        busy = {
            guest
            for guest in {guest for _, guests in batch.values() for guest in guests}
            if not guest.probe()
        }
        pairs = {(cache, guest) for cache, guests in batch.values() for guest in guests if guest in busy}
        for cache, guest in [pair for pair in pairs if pair[0] in forced]:
            # Staging has no queue, and its callers would rather go without than wait.
            if cache.queue is not None:
                with contextlib.suppress(CapturedError):
                    guest.wait() if cache.closed else cache.queue.inherit_from(guest)
                    pairs.remove((cache, guest))
        for guest in {guest for _, guest in pairs}:
            guest.watch_progress()
        for block, (cache, guests) in batch.items():
            if pairs.isdisjoint((cache, guest) for guest in guests):
                self._free(block, cache)

    def _free_passed(self) -> None:
        """Free what can be freed before a report. Only a probe can tell that a declared use has ended."""
        self._settle_all()
        with contextlib.suppress(DeviceLostError):
            self._unpark()

    def _usage(self) -> Usage:
        self._free_passed()
        placement = self.placement
        cached = [size for cache in self._reuse.caches.copy() for _, size, _ in cache.ranges()]
        return Usage(
            requested=self._requested - sum(block.nbytes for block in self._parked),
            blocks=len(self._blocks) - len(self._parked),
            pending=sum(block.size for block in self._parked),
            cached=0 if placement.asleep else placement.reserved - self._carved,
            largest_free=0 if placement.asleep else max([placement.largest_free, *cached]),
        )

    def _rebuild(self) -> None:
        blocks = self._blocks
        self._parked = {
            block: cache
            for block, cache in self._parked.items()
            if blocks.get(block.address) == (block, cache)
        }
        for block, cache in self._parked.items():
            end_use(block, cache.queue)
        self._starts = None
        self._spares.clear()
        self._requested = sum(block.nbytes for block, _ in blocks.values())
        self._carved = sum(block.size for block, _ in blocks.values())
        counts = Counter(cache for _, cache in blocks.values())
        for cache in self._reuse.caches.copy():
            cache.blocks = counts[cache]
        self._reuse.rebuild([(address, blocks[address][0].size) for address in sorted(blocks)])

    def _after_fork(self) -> None:
        self._busy = False


@finalizer
def _collect(
    heap_ref: ref[Heap], cache_ref: ref[Cache], finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    """A block and its callback form a cycle, so the callback holds the heap and the cache weakly."""
    heap, cache = heap_ref(), cache_ref()
    if heap is not None and cache is not None and not (finalizing() or heap.context.forked):
        heap.collect(cache)


def _release_after(reuse: Reuse, block: Block, cache: Cache) -> None:
    reuse.release_after.update(dict.fromkeys(filter(None, [cache.queue, *busy_guests(block)])))


def _destroy(blocks: dict[int, tuple[Block, Cache]], reuse: Reuse) -> None:
    for block, cache in blocks.values():
        end_use(block, cache.queue)
        _release_after(reuse, block, cache)
        block.on_drop = block.guests = None
    reuse.rebuild([])
    reuse.placement.release_idle(reuse.defer)
