"""Whether two sets of elements share a byte. Every answer is exact, and is computed from strides."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from dnnl_mem.drivers.ghosts import share_bytes
from dnnl_mem.layout.geometry import Shape, ghost, is_packed, reach
from dnnl_mem.layout.host import Array, address_of
from dnnl_mem.runtime.claims import ByteSet, Geometry

_MOST_ROWS = 1024


@lru_cache(1024)
def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements share bytes, as broadcasting makes them."""
    elements: Array = ghost(1 << 62, itemsize, shape, strides)
    # Shifting an overlapping pair keeps it overlapping. So on the first axis where their indices differ, one
    # can be taken to have index 0, and on earlier axes both can.
    while elements.ndim and elements.size:
        if share_bytes(elements[:1], elements[1:]):
            return True
        elements = elements[0, ...]
    return False


class ElementSet:
    """The detail of a byte set: all elements of `table()`, or only those in the given `rows`."""

    __slots__ = ("_rows", "_table")

    def __init__(self, table: Callable[[], Array], rows: Array | None) -> None:
        self._table = table
        self._rows = rows

    def overlaps(self, other: ByteSet) -> bool:
        theirs = other.detail
        if not isinstance(theirs, ElementSet):
            block = ghost(other.start, 1, (1, other.end - other.start), None)
            theirs = ElementSet(lambda: block, None)
        if self._rows is None and theirs._rows is None:
            return share_bytes(self._table(), theirs._table())
        if (listed := self.rows()) and (also := theirs.rows()) and self.geometry() == theirs.geometry():
            return not set(listed).isdisjoint(also)
        most = _MOST_ROWS + 4 * sum(len(each._rows) for each in (self, theirs) if each._rows is not None)
        if (mine := self._row_bounds(most)) is not None and (others := theirs._row_bounds(most)) is not None:
            if not _any_meet(*mine, *others):
                return False
            if self._rows_are_solid() and theirs._rows_are_solid():
                return True
        return _share_rows(self._table(), self._sorted_rows(), theirs._table(), theirs._sorted_rows())

    def geometry(self) -> Geometry:
        table = self._table()
        return address_of(table), table.itemsize, table.shape, table.strides

    def rows(self) -> list[int]:
        table = self._table()
        if self._rows is None or overlaps_itself(table.shape, table.strides, table.itemsize):
            return []
        rows: list[int] = self._rows.tolist()
        return rows

    def _row_bounds(self, most: int) -> tuple[Array, int] | None:
        """Each row's lowest address, and a row's size. `None` for a whole table of more than `most` rows."""
        table = self._table()
        if self._rows is None and len(table) > most:
            return None
        rows = np.arange(len(table)) if self._rows is None else self._rows
        low, high = reach(table.shape[1:], table.strides[1:], table.itemsize)
        # Addresses may need all 64 bits, and a negative offset wraps round to the right one.
        return (rows * table.strides[0]).view(np.uint64) + np.uint64(address_of(table) + low), high - low

    def _rows_are_solid(self) -> bool:
        table = self._table()
        return is_packed(table.shape[1:], table.strides[1:], table.itemsize)

    def _sorted_rows(self) -> Array | None:
        return None if self._rows is None else np.unique(self._rows)


def _any_meet(starts: Array, length: int, other_starts: Array, other_length: int) -> bool:
    starts = np.sort(starts)
    begun = np.searchsorted(starts, other_starts + np.uint64(other_length), "left")
    ended = np.searchsorted(starts + np.uint64(length), other_starts, "right")
    return bool((begun > ended).any())


def _share_rows(table: Array, rows: Array | None, other: Array, other_rows: Array | None) -> bool:
    """Whether the rows share a byte. While their spans overlap, the longer list is split in two."""
    if not share_bytes(_spanned(table, rows), _spanned(other, other_rows)):
        return False
    if _scattered(rows) < _scattered(other_rows):
        table, rows, other, other_rows = other, other_rows, table, rows
    if rows is None or not _scattered(rows):
        return True
    half = len(rows) // 2
    return any(_share_rows(table, part, other, other_rows) for part in (rows[:half], rows[half:]))


def _spanned(table: Array, rows: Any) -> Array:
    return table if rows is None else table[rows[0] : rows[-1] + 1]


def _scattered(rows: Array | None) -> int:
    """The number of rows, or 0 if they are consecutive."""
    return 0 if rows is None or rows[-1] - rows[0] < len(rows) else len(rows)
