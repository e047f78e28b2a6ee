"""The bytes that an access touches, and finding the earlier accesses that touched them too."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np

from dnnl_mem.drivers import host_walks
from dnnl_mem.drivers.ghosts import Ghost, share_bytes
from dnnl_mem.drivers.sim.memory import HOST_BITS
from dnnl_mem.drivers.strided_index import Shape, StridedIndex, strided_range

_Value = TypeVar("_Value")
Access = tuple[int, int, Shape, Shape, int]
"""The fields of a `StridedRange`, and then a number for who touches it: usually a stream's handle."""

_FEW_ENTRIES = 256


def access(who: int, address: int, run: int, shape: Shape = (), strides: Shape = ()) -> Access:
    return (*strided_range(address, run, shape, strides), who) if shape else (address, run, (), (), who)


def meet(first: Access, second: Access) -> bool:
    """Whether two accesses whose bounds overlap share a byte."""
    return not (first[2] or second[2]) or share_bytes(_ghost(first), _ghost(second))


def covers(first: Access, second: Access) -> bool:
    """Whether the first includes all of the second. A strided access is taken to cover only its equal."""
    if first[2]:
        return first[:4] == second[:4]
    return first[0] <= second[0] and second[0] + second[1] <= first[0] + first[1]


def _ghost(each: Access) -> Ghost:
    address, nbytes, shape, strides, _ = each
    return Ghost(shape or nbytes, np.uint8, host_walks.MEMORY, (address & HOST_BITS) - 1, strides or None)


class AccessLog(Generic[_Value]):
    """A value for each access. Adding one is quick, because it is indexed only at the next search.

    Entries that are no longer `needed` are removed whenever the log has doubled. An interruption by a
    finalizer or Ctrl-C can lose an entry, but never brings one back.
    """

    __slots__ = ("_entries", "_index", "_limit", "_needed", "_unindexed")

    def __init__(self, needed: Callable[[Access, _Value], bool]) -> None:
        self._entries: dict[Access, _Value] = {}
        self._needed = needed
        self._limit = _FEW_ENTRIES
        self._unindexed: list[Access] = []
        self._index: StridedIndex[Access] = StridedIndex()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: Access, value: _Value) -> None:
        entries = self._entries
        if key not in entries:
            if len(entries) > self._limit:
                self._sweep()
            self._unindexed.append(key)
        entries[key] = value

    def get(self, key: Access) -> _Value | None:
        return self._entries.get(key)

    def near(self, wanted: Access) -> list[tuple[Access, _Value]]:
        """All entries that share a byte with an access, and perhaps others whose bounds overlap its own."""
        for key in (keys := self._unindexed.copy()):
            self._index.add(key[:4], key)
        del self._unindexed[: len(keys)]
        return [
            (key, value)
            for key in self._index.near(wanted[:4])
            if (value := self._entries.get(key)) is not None and -key[1] < key[0] - wanted[0] < wanted[1]
        ]

    def needed_near(self, wanted: Access) -> Iterator[tuple[Access, _Value]]:
        """Like `near`, but remove the entries that are no longer needed instead of giving them."""
        for key, value in self.near(wanted):
            if self._needed(key, value):
                yield key, value
            else:
                self.discard(key)

    def discard(self, key: Access) -> None:
        self._entries.pop(key, None)
        self._index.remove(key[:4], key)

    def _sweep(self) -> None:
        entries = self._entries
        self._limit *= 2  # Otherwise a finalizer that adds an entry would start another sweep.
        for key, value in entries.copy().items():
            if not self._needed(key, value):
                entries.pop(key, None)
        self._index, self._unindexed = StridedIndex(), list(entries)
        self._limit = max(_FEW_ENTRIES, 2 * len(entries))
