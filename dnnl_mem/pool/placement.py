"""Choosing the addresses of a heap's blocks. It sees only integers: no lease, and no queue."""

from __future__ import annotations

import math

from dnnl_mem.pool.arena import Arena
from dnnl_mem.pool.page_table import PageTable
from dnnl_mem.pool.pages import PAGED, SMALL, Pages
from dnnl_mem.pool.policy import Defer, IsIdle, Policy, Provider
from dnnl_mem.pool.segments import Segments, size_class_of

Place = tuple[int, int]
"""A block's address and size class."""
Range = tuple[int, int, int]
"""An address, a size and a size class."""


class Placement:
    """The memory of one heap: pages if its policy and driver allow them, and segments otherwise."""

    def __init__(self, provider: Provider, policy: Policy) -> None:
        memory = provider.context.driver.virtual_memory
        self._segments = Segments(provider, policy)
        self.table = PageTable(provider, memory) if policy.paged and memory is not None else None
        self._pages = None if self.table is None else Pages(provider, self.table)
        self._parts = (self._segments,) if self._pages is None else (self._segments, self._pages)
        self._demand_paging = provider.context.driver.demand_paging
        # While the pool sleeps, blocks keep their addresses, but there may be no memory behind them.
        self.asleep = False
        # A quicker `take`, which skips the segments that a paged heap has only if memory was short.
        self.take_first_choice = self._parts[-1].take

    @property
    def reserved(self) -> int:
        return sum(part.reserved for part in self._parts)

    @property
    def idle_bytes(self) -> int:
        """Memory that holds no block, and could go back to the driver."""
        return sum(part.idle_bytes for part in self._parts)

    @property
    def largest_free(self) -> int:
        return max(part.largest_free for part in self._parts)

    def contains(self, address: int, intact: bool) -> bool:
        """Whether the address is in our memory. Segments count only if the derived tables are `intact`."""
        if self.table is not None and self.table.contains(address):
            return True
        return intact and self._segments.contains(address)

    def paged_size(self, nbytes: int, size: int, size_class: int) -> int:
        """How many bytes of pages a block needs, counted from its address."""
        return size if size_class <= PAGED else 0

    def discard_all_but(self, kept: list[tuple[int, int]]) -> None:
        """Give memory that is paged on demand back to the system, except these sorted addresses and sizes."""
        unwanted = Arena()
        for start, size in self._extents():
            unwanted.give_around(start, size, kept)
        for start, size in unwanted.take_all():
            self._discard(start, size)

    def size_classes(self, size: int) -> tuple[int, ...]:
        """The size classes that may serve a request of this size, the best first."""
        return (size_class_of(size),) if self._pages is None else (SMALL, PAGED, size_class_of(size))

    def new_arena(self, size_class: int) -> Arena:
        """An empty arena for a cache. Like ours, it never merges ranges of two driver allocations."""
        paged = size_class in (PAGED, SMALL)
        return (self._pages.free if self._pages and paged else self._segments.arenas[size_class]).empty_twin()

    def splits_a_page(self, address: int, size: int) -> bool:
        return self._pages is not None and bool(self._pages.split_by(address, size))

    def take(self, size: int, alignment: int, is_idle: IsIdle, any_class: bool = False) -> Place | None:
        """Place a block in memory that is free already."""
        place = None if self._pages is None else self._pages.take(size, alignment, is_idle)
        return place or self._segments.take(size, alignment, is_idle, any_class)

    def take_all(self) -> list[Range]:
        """Count every free range as used, and return them."""
        arenas = {} if self._pages is None else {PAGED: self._pages.free, SMALL: self._pages.small}
        paged = [(*each, size_class) for size_class, arena in arenas.items() for each in arena.take_all()]
        return paged + self._segments.take_all()

    def give(self, address: int, size: int, size_class: int) -> None:
        if size_class > PAGED or self._pages is None:
            if self.asleep:
                self._discard(address, size)
            self._segments.give(address, size, size_class)
        elif not self.asleep:
            (self._pages.free if size_class == PAGED else self._pages.small).give(address, size)

    def grow(self, size: int, alignment: int, peak: int, defer: Defer, is_idle: IsIdle) -> Place:
        """Place a block in new memory. `peak` is the most that has been in use, which bounds the waste."""
        if self._pages is None:
            self._segments.make_way(size, peak, defer)
            return self._segments.grow(size, alignment, dedicated=False, exact=False)
        self._pages.grow(size, alignment, peak, is_idle)
        return self._pages.take(size, alignment, is_idle) or self.squeeze(size, alignment, is_idle)

    def squeeze(self, size: int, alignment: int, is_idle: IsIdle) -> Place:
        """Place a block when memory is short: in any size class, or else in a segment of its exact size."""
        if self._pages is not None:
            self._pages.mix()
        place = self.take(size, alignment, is_idle, any_class=True)
        return place or self._segments.grow(size, alignment, dedicated=False, exact=True)

    def dedicate(self, size: int, alignment: int) -> Place:
        """Place a block in a segment of its own, which is freed with it."""
        return self._segments.grow(size, alignment, dedicated=True, exact=True)

    def enforce(self, idle_allowed: float, defer: Defer) -> None:
        """Free what has become idle, where the policy keeps no more."""
        self._segments.enforce(idle_allowed, defer)
        if self._pages is not None and idle_allowed < math.inf:
            self._pages.release_idle(defer, keep=max(0, idle_allowed - self._segments.idle_bytes))

    def release_idle(self, defer: Defer) -> None:
        for part in self._parts:
            part.release_idle(defer)

    def rebuild(self, used: list[tuple[int, int]]) -> None:
        """Derive the free ranges anew, from the sorted addresses and sizes of all blocks."""
        for part in self._parts:
            part.rebuild(used)
        if self.asleep and self._pages is not None:
            self._pages.free.take_all()

    def _extents(self) -> list[tuple[int, int]]:
        return [(base, size) for base, (size, _) in self._segments.owned.items()]

    def _discard(self, address: int, size: int) -> None:
        if self._demand_paging is not None:
            self._demand_paging.discard(address, size)
