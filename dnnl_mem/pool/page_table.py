"""Reserving addresses and mapping pages into them, and the record of which page is where.

Invariants:

- A page is in one place: `mapped`, `leaving` or `loose`. It is charged to the ledger in all three.
- `mapped` has an entry for each multiple of the driver's page size; those of a large page are one object.
- Callers hold their heap's lock, and unmap a page only after the work queued on it has ended.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

from dnnl_mem.drivers.groups import VirtualMemory
from dnnl_mem.errors import Error, OutOfMemoryError
from dnnl_mem.pool import address_map
from dnnl_mem.pool.arena import round_up
from dnnl_mem.pool.policy import Defer, Provider
from dnnl_mem.runtime.cleanup import Call, after
from dnnl_mem.runtime.context import release

# A smaller page saves less than breaking it up costs, and a larger one takes too long to break up.
_SMALLEST_LARGE_PAGE, _LARGEST_PAGE = 8 << 20, 256 << 20
# Past this many new bytes, ask the driver first rather than fill the device to find out.
_BYTES_WORTH_ASKING = 128 << 20

_address_of, _size_of = attrgetter("address"), attrgetter("size")


class Page(NamedTuple):
    handle: int
    size: int
    address: int = 0
    """Where it is mapped, or was last."""


class PageTable:
    """The reservations and pages of one heap."""

    def __init__(self, provider: Provider, memory: VirtualMemory) -> None:
        self._provider = provider
        self.memory = memory
        self.reservations: dict[int, int] = {}  # start -> size
        self.mapped: dict[int, Page] = {}
        self.leaving: dict[int, Page] = {}  # the same, for pages whose release waits for a queue
        self.loose: dict[int, Page] = {}  # by handle, those that are not mapped
        # The entries of `mapped` that are large pages. `Pages` rebuilds this after an interrupt.
        self.large: set[int] = set()
        tables = (self.reservations, self.mapped, self.leaving, self.loose)
        provider.context.finalize(self, _release_all, provider, memory, *tables)

    @property
    def reserved(self) -> int:
        return len(self.mapped) * self.memory.page_size

    def contains(self, address: int) -> bool:
        return address - address % self.memory.page_size in self.mapped

    def reserve(self, nbytes: int) -> int:
        start = self.memory.reserve(nbytes)
        self.reservations[start] = nbytes
        address_map.add(start, nbytes, self._provider.heap)
        return start

    def cut_into_pages(
        self, gaps: list[tuple[int, int]], start: int, end: int, small: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Cut gaps into pages. The first `small` are small, as are all outside `start` to `end`."""
        unit = self.memory.page_size
        for at, length in gaps:
            limit = at + length
            while at < limit:
                whole = min(limit, end & -unit, at + _LARGEST_PAGE) - at
                size = unit if small > 0 or at < start or whole < _SMALLEST_LARGE_PAGE else whole
                yield at, size
                at, small = at + size, small - 1

    def cover(self, blocks: Iterable[tuple[int, int]]) -> None:
        """Map new pages, lowest first, under these sorted addresses and sizes, which have none."""
        unit, covered = self.memory.page_size, 0
        wanted: list[tuple[int, int]] = []
        for address, size in blocks:
            low, covered = max(covered, address & -unit), round_up(address + size, unit)
            wanted += self.cut_into_pages([(low, covered - low)], address, address + size)
        self.destroy_loose()
        try:
            self.create([size for _, size in wanted])
            for run in self.assign(wanted):
                self.map(run)
        finally:
            self.destroy_loose()

    def create(self, sizes: list[int]) -> None:
        """Take pages of these sizes from the driver. They are loose until they are mapped."""
        provider, nbytes = self._provider, sum(sizes)
        provider.ledger.check(nbytes)
        if nbytes > _BYTES_WORTH_ASKING:
            available = provider.context.driver.free_memory()
            if available is not None and available < nbytes:
                raise OutOfMemoryError(f"the device has {available} bytes free")
        for size in sizes:
            handle = provider.ledger.acquire(provider.kind, size, self.memory.create_page)
            self.loose[handle] = Page(handle, size)

    def assign(self, wanted: list[tuple[int, int]]) -> list[list[Page]]:
        """Match a loose page to each address and size, and return them in runs for `map`."""
        ready = sorted(self.loose.values(), key=_size_of)
        placed = zip(ready, sorted(wanted, key=itemgetter(1)), strict=True)
        return self.runs([Page(page.handle, size, at) for page, (at, size) in placed])

    def destroy_loose(self) -> None:
        if pages := list(self.loose.values()):
            after(
                self._provider.context, (), self._refunder(pages), self._destroying(pages), [self.loose.clear]
            )

    def map(self, run: list[Page]) -> None:
        handles = [page.handle for page in run]
        self._remap(run, partial(self.memory.map, run[0].address, handles, run[0].size), mapped=True)

    def unmap(self, run: list[Page]) -> None:
        """Make these pages loose."""
        self._remap(run, partial(self.memory.unmap, run[0].address, len(run), run[0].size), mapped=False)

    def unmap_all(self) -> None:
        for run in self.runs(set(self.mapped.values())):
            self.unmap(run)

    def map_back(self) -> None:
        """Undo `unmap_all`. The pages have kept their bytes."""
        for run in self.runs(self.loose.values()):
            self.map(run)

    def release(self, pages: list[Page], defer: Defer, last: Call, reservations: Sequence[int] = ()) -> None:
        """Free mapped pages, and the reservations that they leave empty, once the work on them has ended."""
        memory, cells = self.memory, self.cells(pages)
        calls: list[Call] = []
        for run in self.runs(pages):
            calls += [partial(memory.unmap, run[0].address, len(run), run[0].size), *self._destroying(run)]
        calls += [partial(memory.release, start, self.reservations[start]) for start in reservations]
        take_over: list[Call] = [
            # The driver may hand out a released reservation's addresses again before `last` has run.
            partial(self.leaving.update, {} if reservations else cells),
            partial(list, map(self.mapped.pop, cells)),
            partial(list, map(self.reservations.pop, reservations)),
        ]
        defer(partial(self._note_left, cells, self._refunder(pages), last), calls, take_over)
        self.large.difference_update(cells)

    def cells(self, pages: list[Page]) -> dict[int, Page]:
        cells: dict[int, Page] = {}
        for page in pages:
            cells |= dict.fromkeys(range(page.address, page.address + page.size, self.memory.page_size), page)
        return cells

    def runs(self, pages: Iterable[Page]) -> list[list[Page]]:
        """The pages in groups of neighbours of one size, which the driver maps or unmaps in one call each."""
        runs: list[list[Page]] = []
        for page in sorted(pages, key=_address_of):
            last = runs[-1][-1] if runs else None
            if (
                last is None
                or last.size != page.size
                or last.address + last.size != page.address
                or page.address in self.reservations
            ):
                runs.append([])
            runs[-1].append(page)
        return runs

    def _note_left(self, addresses: Iterable[int], refund: Call, last: Call) -> None:
        # Runs without the heap's lock.
        refund()
        for address in addresses:
            self.leaving.pop(address, None)
        last()

    def _refunder(self, pages: list[Page]) -> Call:
        return self._provider.ledger.refunder(self._provider.kind, sum(map(_size_of, pages)))

    def _destroying(self, pages: list[Page]) -> list[Call]:
        return [partial(self.memory.destroy_page, page.handle) for page in pages]

    def _remap(self, run: list[Page], call: Call, mapped: bool) -> None:
        try:
            call()
            self._record(run, mapped)
        except Error:
            raise
        except BaseException:
            # After an interrupt only the driver knows where each page is.
            driver, kind = self._provider.context.driver, self._provider.kind
            for page in run:
                self._record([page], mapped=driver.query(page.address).kind is kind)
            raise

    def _record(self, run: list[Page], mapped: bool) -> None:
        cells = self.cells(run)
        if mapped:
            self.mapped.update(cells)
            self.large.update(cells if run[0].size > self.memory.page_size else ())
            for page in run:
                self.loose.pop(page.handle, None)
        else:
            self.large.difference_update(cells)
            for at in cells:
                self.mapped.pop(at, None)
            self.loose.update({page.handle: page for page in run})


def _release_all(
    provider: Provider,
    memory: VirtualMemory,
    reservations: dict[int, int],
    mapped: dict[int, Page],
    leaving: dict[int, Page],
    loose: dict[int, Page],
) -> None:
    # Only a heap that died half-way into or out of sleep has pages left, and those are idle.
    unmapped = [page for page in set(mapped.values()) if release(memory.unmap, page.address, 1, page.size)]
    for page in {page.handle: page for page in [*unmapped, *loose.values()]}.values():
        if release(memory.destroy_page, page.handle):
            provider.ledger.refunder(provider.kind, page.size)()
    for start, size in reservations.items():
        # Pages whose release was interrupted may still be in use, and are leaked with their addresses.
        if not any(start <= address < start + size for address in leaving):
            release(memory.release, start, size)
