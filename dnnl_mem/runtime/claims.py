"""Which bytes are mapped, so that conflicting accesses raise.

Invariants:

- Claims are on absolute addresses, in one table for the process, so every kind of alias meets them, in
  any engine. Drivers take device addresses from the process's own address space.
- `open` is the truth. The index only answers "certainly no conflict" quickly; every conflict is confirmed
  against `open`. It may have claims that have closed, but never lacks an open one: it is set aside while it
  changes, and dropped if that is interrupted, or if a finalizer adds a claim meanwhile.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_left, bisect_right, insort
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Protocol
from weakref import WeakSet

from dnnl_mem import _os
from dnnl_mem.errors import MapError
from dnnl_mem.runtime.context import Context, release
from dnnl_mem.runtime.lease import Lease

_SCAN_LIMIT = 6


class Detail(Protocol):
    """Which of the bytes within a footprint's bounds belong to it."""

    def overlaps(self, other: Footprint) -> bool: ...

    def rows(self) -> tuple[Hashable, list[int]] | None:
        """If it is rows of a table whose rows share no byte: what names that table, and their indices."""


class Footprint:
    """The bytes from `start` to `end`; or, if there is a `detail`, only some of them."""

    __slots__ = ("detail", "end", "start")

    def __init__(self, start: int, end: int, detail: Detail | None = None) -> None:
        self.start = start
        self.end = end
        self.detail = detail

    def __str__(self) -> str:
        part = "" if self.detail is None else "pieces of the "
        return f"{part}{self.end - self.start} bytes at {self.start:#x}"

    def overlaps(self, other: Footprint) -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if (detail := self.detail) is not None:
            return detail.overlaps(other)
        return (detail := other.detail) is None or detail.overlaps(self)


class Claim(Footprint):
    """The bytes of an open map."""

    __slots__ = ("context", "writing")

    context: Context
    lease: Lease | None
    writing: bool

    def finish(self) -> None:
        """End the map, which the user has dropped."""
        raise NotImplementedError


class _Ranges:
    """Sorted starts and ends. Those begun minus those ended overlap a range."""

    __slots__ = ("ends", "starts")

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []

    def count(self, start: int, end: int) -> int:
        return bisect_left(self.starts, end) - bisect_right(self.ends, start)

    def add(self, start: int, end: int) -> None:
        insort(self.starts, start)
        insort(self.ends, end)

    def remove(self, start: int, end: int) -> None:
        del self.starts[bisect_left(self.starts, start)]
        del self.ends[bisect_left(self.ends, end)]


class _Table:
    """The claims on rows of one table: their bounds, and how many have each row."""

    __slots__ = ("bounds", "rows")

    def __init__(self) -> None:
        self.bounds = _Ranges()
        self.rows: Counter[int] = Counter()


class _Index:
    """The bounds of the claims, for readers and for writers; and for claims on rows, those rows."""

    __slots__ = ("bounds", "members", "tables")

    def __init__(self, claims: Iterable[Claim]) -> None:
        self.bounds = (_Ranges(), _Ranges())
        self.tables: dict[tuple[Hashable, bool], _Table] = {}
        self.members: dict[Claim, tuple[Hashable, list[int]] | None] = {}
        for claim in claims:
            self.add(claim)

    def may_conflict(self, footprint: Footprint, writing: bool) -> bool:
        start, end, rows = footprint.start, footprint.end, None
        for writers in (True, False) if writing else (True,):
            if (met := self.bounds[writers].count(start, end)) > 0:
                rows = rows or (footprint.detail and footprint.detail.rows())
                table = self.tables.get((rows[0], writers)) if rows else None
                if not rows or table is None or table.bounds.count(start, end) < met:
                    return True
                if not table.rows.keys().isdisjoint(rows[1]):
                    return True
        return False

    def add(self, claim: Claim) -> None:
        self.members[claim] = rows = None if (detail := claim.detail) is None else detail.rows()
        self.bounds[claim.writing].add(claim.start, claim.end)
        if rows is not None:
            table = self.tables.setdefault((rows[0], claim.writing), _Table())
            table.bounds.add(claim.start, claim.end)
            table.rows.update(rows[1])

    def remove(self, claim: Claim) -> None:
        if claim not in self.members:
            return
        self.bounds[claim.writing].remove(claim.start, claim.end)
        if (rows := self.members.pop(claim)) is not None:
            table = self.tables[rows[0], claim.writing]
            table.bounds.remove(claim.start, claim.end)
            for row in rows[1]:
                if (left := table.rows.pop(row) - 1) > 0:
                    table.rows[row] = left
            if not table.bounds.starts:
                del self.tables[rows[0], claim.writing]


class Claims:
    """The open claims of all engines."""

    __slots__ = ("__weakref__", "_added", "_closed", "_index", "dropped", "inherited", "lock", "open")

    def __init__(self) -> None:
        self.open: dict[Claim, None] = {}
        # Those of them that were dropped at a moment when they could not be ended.
        self.dropped: dict[Claim, None] = {}
        # Those that the process which forked this one opened, and has to end.
        self.inherited: WeakSet[Claim] = WeakSet()
        self._index: _Index | None = None
        self._added = 0
        # Claims that have left `open` but not yet the index.
        self._closed: deque[Claim] = deque()
        # No claim opens while this is held.
        self.lock = _os.new_lock()
        _os.watch_forks(self)

    def finish_dropped(self) -> None:
        """End the dropped maps. One that cannot be ended yet stays open, and goes on excluding others."""
        for claim in self.dropped.copy():
            release(claim.finish)

    def add(self, claim: Claim) -> None:
        """Open a claim, or raise if an open one excludes it."""
        with self.lock:
            if self.open:
                self.check(claim, claim.writing, "map")
            index, self._index = self._index, None
            self._added = added = self._added + 1
            self.open[claim] = None
            if index is not None:
                index.add(claim)
                self._index = index if added == self._added else None

    def remove(self, claim: Claim) -> None:
        """Finalizers may call this: it takes no lock."""
        self.open.pop(claim, None)
        if self.dropped:
            self.dropped.pop(claim, None)
        if len(self.open) < _SCAN_LIMIT:
            self._index = None
            self._closed.clear()
        else:
            self._closed.append(claim)

    def check(self, footprint: Footprint, writing: bool, action: str) -> None:
        """Raise if an open map excludes this access."""
        if self.dropped:
            self.finish_dropped()
        with self.lock:
            for claim in self.near(footprint, writing):
                # One that another thread is closing has lost its detail, and seems larger than it was.
                if (writing or claim.writing) and claim.overlaps(footprint) and claim in self.open:
                    raise MapError(
                        f"cannot {action} {footprint}: they overlap an open "
                        f"{'writing' if claim.writing else 'read'} map of {claim}; unmap that first"
                    )

    def near(self, footprint: Footprint, writing: bool) -> Iterable[Claim]:
        """Open claims, among which are all that exclude this access."""
        if len(self.open) > _SCAN_LIMIT:
            with self.lock:
                index, self._index, added = self._index, None, self._added
                if index is None:
                    self._closed.clear()
                    index = _Index(self.open.copy())
                with contextlib.suppress(IndexError):
                    while self._closed:
                        index.remove(self._closed.popleft())
                if added == self._added:
                    self._index = index
                    if not index.may_conflict(footprint, writing):
                        return ()
        return self.open.copy()

    def _after_fork(self) -> None:
        # The child may lack a device's memory, and reuse its addresses.
        for claim in self.open.copy():
            self.inherited.add(claim)
            if claim in self.dropped or not claim.context.driver.traits.survives_fork:
                self.remove(claim)


table = Claims()
