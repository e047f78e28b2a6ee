"""Free address ranges, with best fit and merging. Only integers: it never touches memory.

Invariants:

- Free ranges never overlap, and two that touch are merged unless a wall stands between them.
- `_by_size` holds `size << 64 | start` for each, sorted, so a bisection finds the smallest, lowest fit.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator

_ADDRESS = (1 << 64) - 1
_start_of = _ADDRESS.__and__
_ALIGNED_TRIES = 16
_LOWEST_TRIES = 64


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


class Arena:
    """A set of free ranges."""

    __slots__ = ("_by_size", "_roomy", "size_at", "start_before", "walls")

    def __init__(self, roomy: int = 1 << 64) -> None:
        """Of ranges of `roomy` bytes or more, take the lowest, unless one wastes under `roomy / 8`."""
        self._roomy = roomy << 64
        self.size_at: dict[int, int] = {}
        self.start_before: dict[int, int] = {}
        # Where one driver allocation begins; a block must never span two.
        self.walls: set[int] = set()
        self._by_size: list[int] = []

    def empty_twin(self) -> Arena:
        twin = Arena(self._roomy >> 64)
        twin.walls = self.walls
        return twin

    def take_all(self) -> list[tuple[int, int]]:
        ranges = list(self.size_at.items())
        self.size_at, self.start_before, self._by_size = {}, {}, []
        return ranges

    @property
    def largest(self) -> int:
        return self._by_size[-1] >> 64 if self._by_size else 0

    def ranges(self, at_least: int = 0) -> Iterator[tuple[int, int]]:
        """The start and size of each free range, smallest first. The arena may change meanwhile."""
        keys = self._by_size[bisect_left(self._by_size, at_least << 64) :]
        return ((key & _ADDRESS, key >> 64) for key in keys)

    def near_in_size(self, size: int, count: int) -> list[int]:
        """The starts of the largest range, and of `count` ranges on each side of `size`, lowest first."""
        at = bisect_left(self._by_size, size << 64)
        return sorted({*map(_start_of, self._by_size[max(0, at - count) : at + count] + self._by_size[-1:])})

    def largest_first(self) -> Iterator[tuple[int, int]]:
        return ((key & _ADDRESS, key >> 64) for key in reversed(self._by_size))

    def has_tight_fit(self, size: int) -> bool:
        """Whether some range fits with less than `roomy` bytes to spare."""
        at = bisect_left(self._by_size, size << 64)
        return at < len(self._by_size) and self._by_size[at] < self._roomy + (size << 64)

    def take(self, size: int, alignment: int = 1) -> int | None:
        """Remove the best fit and return its address, or `None` if nothing fits."""
        by_size, wanted = self._by_size, size << 64
        at = bisect_left(by_size, wanted)
        if at == len(by_size):
            return None
        key = by_size[at]
        if key >= self._roomy and key - wanted >= self._roomy >> 3 and at + 1 < len(by_size):
            key = min(by_size[at : at + _LOWEST_TRIES], key=_start_of)
            at = bisect_left(by_size, key)
        start = key & _ADDRESS
        if start % alignment:
            return self._take_aligned(size, alignment)
        del by_size[at]
        left = self.size_at.pop(start) - size
        rest = start + size
        if left:
            self.size_at[rest] = left
            self.start_before[rest + left] = rest
            insort(by_size, left << 64 | rest)
        else:
            del self.start_before[rest]
        return start

    def give(self, start: int, size: int) -> int:
        """Add a free range, and return the start of the range that it merged into."""
        size_at, by_size = self.size_at, self._by_size
        end = start + size
        if end in size_at and end not in self.walls:
            above = size_at.pop(end)
            del by_size[bisect_left(by_size, above << 64 | end)]
            end += above
        if start in self.start_before and start not in self.walls:
            start = self.start_before.pop(start)
            del by_size[bisect_left(by_size, size_at[start] << 64 | start)]
        size_at[start] = size = end - start
        self.start_before[end] = start
        insort(by_size, size << 64 | start)
        return start

    def around(self, address: int, size: int) -> int:
        """The start of the free range that holds these bytes."""
        if address in self.size_at:
            return address
        if address + size in self.start_before:
            return self.start_before[address + size]
        large_enough = self._by_size[bisect_left(self._by_size, size << 64) :]
        return max(filter(address.__gt__, map(_start_of, large_enough)))

    def cut(self, start: int, address: int, size: int) -> None:
        """Remove `size` bytes at `address` from the free range that begins at `start`."""
        whole = self.size_at.pop(start)
        del self.start_before[start + whole]
        del self._by_size[bisect_left(self._by_size, whole << 64 | start)]
        if address > start:
            self.give(start, address - start)
        if address + size < start + whole:
            self.give(address + size, start + whole - address - size)

    def give_around(self, start: int, size: int, used: list[tuple[int, int]]) -> None:
        """Add a range less the sorted `(address, size)` pieces of `used` that begin inside it."""
        end = start + size
        for address, length in used[bisect_left(used, (start,)) : bisect_left(used, (end,))]:
            if address > start:
                self.give(start, address - start)
            start = address + length
        if end > start:
            self.give(start, end - start)

    def _take_aligned(self, size: int, alignment: int) -> int | None:
        # A few tight fits are tried; past those, a range with room for any padding.
        first = bisect_left(self._by_size, size << 64)
        loose = bisect_left(self._by_size, (size + alignment - 1) << 64)
        for key in self._by_size[first : first + _ALIGNED_TRIES] + self._by_size[loose : loose + 1]:
            start = key & _ADDRESS
            address = round_up(start, alignment)
            if address + size <= start + (key >> 64):
                self.cut(start, address, size)
                return address
        return None
