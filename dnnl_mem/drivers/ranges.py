"""A table of disjoint address ranges that finalizers and interrupts cannot corrupt.

It is one sorted list. Each change is a single call into C, so no Python code ever sees half of one, and
each lookup checks its answer, in case the list changed under it. Without the GIL other threads run
even during a call into C, so there changes also take a lock.
"""

from __future__ import annotations

import contextlib
import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from dnnl_mem import _os
from dnnl_mem._interrupts import pipe

_base = attrgetter("base")
_changing = _os.new_lock() if "t" in sys.abiflags else contextlib.nullcontext()


class AddressRange:
    """The addresses from `base` up to `end`. `backing` keeps the memory behind them alive."""

    __slots__ = ("backing", "base", "end")

    def __init__(self, base: int, nbytes: int, backing: object = None) -> None:
        self.base = base
        self.end = base + nbytes
        self.backing = backing

    @property
    def nbytes(self) -> int:
        return self.end - self.base


R = TypeVar("R", bound=AddressRange)

_FIRST, _LAST = AddressRange(-1, 0), AddressRange(1 << 64, 0)


class RangeTable(Generic[R]):
    """Ranges by address."""

    def __init__(self) -> None:
        self._ranges: list[Any] = [_FIRST, _LAST]
        self._position = partial(bisect_left, self._ranges, key=_base)

    def __iter__(self) -> Iterator[R]:
        return iter(self._ranges.copy()[1:-1])

    def add(self, entry: R) -> None:
        with _changing:
            insort(self._ranges, entry, key=_base)

    def remove(self, entry: R) -> None:
        with _changing:
            pipe(entry.base, self._position, self._ranges.pop)

    def first_in(self, start: int, end: int) -> R | None:
        """The lowest entry that overlaps a range."""
        ranges = self._ranges
        while 0 <= start < _LAST.base:
            # The list may shrink during the search. One slice reads two entries that really are neighbours.
            try:
                index = bisect_right(ranges, start, key=_base)
                below, above = ranges[index - 1 : index + 1]
            except (IndexError, ValueError):
                continue
            if below.base <= start < above.base:
                found: R = below if start < below.end else above
                return found if found.base < end and found is not _LAST else None
        return None

    def find(self, address: int) -> R | None:
        """The entry that holds an address."""
        return self.first_in(address, address + 1)
