"""Which queue may reuse which free memory of a heap. Callers hold the heap's lock.

Invariants:

- At most one queue has unfinished work on the placement's free memory. Its cache is the *primary* one, and
  it frees straight into the placement. So a heap with one queue needs no event.
- What any other queue frees goes into its cache, and counts as used in the placement. It moves there when
  that queue has finished with it, or becomes the primary.
- One queue is ordered after another only when the driver has no more memory.
- The first rule has exceptions: the caches are emptied into the placement after an interrupt, and by a heap
  that keeps nothing. Their queues are then in `reuse_after`, and the host waits for them before any reuse.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from dnnl_mem.drivers.base import CapturedError
from dnnl_mem.pool.cache import Cache
from dnnl_mem.pool.placement import Place, Placement, Range
from dnnl_mem.runtime import cleanup
from dnnl_mem.runtime.cleanup import Call
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.queue import Queue

# A queue becomes the primary once it has asked the placement this many times in a row.
_PROMOTION_STREAK = 8


class Reuse:
    """A heap's placement, and the caches of its queues."""

    def __init__(self, context: Context, placement: Placement) -> None:
        self.placement = placement
        self.caches: dict[Cache, None] = {}
        self.primary: Cache | None = None
        # Queues with work on memory that is about to go back to the driver.
        self.release_after: dict[Queue, None] = {}
        # Queues other than the primary with work on the placement's free memory, up to these tickets.
        self.reuse_after: dict[Queue, int] = {}
        self._context = context
        self._last_taker: Cache | None = None
        self._streak = 0

    def defer(self, last: Call, calls: Iterable[Call], take_over: Iterable[Call]) -> None:
        """Make these calls once the work on the placement's free memory has ended. This is a `Defer`."""
        primary = [] if self.primary is None or self.primary.queue is None else [self.primary.queue]
        cleanup.after(
            self._context, [*primary, *self.release_after, *self.reuse_after], last, calls, take_over
        )

    def is_idle(self, timeout: float) -> bool:
        """Wait at most `timeout` for the work on the placement's free memory, and say if it has ended."""
        return self.primary is None or self.primary.queue is None or self.primary.queue.probe(timeout)

    def take(self, cache: Cache, size: int, alignment: int) -> Place | None:
        """Place a block in memory that is free already, and that its queue can use with no wait."""
        placement = self.placement
        if cache is not self.primary:
            # A cache's ranges lie anywhere. The placement leans towards low addresses, which wastes less.
            packing = self.primary is None
            if place := cache.take(placement, size, alignment, tight=packing):
                return place
            self._demote()
            self._streak = self._streak + 1 if cache is self._last_taker else 0
            self._last_taker = cache
            if packing:
                return placement.take(size, alignment, self.is_idle) or cache.take(placement, size, alignment)
        return placement.take(size, alignment, self.is_idle)

    def should_promote(self, cache: Cache) -> bool:
        """The primary's free memory can merge and move, but other queues must then do without it."""
        return cache is not self.primary and (len(self.caches) == 1 or self._streak >= _PROMOTION_STREAK)

    def harvest(self, cache: Cache) -> bool:
        """Move into the placement what the cache's queue has finished with; say whether there was any."""
        try:
            ranges = cache.drain_passed() if cache.has_ranges() else []
        except CapturedError:
            return False
        self._give(ranges)
        return bool(ranges)

    def promote(self, cache: Cache) -> None:
        """Make this cache the primary, and merge its free ranges into the placement."""
        if cache is not self.primary:
            self._demote()
            self.primary = cache
            self._give(cache.drain())

    def take_from_all(self, taker: Cache) -> None:
        """Memory is short, so make `taker` the primary, and order it after every queue that has some."""
        self.promote(taker)
        for cache in self.caches.copy():
            if cache.has_ranges() and cache.queue is not None and taker.queue is not None:
                with contextlib.suppress(CapturedError):
                    taker.queue.inherit_from(cache.queue)
                    self._give(cache.drain())

    def merge_caches(self) -> None:
        """Move every cache into the placement, to give it back. Reuse then has to wait for their queues."""
        for cache in self.caches.copy():
            if cache.has_ranges():
                self._reuse_only_after(cache)
                self._give(cache.drain())

    def wait_before_reuse(self) -> None:
        for queue, ticket in self.reuse_after.copy().items():
            if ticket > queue.backlog.completed:
                queue.wait()
            del self.reuse_after[queue]

    def forget_passed(self) -> None:
        self.reuse_after = {
            queue: ticket for queue, ticket in self.reuse_after.items() if ticket > queue.backlog.completed
        }

    def let_go(self, cache: Cache) -> None:
        """Take what a closed cache's queue has finished with, and forget the cache once it is empty."""
        if cache is self.primary:
            self._demote()
        self.harvest(cache)
        if not (cache.blocks or cache.has_ranges()):
            self.caches.pop(cache, None)
            self._last_taker = None

    def rebuild(self, used: list[tuple[int, int]]) -> None:
        for cache in self.caches.copy():
            if len(self.caches) > 1 or cache is not self.primary:
                self._reuse_only_after(cache)
            cache.forget()
        self.placement.rebuild(used)

    def _demote(self) -> None:
        """Have no primary. If its queue is busy, the placement's free memory moves into its cache."""
        primary = self.primary
        if primary is not None and self.placement.largest_free and not self.is_idle(0.0):
            for each in self.placement.take_all():
                primary.give(self.placement, *each)
        self.primary = None

    def _reuse_only_after(self, cache: Cache) -> None:
        if cache.queue is not None:
            self.reuse_after[cache.queue] = next(cache.queue.backlog.tickets)

    def _give(self, ranges: list[Range]) -> None:
        for each in ranges:
            self.placement.give(*each)
