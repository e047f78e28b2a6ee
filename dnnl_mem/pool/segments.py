"""Growing a heap by segments, each one driver allocation.

Invariants:

- `owned` is the truth; the arenas and the idle table are derived from it and the heap's blocks.
- Requests are kept apart in size classes. A small block that lives long would otherwise pin a huge
  segment, which is most of what a caching allocator wastes.
- A segment is forgotten before it is freed, and freed only once the work on it has ended.
"""

from __future__ import annotations

import logging
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from dnnl_mem.drivers.base import Kind
from dnnl_mem.pool import address_map
from dnnl_mem.pool.arena import Arena, round_up
from dnnl_mem.pool.policy import MIB, TIGHT_LIMIT, Defer, IsIdle, Policy, Provider

DEDICATED = -1
"""The size class of a segment that serves one block and is freed with it."""

_CLASS_LIMITS = (MIB, 16 * MIB, 128 * MIB, 1024 * MIB)
_SLAB = 2 * MIB
# A new device segment is at least this share of the heap, which keeps the number of segments logarithmic.
_GROWTH_SHARE = 32
# Idle segments are given up before growing past this multiple of the peak in use.
_TOLERATED_WASTE = 1.18

_log = logging.getLogger("dnnl_mem.pool")


size_class_of = partial(bisect_left, _CLASS_LIMITS)


class Segments:
    """The driver allocations of one heap, and the free ranges within them."""

    def __init__(self, provider: Provider, policy: Policy) -> None:
        self._provider = provider
        self._policy = policy
        self.owned: dict[int, tuple[int, int]] = {}  # address -> (size, size_class)
        self.rebuild([])

    def rebuild(self, used: list[tuple[int, int]]) -> None:
        self.arenas: defaultdict[int, Arena] = defaultdict(Arena)
        self._bases = sorted(self.owned)
        self.idle: dict[int, int] = {}
        self.idle_bytes = 0
        self._idle_count: Counter[int] = Counter()
        self._emptied: list[int] = []
        self.reserved = sum(size for size, _ in self.owned.values())
        for base, (size, size_class) in self.owned.items():
            self.arenas[size_class].walls.add(base)
            self.arenas[size_class].give_around(base, size, used)
            self._note_if_idle(base)

    @property
    def largest_free(self) -> int:
        return max(
            (arena.largest for size_class, arena in self.arenas.items() if size_class != DEDICATED),
            default=0,
        )

    def contains(self, address: int) -> bool:
        at = bisect_right(self._bases, address) - 1
        return at >= 0 and address < self._bases[at] + self.owned[self._bases[at]][0]

    def take(
        self, size: int, alignment: int, is_idle: IsIdle, any_class: bool = False
    ) -> tuple[int, int] | None:
        """Return a free block's address and size class, or `None`."""
        for size_class in range(len(_CLASS_LIMITS) + 1) if any_class else (size_class_of(size),):
            address = self.arenas[size_class].take(size, alignment)
            if address is not None:
                if self.idle:
                    self._note_in_use(self._bases[bisect_right(self._bases, address) - 1])
                return address, size_class
        return None

    def take_all(self) -> list[tuple[int, int, int]]:
        pooled = {size_class: arena for size_class, arena in self.arenas.items() if size_class != DEDICATED}
        for base in [base for base in self.idle if self.owned[base][1] != DEDICATED]:
            self._note_in_use(base)
        return [(*each, size_class) for size_class, arena in pooled.items() for each in arena.take_all()]

    def give(self, address: int, size: int, size_class: int) -> None:
        start = self.arenas[size_class].give(address, size)
        if start in self.owned:
            self._note_if_idle(start)

    def grow(self, size: int, alignment: int, *, dedicated: bool, exact: bool) -> tuple[int, int]:
        """Take a new segment and return a block in it. `exact` asks for no more than the block needs."""
        provider = self._provider
        size_class = DEDICATED if dedicated else size_class_of(size)
        total = size + max(0, alignment - provider.alignment)
        if not (dedicated or exact):
            total = self._generous_size(total, size_class)
        total = round_up(total, provider.granularity)
        base = provider.ledger.acquire(provider.kind, total, provider.allocate)
        self.owned[base] = (total, size_class)
        address_map.add(base, total, provider.heap)
        self.reserved += total
        insort(self._bases, base)
        arena, address = self.arenas[size_class], round_up(base, alignment)
        arena.walls.add(base)
        arena.give_around(base, total, [(address, size)])
        _log.debug("took a %s segment of %d bytes at %#x", provider.kind, total, base)
        return address, size_class

    def make_way(self, size: int, peak: int, defer: Defer) -> None:
        """Before growing by `size`, free idle segments, largest first, to stay near the peak in use."""
        if self._policy.capacity is not None:
            return
        allowed = max(peak * _TOLERATED_WASTE, peak + 2 * _SLAB) - size
        if self.reserved > allowed:
            for base in sorted(self.idle, key=self.idle.__getitem__, reverse=True):
                self._free(base, defer)
                if self.reserved <= allowed:
                    break

    def enforce(self, idle_allowed: float, defer: Defer) -> None:
        """Free the segments that have just emptied, where the policy keeps no more of them."""
        capacity = self._policy.capacity
        while self._emptied:
            base = self._emptied.pop()
            if base in self.idle:
                size, size_class = self.owned[base]
                full = capacity is not None and self._idle_count[size] > capacity
                if size_class == DEDICATED or full or self.idle_bytes > idle_allowed:
                    self._free(base, defer)

    def release_idle(self, defer: Defer) -> None:
        for base in list(self.idle):
            self._free(base, defer)

    def _generous_size(self, size: int, size_class: int) -> int:
        if self._policy.min_slab is not None:
            return max(size, self._policy.min_slab)
        limit = self._provider.ledger.limit
        if limit is not None and limit < TIGHT_LIMIT:
            # Otherwise a few small blocks, of different kinds or streams, would use up the limit.
            return max(size, limit // (TIGHT_LIMIT // _SLAB))
        headroom = 0
        if (
            self._provider.kind is Kind.DEVICE
            and size_class < len(_CLASS_LIMITS)
            and self._policy.capacity is None
        ):
            headroom = min(self.reserved // _GROWTH_SHARE, 2 * _CLASS_LIMITS[size_class])
        generous = round_up(max(size, headroom), _SLAB)
        ceiling = self._provider.context.driver.info.max_allocation
        return generous if ceiling is None or generous <= ceiling else size

    def _note_if_idle(self, base: int) -> None:
        size, size_class = self.owned[base]
        if self.arenas[size_class].size_at.get(base) == size:
            self.idle[base] = size
            self.idle_bytes += size
            self._idle_count[size] += 1
            if self._policy.acts_on_free:
                self._emptied.append(base)

    def _note_in_use(self, base: int) -> None:
        if size := self.idle.pop(base, 0):
            self.idle_bytes -= size
            self._idle_count[size] -= 1

    def _free(self, base: int, defer: Defer) -> None:
        provider, (size, size_class) = self._provider, self.owned[base]
        freed = partial(_note_freed, provider.ledger.refunder(provider.kind, size), provider.kind, base, size)
        defer(freed, [partial(provider.free, base)], [partial(self.owned.pop, base)])
        self.reserved -= size
        del self._bases[bisect_left(self._bases, base)]
        self._note_in_use(base)
        self.arenas[size_class].cut(base, base, size)
        self.arenas[size_class].walls.remove(base)


def _note_freed(refund: Callable[[], None], kind: Kind, base: int, size: int) -> None:
    refund()
    _log.debug("freed a %s segment of %d bytes at %#x", kind, size, base)
