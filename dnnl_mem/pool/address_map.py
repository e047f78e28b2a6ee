"""Which heap, of any engine, an address may belong to.

An entry is not removed when its memory is freed, but only when another heap is given those addresses. So the
heap that is found may no longer hold the address, but no other heap does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from dnnl_mem import _os
from dnnl_mem.drivers.ranges import AddressRange, RangeTable

if TYPE_CHECKING:
    from dnnl_mem.pool.pool_heap import PoolHeap

HeapRef = Callable[[], "PoolHeap | None"]

_ranges: RangeTable[AddressRange] = RangeTable()
_lock = _os.new_lock()
# The cells of the address space in which there has ever been an entry. Most foreign addresses are in none.
_CELL_BITS = 26
_cells: set[int] = set()


def add(address: int, nbytes: int, heap: HeapRef) -> None:
    _cells.update(range(address >> _CELL_BITS, (address + nbytes >> _CELL_BITS) + 1))
    with _lock:
        while (stale := _ranges.first_in(address, address + nbytes)) is not None:
            _ranges.remove(stale)
        _ranges.add(AddressRange(address, nbytes, heap))


def heap_at(address: int) -> PoolHeap | None:
    found = _ranges.first_in(address, address + 1) if address >> _CELL_BITS in _cells else None
    heap = None if found is None else cast(HeapRef, found.backing)()
    return None if heap is None or heap.context.forked else heap
