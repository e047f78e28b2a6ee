"""Which bytes are mapped, so that conflicting accesses raise.

Invariants:

- Claims are on absolute addresses, one table per engine, so every kind of alias meets them.
- `open` is the truth. The index only answers "certainly no conflict" quickly; every conflict is confirmed
  against `open`. An index that is stale or half-updated is detected by its count, and rebuilt.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from dnnl_mem.errors import MapError
from dnnl_mem.runtime import fork

_SCAN_LIMIT = 6

Offsets = NDArray[np.int64]


class Footprint:
    """The bytes from `start` to `end`; or, if there is a `detail`, only some pieces of them.

    `detail` gives the pieces' offsets from `start`, and their length. It is called only when two footprints'
    bounds meet, which most never do.
    """

    __slots__ = ("detail", "end", "start")

    def __init__(self, start: int, end: int, detail: Callable[[], tuple[Offsets, int]] | None = None) -> None:
        self.start = start
        self.end = end
        self.detail = detail

    def overlaps(self, other: Footprint) -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if self.detail is None and other.detail is None:
            return True
        mine, my_length = self._pieces()
        theirs, their_length = other._pieces()
        mine, theirs = np.sort(mine), theirs + (other.start - self.start)
        begun = np.searchsorted(mine, theirs + their_length, "left")
        ended = np.searchsorted(mine, theirs - my_length, "right")
        return bool((begun > ended).any())

    def _pieces(self) -> tuple[Offsets, int]:
        return (np.zeros(1, np.int64), self.end - self.start) if self.detail is None else self.detail()


class Claim(Footprint):
    __slots__ = ("writing",)

    writing: bool


class _Index:
    """Sorted starts and ends, for readers and for writers. Those begun minus those ended overlap."""

    __slots__ = ("count", "ends", "starts")

    def __init__(self, claims: Iterable[Claim]) -> None:
        groups = [[claim for claim in claims if claim.writing is writing] for writing in (False, True)]
        self.starts = [sorted(claim.start for claim in group) for group in groups]
        self.ends = [sorted(claim.end for claim in group) for group in groups]
        self.count = sum(map(len, groups))

    def touches(self, writers: bool, start: int, end: int) -> bool:
        return bisect_left(self.starts[writers], end) > bisect_right(self.ends[writers], start)

    def add(self, claim: Claim) -> None:
        count, self.count = self.count, -1
        insort(self.starts[claim.writing], claim.start)
        insort(self.ends[claim.writing], claim.end)
        self.count = count + 1

    def remove(self, claim: Claim) -> None:
        count, self.count = self.count, -1
        starts, ends = self.starts[claim.writing], self.ends[claim.writing]
        del starts[bisect_left(starts, claim.start)]
        del ends[bisect_left(ends, claim.end)]
        self.count = count - 1


class Claims:
    """The open claims of one engine."""

    __slots__ = ("__weakref__", "_index", "_lock", "open")

    def __init__(self) -> None:
        self.open: dict[Claim, None] = {}
        self._index: _Index | None = None
        self._lock = threading.RLock()
        fork.watch(self)

    def add(self, claim: Claim) -> None:
        with self._lock:
            if self.open:
                self.check(claim, claim.writing, "map")
            index = self._index
            self.open[claim] = None
            if index is not None and index.count == len(self.open) - 1:
                index.add(claim)
            else:
                self._index = None

    def remove(self, claim: Claim) -> None:
        with self._lock:
            index = self._index
            if self.open.pop(claim, True):
                return
            if index is not None and index.count == len(self.open) + 1:
                index.remove(claim)
            else:
                self._index = None

    def discard(self, claim: Claim) -> None:
        """`remove` for finalizers, which take no lock."""
        self._index = None
        self.open.pop(claim, None)

    def check(self, footprint: Footprint, writing: bool, action: str) -> None:
        """Raise if an open map excludes this access."""
        start, end = footprint.start, footprint.end
        with self._lock:
            if len(self.open) > _SCAN_LIMIT:
                index = self._index
                if index is None or index.count != len(self.open):
                    index = self._index = _Index(self.open.copy())
                if not (index.touches(True, start, end) or (writing and index.touches(False, start, end))):
                    return
            for claim in self.open.copy():
                if (writing or claim.writing) and claim.overlaps(footprint):
                    raise MapError(
                        f"cannot {action} {end - start} bytes at {start:#x}: they overlap an open "
                        f"{'writing' if claim.writing else 'read'} map of {claim.end - claim.start} bytes "
                        f"at {claim.start:#x}; unmap that first"
                    )

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
