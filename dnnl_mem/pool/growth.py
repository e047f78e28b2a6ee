"""Blocks that grow. Each has a reservation of its own, with pages only under the bytes that it has so far.

Invariants:

- A block's `size` is that of its reservation, and its `nbytes` what it has grown to.
- A reservation's pages lie end to end from its start. After a failure they may reach past `nbytes`.
- Only pages are charged to the ledger.
"""

from __future__ import annotations

from dnnl_mem.drivers.groups import VirtualMemory
from dnnl_mem.pool.arena import round_up
from dnnl_mem.pool.heap import Usage
from dnnl_mem.pool.ledger import NeverFitsError
from dnnl_mem.pool.page_table import Page, PageTable
from dnnl_mem.pool.placement import Place, Placement
from dnnl_mem.pool.policy import UNPOOLED, Defer, Provider
from dnnl_mem.pool.pool_heap import PoolHeap
from dnnl_mem.pool.segments import DEDICATED
from dnnl_mem.runtime.lease import Block


class Reservations(Placement):
    """Places each block in a reservation, which is freed with it."""

    table: PageTable

    def __init__(self, provider: Provider, memory: VirtualMemory) -> None:
        super().__init__(provider, UNPOOLED)
        self.table = PageTable(provider, memory)
        self._idle: set[int] = set()

    @property
    def reserved(self) -> int:
        return self.table.reserved

    def paged_size(self, nbytes: int, size: int, size_class: int) -> int:
        return round_up(nbytes, self.table.memory.page_size)

    def _extents(self) -> list[tuple[int, int]]:
        return list(self.table.reservations.items())

    def dedicate(self, size: int, alignment: int) -> Place:
        return self.table.reserve(round_up(size, self.table.memory.page_size)), DEDICATED

    def give(self, address: int, size: int, size_class: int) -> None:
        self._idle.add(address)

    def enforce(self, idle_allowed: float, defer: Defer) -> None:
        self.release_idle(defer)

    def release_idle(self, defer: Defer) -> None:
        table = self.table
        # Half-way into sleep a reservation's pages have gaps, and the loose ones may yet be mapped back.
        while self._idle and not (self.asleep and table.loose):
            start = self._idle.pop()
            pages: list[Page] = []
            at, end = start, start + table.reservations[start]
            while at < end and (page := table.mapped.get(at)):
                pages.append(page)
                at += page.size
            table.release(pages, defer, lambda: None, [start])

    def rebuild(self, used: list[tuple[int, int]]) -> None:
        self._idle = self.table.reservations.keys() - {address for address, _ in used}


class GrowingHeap(PoolHeap):
    """A pool's growable blocks. `allocate` takes the size to reserve, and gives a block with no memory."""

    placement: Reservations

    def back(self, block: Block, nbytes: int) -> None:
        """Map the pages that the block lacks in order to have `nbytes`. The caller then sets its size."""
        table = self.placement.table
        unit, end = table.memory.page_size, block.address + nbytes
        if end > block.address + block.size:
            raise NeverFitsError(f"the device has {block.size} bytes at most")
        # Nothing is derived from these pages, so a failure leaves nothing to rebuild.
        with self._lock:
            self._refuse_reentry()
            try:
                self._busy = True
                start = round_up(block.address + block.nbytes, unit)
                while start < end and start in table.mapped:
                    start += unit
                if start < end:
                    table.cover([(start, round_up(end, unit) - start)])
            finally:
                self._busy = False
        # Blocks that were dropped meanwhile could not be freed.
        self.collect(None)

    def _usage(self) -> Usage:
        self._free_passed()
        return Usage(
            requested=sum(block.nbytes for block, _ in self._blocks.values()), blocks=len(self._blocks)
        )
