"""The memory that one queue has freed in a heap. Until its work there has ended, only it may reuse that.

Its free ranges come in two generations. A fence is recorded when the young ones start aging, and once that
has passed they may serve any queue. So memory moves between queues that are never idle, and none waits.
"""

from __future__ import annotations

from dnnl_mem._interrupts import results_of
from dnnl_mem.pool.arena import Arena
from dnnl_mem.pool.placement import Place, Placement, Range
from dnnl_mem.runtime.backlog import Fence
from dnnl_mem.runtime.lease import Block
from dnnl_mem.runtime.queue import Queue


class Cache:
    """The dropped blocks and the free ranges of one queue. Staging has no queue: its memory is idle."""

    def __init__(self, queue: Queue | None) -> None:
        self.queue = queue
        # No more will be allocated on the queue.
        self.closed = False
        # How many of the heap's blocks were allocated on it.
        self.blocks = 0
        # The blocks whose leases have died, and that the heap has yet to look at.
        self.returned: dict[Block, object] = {}
        self.pop_returned = results_of(self.returned.popitem)
        self.forget()

    def forget(self) -> None:
        self._young: dict[int, Arena] = {}
        self._aging: dict[int, Arena] = {}
        self._fence: Fence | None = None

    def has_ranges(self) -> bool:
        return bool(self._young or self._aging)

    def ranges(self) -> list[Range]:
        return _ranges(self._young) + _ranges(self._aging)

    def take(self, placement: Placement, size: int, alignment: int, tight: bool = False) -> Place | None:
        for generation in (self._young, self._aging):
            for size_class in placement.size_classes(size) if generation else ():
                arena = generation.get(size_class)
                if arena is None or (tight and not arena.has_tight_fit(size)):
                    continue
                if (address := arena.take(size, alignment)) is not None:
                    if not placement.splits_a_page(address, size):
                        return address, size_class
                    arena.give(address, size)
        return None

    def give(self, placement: Placement, address: int, size: int, size_class: int) -> None:
        if size_class not in self._young:
            self._young[size_class] = placement.new_arena(size_class)
        self._young[size_class].give(address, size)

    def drain(self) -> list[Range]:
        """Give up all the ranges, whatever work there is on them."""
        ranges = self.ranges()
        self.forget()
        return ranges

    def drain_passed(self) -> list[Range]:
        """Give up the ranges that the queue has finished with, and start aging the rest."""
        if self.queue is None or self.queue.probe():
            return self.drain()
        if self._fence and not self.queue.context.driver.probe_event(self._fence.handle, 0.0):
            return []
        passed, fence = _ranges(self._aging), Fence(self.queue.backlog) if self._young else None
        self._young, self._aging, self._fence = {}, self._young, fence
        return passed


def _ranges(arenas: dict[int, Arena]) -> list[Range]:
    return [(*each, size_class) for size_class, arena in arenas.items() for each in arena.size_at.items()]
