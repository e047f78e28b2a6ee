"""Growing a heap by virtual memory, moving free pages to where they are needed.

A reserved range is made of holes (no memory), free ranges and blocks. When no free range fits a request,
a target is chosen, a stretch of free ranges and holes, and its holes are filled: with new pages while the
heap is close to its peak use, otherwise with whole pages out of other free ranges. Blocks never move.

The driver's cost is by the page, so new memory that lies wholly within one block comes in large pages. A page
can only move or go back whole, so a large one is broken up before a block takes just a part of it. And a
small block that lives long pins its page, so in a heap of many pages the small blocks get pages of their own.

Invariants:

- The `PageTable` is the truth; the arenas are derived from it.
- A page is unmapped only after the work queued on it has ended.
- Blocks and targets lean towards low addresses, while pages to move are taken from the top. Blocks
  scattered over the whole range would be in every target's way, and push the addresses in use ever higher.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice, takewhile

from dnnl_mem._interrupts import WeakList
from dnnl_mem.errors import OutOfMemoryError
from dnnl_mem.pool.arena import Arena, round_up
from dnnl_mem.pool.page_table import Page, PageTable
from dnnl_mem.pool.policy import Defer, IsIdle, Provider

PAGED, SMALL = -2, -3
"""The size classes of blocks that lie in pages: anywhere, and among small blocks only."""

# Moving stalls the host, so new pages are preferred up to this multiple of the peak in use.
_TOLERATED_WASTE = 1.015
# Taking a page out of a free range leaves two slivers, so moving the last few wastes more than it saves.
_TOLERATED_IDLE = 0.01
# How long a move waits for the queue before new pages are taken instead.
_MOVE_TIMEOUT_SECONDS = 0.25
# How many holes or free ranges are compared, so that a move costs the same in a heap of any size.
_CANDIDATES = 32
_MANY_PAGES = 32
_RESERVATION_WITHOUT_TOTAL = 64 << 30

# Each of this many heaps reserves twice the device. Thousands that did would use up the address space.
_FULL_RESERVATIONS = 32

_all_pages: WeakList[Pages] = WeakList()
_log = logging.getLogger("dnnl_mem.pool")


class Pages:
    """The free ranges and the holes in a heap's page table, and the choice of pages to map and to move."""

    def __init__(self, provider: Provider, table: PageTable) -> None:
        self._provider = provider
        self._table = table
        self._page = table.memory.page_size
        self._mask = -self._page
        self._reservations, self._mapped, self._large = table.reservations, table.mapped, table.large
        self._holes_stale = False
        self._move_timeout = _MOVE_TIMEOUT_SECONDS
        self.rebuild([])
        _all_pages.add(self)

    def rebuild(self, used: list[tuple[int, int]]) -> None:
        self._large.clear()
        self._large.update(at for at, page in self._mapped.items() if page.size > self._page)
        self.free = Arena(roomy=self._page)
        self.free.walls.update(self._reservations)
        self.small = self.free.empty_twin()
        self._small_below = 0
        for start, size in self._runs(sorted(self._mapped)):
            self.free.give_around(start, size, used)
        self._rebuild_holes()

    @property
    def reserved(self) -> int:
        return self._table.reserved

    @property
    def idle_bytes(self) -> int:
        bounds = (self._whole_pages(start, start + size) for start, size in self.free.ranges(self._page))
        return sum(high - low for low, high in bounds)

    @property
    def largest_free(self) -> int:
        return max(self.free.largest, self.small.largest)

    def take(self, size: int, alignment: int, is_idle: IsIdle) -> tuple[int, int] | None:
        """The address and size class of a block in the free ranges, if one fits."""
        if size < self._small_below:
            address = self.small.take(size, alignment)
            return self._take_in_new_page(size, alignment, is_idle) if address is None else (address, SMALL)
        address = self.free.take(size, alignment)
        if address is None:
            return None
        large, mask = self._large, self._mask
        if address & mask in large or (address + size - 1) & mask in large:
            self._break_up(address, size, is_idle)
        return address, PAGED

    def mix(self) -> None:
        """Let any block have any free memory, until the heap next grows."""
        self._small_below = 0
        for each in self.small.take_all():
            self.free.give(*each)

    def _take_in_new_page(self, size: int, alignment: int, is_idle: IsIdle) -> tuple[int, int] | None:
        if (place := self.take(self._page, self._page, is_idle)) is None:
            return None
        self.small.give(place[0] + size, self._page - size)
        return place[0], SMALL

    def _break_up(self, address: int, size: int, is_idle: IsIdle) -> None:
        """Replace with small pages the large ones that a new block splits, if they are otherwise free."""
        start = self.free.start_before.get(address, address)
        end = address + size + self.free.size_at.get(address + size, 0)
        split = [page for page in self.split_by(address, size) if start <= page.address <= end - page.size]
        if split and self._wait_to_move(is_idle):
            self.free.give(address, size)
            for page in split:
                self._replace([page], [(at, self._page) for at in self._table.cells([page])])
            self._cut_free(address, size)

    def split_by(self, address: int, size: int) -> Collection[Page]:
        """The large pages that a block would cover only in part."""
        end = address + size
        ends = (self._mapped.get(address & self._mask), self._mapped.get((end - 1) & self._mask))
        large = {page for page in ends if page is not None and page.size > self._page}
        return [page for page in large if page.address < address or page.address + page.size > end]

    def grow(self, size: int, alignment: int, peak: int, is_idle: IsIdle) -> None:
        """Make a free range that fits."""
        for start, length in self.small.ranges(self._page):
            low, high = self._whole_pages(start, start + length)
            if low < high:
                self.small.cut(start, low, high - low)
                self.free.give(low, high - low)
        self._small_below = self._page // 4 if len(self._mapped) >= _MANY_PAGES else 0
        if size < self._small_below:
            size = alignment = self._page
        if self.free.largest >= size + alignment:
            return
        if self._holes_stale:
            self._rebuild_holes()
        target = self._find_target(size, alignment)
        if target is None:
            self._reserve(size + alignment)
            target = self._find_target(size, alignment)
            assert target is not None
        start, end, gaps = target
        needed = sum(length for _, length in gaps)
        affordable = max(0, int(peak * _TOLERATED_WASTE) - self.reserved) // self._page * self._page
        worth_moving = needed > affordable and self.idle_bytes > peak * _TOLERATED_IDLE
        donors = self._choose_free_pages(needed - affordable, start, end) if worth_moving else []
        if donors and not self._wait_to_move(is_idle):
            donors = []
        moving = sum(page.size == self._page for page in donors)
        self._replace(donors, list(self._table.cut_into_pages(gaps, end - size, end, moving)))
        _log.debug(
            "mapped %d bytes at %#x, and took %d pages from elsewhere", needed, gaps[0][0], len(donors)
        )

    def release_idle(self, defer: Defer, keep: float = 0) -> None:
        """Free whole free pages, all but `keep` bytes, once the work on them has ended."""
        self.mix()
        if self.free.largest < self._page or (excess := self.idle_bytes - keep) <= 0:
            return
        if pages := self._choose_free_pages(int(excess)):
            # The last step runs without the heap's lock, so it leaves the arenas alone.
            self._table.release(pages, defer, partial(setattr, self, "_holes_stale", True))
            for run in self._table.runs(pages):
                self._cut_free(run[0].address, len(run) * run[0].size)

    def _wait_to_move(self, is_idle: IsIdle) -> bool:
        idle = is_idle(self._move_timeout)
        self._move_timeout = _MOVE_TIMEOUT_SECONDS if idle else 0.0
        return idle

    def _find_target(self, size: int, alignment: int) -> tuple[int, int, list[tuple[int, int]]] | None:
        """The lowest target that fits around a few likely holes: its start, its end and the gaps to fill."""
        for hole in self._holes.near_in_size(size, _CANDIDATES):
            start = hole if hole in self._reservations else self.free.start_before.get(hole, hole)
            end = round_up(start, alignment) + size
            if (gaps := self._gaps(hole, end)) is not None:
                return start, end, gaps
        return None

    def _gaps(self, hole: int, end: int) -> list[tuple[int, int]] | None:
        """The unmapped stretches from `hole` up to `end`, or `None` if something is in the way."""
        gaps: list[tuple[int, int]] = []
        at = hole
        while not gaps or at < end:
            if at != hole and at in self._reservations:
                return None
            if length := self._holes.size_at.get(at):
                gaps.append((at, min(length, round_up(max(end - at, 1), self._page))))
            elif not (length := self.free.size_at.get(at)):
                return None
            at += length
        return gaps

    def _whole_pages(self, start: int, end: int) -> tuple[int, int]:
        """The bounds of the pages that lie wholly within a mapped range."""
        low, high = round_up(start, self._page), end & -self._page
        if low < high:
            first, last = self._mapped[low], self._mapped[high - self._page]
            low = low if first.address == low else first.address + first.size
            high = high if last.address + last.size == high else last.address
        return low, max(low, high)

    def _choose_free_pages(self, nbytes: int, start: int = 0, end: int = 0) -> list[Page]:
        """Choose `nbytes` of whole free pages outside a target, from the top of the largest ranges."""
        chosen, ranges = [], takewhile(lambda each: each[1] >= self._page, self.free.largest_first())
        while nbytes > 0 and (candidates := sorted(islice(ranges, _CANDIDATES))):
            while nbytes > 0 and candidates:
                first, size = candidates.pop()
                low, high = self._whole_pages(end if start <= first < end else first, first + size)
                while high > low and nbytes > 0:
                    chosen.append(page := self._mapped[high - self._page])
                    high, nbytes = page.address, nbytes - page.size
        return chosen

    def _reserve(self, at_least: int) -> None:
        at_least = round_up(at_least, self._page)
        total = self._provider.context.driver.info.total_memory
        size = 2 * total if total else _RESERVATION_WITHOUT_TOTAL
        if len(_all_pages) > _FULL_RESERVATIONS:
            size = min(size, 4 * (at_least + sum(self._reservations.values())))
        size = max(at_least, round_up(size, self._page))
        while True:
            try:
                start = self._table.reserve(size)
                break
            except OutOfMemoryError:
                if size == at_least:
                    raise
                size = max(at_least, round_up(size // 4, self._page))
        self.free.walls.add(start)
        self._rebuild_holes()

    def _replace(self, donors: list[Page], wanted: list[tuple[int, int]]) -> None:
        """Unmap idle pages, and map one at each address and size. Small donors move; large ones are freed."""
        table = self._table
        moving = [page for page in donors if page.size == self._page]
        try:
            self._unmap([page for page in donors if page.size > self._page])
            table.destroy_loose()
            table.create([size for _, size in wanted[len(moving) :]])
            self._unmap(moving)
            for run in table.assign(wanted):
                table.map(run)
                address, length = run[0].address, len(run) * run[0].size
                self._holes.cut(self._holes.around(address, length), address, length)
                self.free.give(address, length)
        finally:
            table.destroy_loose()

    def _unmap(self, pages: list[Page]) -> None:
        for run in self._table.runs(pages):
            self._table.unmap(run)
            address, length = run[0].address, len(run) * run[0].size
            self._cut_free(address, length)
            self._holes.give(address, length)

    def _cut_free(self, address: int, size: int) -> None:
        self.free.cut(self.free.around(address, size), address, size)

    def _rebuild_holes(self) -> None:
        self._holes_stale = False
        self._holes = Arena()
        self._holes.walls.update(self._reservations)
        taken = list(self._runs(sorted({**self._table.leaving, **self._mapped})))
        for start, size in self._reservations.items():
            self._holes.give_around(start, size, taken)

    def _runs(self, addresses: list[int]) -> Iterator[tuple[int, int]]:
        """Merge sorted page addresses into (start, size), never across reservations."""
        start = end = 0
        for address in addresses:
            if address != end or address in self._reservations:
                if end:
                    yield start, end - start
                start = address
            end = address + self._page
        if end:
            yield start, end - start
