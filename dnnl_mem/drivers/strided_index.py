"""Finding the strided ranges that may overlap another, without visiting those that lie elsewhere.

- Two ranges can share a byte only if they still do when all addresses are taken modulo some pitch. Modulo
  the length of a matrix's rows, a column becomes one short interval, which no other column overlaps.
- The index is a tree. Its first level files a range by its bounds, and each later one by its interval modulo
  one of its strides. Intervals are rounded outwards on every level but the last, so that ranges which
  interleave share a branch until they reach the level that separates them.
- If a finalizer or Ctrl-C interrupts a change, the index still works, but it may have lost an item.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from functools import lru_cache
from itertools import accumulate, product
from operator import itemgetter
from typing import Generic, TypeVar

_Item = TypeVar("_Item")
Shape = tuple[int, ...]
StridedRange = tuple[int, int, Shape, Shape]
"""The lowest address, the number of bytes from there to the end, a shape and strides. The last two are empty
if the bytes are contiguous. Otherwise the strides are positive and descend, and the last axis is a run."""
_Interval = tuple[int, int, int]
"""A pitch, and a start and a length modulo that pitch."""

_ADDRESS_SPACE = 1 << 64


def strided_range(address: int, run: int, shape: Shape = (), strides: Shape = ()) -> StridedRange:
    """The `run` bytes at each index of `shape`, where index 0 is at `address`."""
    below, nbytes, shape, strides = _simplify(run, shape, strides)
    return address - below, nbytes, shape, strides


class StridedIndex(Generic[_Item]):
    """A set of items, each filed under a range. Each branch of the tree is itself an index."""

    __slots__ = ("_branches", "_items")

    def __init__(self) -> None:
        self._items: dict[_Item, None] = {}
        self._branches: dict[tuple[int, int], list[tuple[int, int, StridedIndex[_Item]]]] = {}
        """By pitch and by the power of two above their length, sorted lists of start, length and branch."""

    def __bool__(self) -> bool:
        return bool(self._items or self._branches)

    def add(self, where: StridedRange, item: _Item) -> None:
        node = self
        for pitch, start, length in _path(where):
            siblings = node._branches.setdefault((pitch, _above(length)), [])
            at = bisect_left(siblings, (start, length))
            if (found := siblings[at : at + 1]) and found[0][:2] == (start, length):
                node = found[0][2]
            else:
                node = StridedIndex()
                insort(siblings, (start, length, node), key=itemgetter(0, 1))
        node._items[item] = None

    def remove(self, where: StridedRange, item: _Item) -> None:
        """Remove the item if it is there, and every branch that this leaves empty."""
        self._remove(_path(where), item)

    def _remove(self, path: list[_Interval], item: _Item) -> None:
        if not path:
            self._items.pop(item, None)
            return
        pitch, start, length = path[0]
        siblings = self._branches.get(key := (pitch, _above(length)), [])
        at = bisect_left(siblings, (start, length))
        for _, _, branch in (found := siblings[at : at + 1]):
            branch._remove(path[1:], item)
            if not branch and siblings[at : at + 1] == found:
                del siblings[at : at + 1]
        if not siblings:
            self._branches.pop(key, None)

    def near(self, where: StridedRange) -> list[_Item]:
        """Every item whose range shares a byte with this one, and perhaps some that are close to it."""
        items: list[_Item] = []
        nodes = [self]
        for node in nodes:
            items += node._items
            for (pitch, longest), siblings in node._branches.copy().items():
                nodes += _overlapping(siblings, pitch, longest, where)
        return items


def _overlapping(
    siblings: list[tuple[int, int, _Item]], pitch: int, longest: int, where: StridedRange
) -> list[_Item]:
    """The branches whose intervals may share an address with the range, modulo `pitch`."""
    address, nbytes, shape, strides = where
    width = min(nbytes, _width(shape, strides, pitch)) if shape else nbytes
    low = (address - longest) % pitch
    high = low + longest + width
    first, last = bisect_left(siblings, (low,)), bisect_left(siblings, (high,))
    wrapped = min(first, bisect_left(siblings, (high - pitch,))) if high > pitch else 0
    if shape and width > shape[-1]:
        # If the range has fewer runs than there are branches between them, look up each run.
        axes = [range(0, shape[axis] * step, step) for axis, step in enumerate(strides[:-1]) if step % pitch]
        if math.prod(map(len, axes)) < last - first + wrapped:
            runs = ((address + sum(offsets), shape[-1], (), ()) for offsets in product(*axes))
            return list({each: None for run in runs for each in _overlapping(siblings, pitch, longest, run)})
    return [
        branch
        for start, length, branch in siblings[first:last] + siblings[:wrapped]
        if (start - address) % pitch < width or (address - start) % pitch < length
    ]


def _path(where: StridedRange) -> list[_Interval]:
    """The interval under which each level of the tree files a range."""
    address, length, shape, strides = where
    path, pitch = [], _ADDRESS_SPACE
    for stride in accumulate(strides[:-1], math.gcd):
        if stride < pitch and (width := _width(shape, strides, stride)) < stride:
            grain, start = _above(length), address % pitch
            path.append((pitch, start - start % grain, 2 * grain))
            pitch, length = stride, width
    return [*path, (pitch, address % pitch, length)]


def _above(length: int) -> int:
    return 1 << length.bit_length()


@lru_cache(1024)
def _width(shape: Shape, strides: Shape, pitch: int) -> int:
    """The length of an interval that holds all of a range's bytes modulo `pitch`."""
    return 1 + sum((extent - 1) * (stride % pitch) for extent, stride in zip(shape, strides, strict=True))


@lru_cache(1024)
def _simplify(run: int, shape: Shape, strides: Shape) -> tuple[int, int, Shape, Shape]:
    """How far the bytes reach below index 0, and the size, shape and strides of their range."""
    below, nbytes = 0, run
    axes: list[tuple[int, int]] = []
    for step, extent, stride in sorted(zip(map(abs, strides), shape, strides, strict=True)):
        below -= min(0, (extent - 1) * stride)
        nbytes += (extent - 1) * step
        if step <= run and not axes:
            run = nbytes
        elif extent > 1:
            axes.append((extent, step))
    shape, strides = zip(*reversed(axes), (run, 1), strict=True) if axes else ((), ())
    return below, nbytes, shape, strides
