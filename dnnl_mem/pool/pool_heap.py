"""A pool's heap, and how it gives up the memory under its blocks and takes it again.

It goes round: open -> `shut` -> `unmap` -> `give_up` -> `occupy` -> `reopen`. Invariants:

- All work on its memory has ended before it is shut.
- While shut it is retired, so it leases nothing, and frees each block as that is dropped.
- From `unmap` to `reopen` its placement is vacant: the pages have no free ranges, whatever is mapped. So only
  these steps change the page table, and a block that is dropped releases nothing.
- Until `give_up` the pages keep their bytes, and `map_back` undoes `unmap`.
- Each step may be made again after it has failed or been interrupted.
- Memory that the system supplies on demand is never unmapped. Its bytes stay in place, or are discarded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.pool.arena import Arena
from dnnl_mem.pool.heap import Heap, Usage
from dnnl_mem.pool.page_table import PageTable
from dnnl_mem.pool.pages import PAGED
from dnnl_mem.runtime import ordering
from dnnl_mem.runtime.lease import Block, Lease
from dnnl_mem.runtime.queue import Queue

if TYPE_CHECKING:
    from dnnl_mem.pool.cache import Cache
    from dnnl_mem.pool.state import PoolState


class PoolHeap(Heap):
    """A heap that keeps its pool alive, so that a live block can always name it."""

    pool: PoolState
    shareable = False
    # The two reasons for being retired.
    _ended = _shut = False

    def retire(self, only: Cache | None = None) -> None:
        if only is None:
            self._ended = True
        super().retire(only)

    def leases(self) -> list[Lease]:
        return [lease for block, _ in self.all_blocks() if (lease := block.watch()) is not None]

    def loses_bytes(self, block: Block) -> bool:
        """Whether `give_up` takes the block's bytes even if it is told to keep them."""
        return self._table() is not None and self._paged_size(block) > 0

    def has_pages(self) -> bool:
        table = self._table()
        return table is not None and bool(table.mapped or table.loose)

    def held_bytes(self) -> int:
        """What it holds that `give_up` cannot give up."""
        return 0 if self.context.driver.demand_paging else self._placement.reserved

    def users(self) -> list[Queue]:
        """The queues that may have work on any of its memory, leased or free."""
        with self._lock:
            self._refuse_reentry()
            reuse, blocks = self._reuse, [block for block, _ in self.all_blocks()]
            found = [*reuse.release_after, *reuse.reuse_after]
            for cache in reuse.caches.copy():
                if cache.queue and (
                    self._dirty or cache.blocks or cache.has_ranges() or cache is reuse.owner
                ):
                    found.append(cache.queue)
        for block in blocks:
            found += ordering.busy_guests(block)
            if block.suballocated:
                found += ordering.borrowers(block.address, block.nbytes)
        return found

    def shut(self) -> None:
        def close_the_quick_way() -> None:
            for block, _ in self._blocks.values():
                block.mark_noted()
            self._collect_all()

        self._shut = True
        super().retire()
        self._change(close_the_quick_way)

    def unmap(self) -> None:
        def unmap() -> None:
            self._placement.vacant = True
            self._rebuild_idle()
            if (table := self._table()) is not None:
                table.unmap_all()

        self._change(unmap)

    def map_back(self) -> None:
        if (table := self._table()) is not None and table.loose:
            self._change(table.map_back)

    def give_up(self, keep: bool) -> None:
        """Free the pages. Of memory that is not unmapped, discard all, or with `keep` all but the blocks."""

        def discard() -> None:
            kept = sorted((block.address, block.size) for block, _ in self._blocks.values()) if keep else []
            unwanted = Arena()
            for start, size in self._placement.extents():
                unwanted.give_around(start, size, kept)
            for start, size in unwanted.take_all():
                self._placement.discard(start, size)

        if (table := self._table()) is not None:
            self._change(table.destroy_loose)
        elif self.context.driver.demand_paging:
            self._change(discard)
        self.collect(None)

    def occupy(self) -> None:
        """Put new pages under the blocks, which have none."""

        def cover() -> None:
            self._collect_all()
            if (table := self._table()) is not None:
                ranges = [(block.address, self._paged_size(block)) for block, _ in self._blocks.values()]
                table.cover(sorted(each for each in ranges if each[1]))

        self._change(cover)

    def reopen(self) -> None:
        def reopen() -> None:
            self._collect_all()
            for block, _ in self._blocks.values():
                block.saved = ()
            self._placement.vacant = False
            self._rebuild_idle()
            self.retired = self._draining = self._shut = False
            # A finalizer may have retired it for good, with no lock, at any moment.
            if self._ended:
                self.retired = self._draining = True
            self._collect_all()

        if self._shut:
            self._change(reopen)

    def _table(self) -> PageTable | None:
        """The pages that are unmapped while it sleeps."""
        return None if self.context.driver.demand_paging else self._placement.table

    def _paged_size(self, block: Block) -> int:
        """How much of the block lies in pages."""
        return block.size if block.size_class <= PAGED else 0

    def _rebuild_idle(self) -> None:
        """Derive the free ranges anew. No queue has work on them, so none need be waited for."""
        self._rebuild()
        self._reuse.reuse_after.clear()
        self._reuse.release_after.clear()

    def _change(self, action: Callable[[], object]) -> None:
        with self._lock:
            self._refuse_reentry()
            self._locked(action)

    def _refuse_reentry(self) -> None:
        if self._busy:
            raise InvalidArgumentError(
                f"{self.pool.name} cannot sleep, wake or grow from a finalizer that has interrupted it; "
                "make the call from ordinary code"
            )

    def _usage(self) -> Usage:
        usage = super()._usage()
        return usage._replace(cached=0, largest_free=0) if self._placement.vacant else usage
