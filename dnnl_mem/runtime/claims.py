"""Which bytes are mapped, so that conflicting accesses raise.

Invariants:

- Claims are on absolute addresses, in one table for the process, so they apply to every alias in every
  engine. Drivers take device addresses from the process's own address space.
- `open` decides what conflicts. When many claims are open, an index chooses which of them to compare.
- The index is marked busy while it is in use. A search that finds it so has interrupted another from a
  finalizer, or follows a Ctrl-C, and builds a new one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Protocol
from weakref import WeakSet, ref

from dnnl_mem import _os
from dnnl_mem.drivers.strided_index import Shape, StridedIndex, StridedRange, strided_range
from dnnl_mem.errors import MapError
from dnnl_mem.runtime.context import Context, release
from dnnl_mem.runtime.lease import Lease

Geometry = tuple[int, int, Shape, Shape]
"""An array's address, item size, shape and strides."""
_Member = ref["Claim"]
"""The index holds claims weakly, so that one which has closed keeps no memory alive."""

_SCAN_LIMIT = 6


class Detail(Protocol):
    """Which of the bytes within a byte set's bounds belong to it."""

    def overlaps(self, other: ByteSet) -> bool: ...

    def geometry(self) -> Geometry:
        """The array whose elements they are. The set starts at the lowest byte of one of its rows."""

    def rows(self) -> list[int]:
        """The indices of its rows, if they were listed and no two rows of the array overlap; else none."""


class ByteSet:
    """The bytes from `start` to `end`, or only those of them that `detail` selects."""

    __slots__ = ("detail", "end", "start")

    def __init__(self, start: int, end: int, detail: Detail | None = None) -> None:
        self.start = start
        self.end = end
        self.detail = detail

    def __str__(self) -> str:
        part = "" if self.detail is None else "pieces of the "
        return f"{part}{self.end - self.start} bytes at {self.start:#x}"

    def overlaps(self, other: ByteSet) -> bool:
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if (detail := self.detail) is not None:
            return detail.overlaps(other)
        return (detail := other.detail) is None or detail.overlaps(self)


class Claim(ByteSet):
    """The bytes of an open map."""

    __slots__ = ("context", "writing")

    context: Context
    lease: Lease | None
    writing: bool

    def finish(self) -> None:
        """End the map, which the user has dropped."""
        raise NotImplementedError


class _RowClaims(StridedIndex[_Member]):
    """The claims on listed rows of one array, and how many of them include each row."""

    def __init__(self, array: Geometry) -> None:
        super().__init__()
        self.array = array
        self.counts: Counter[int] = Counter()


class _ClaimIndex:
    """Finds the claims near a set of bytes. Each search first files or removes those that have `changed`."""

    def __init__(self) -> None:
        self.busy = True
        self.changed: dict[_Member, None] = {}
        self._filed: dict[_Member, tuple[StridedRange, bool, _RowClaims | None, list[int]]] = {}
        # The readers' index and the writers'. In each, all claims on rows of one array form a single item.
        self._indexes: tuple[StridedIndex[_Member | _RowClaims], ...] = (StridedIndex(), StridedIndex())
        self._groups: dict[tuple[Geometry, bool], _RowClaims] = {}

    def near(self, byte_set: ByteSet, writing: bool, open_claims: dict[Claim, None]) -> list[Claim]:
        while self.changed:
            member, _ = self.changed.popitem()
            self._remove(member)
            if (claim := member()) in open_claims:
                self._add(member, claim)
        (where, array, rows), found = _describe(byte_set), []
        for index in self._indexes if writing else self._indexes[1:]:
            for item in index.near(where):
                if not isinstance(item, _RowClaims):
                    found.append(item)
                elif item.array != array or not item.counts.keys().isdisjoint(rows):
                    found += item.near(where)
        return [claim for member in found if (claim := member()) in open_claims]

    def _add(self, member: _Member, claim: Claim) -> None:
        (where, array, rows), writing, group = _describe(claim), claim.writing, None
        if array is None:
            self._indexes[writing].add(where, member)
        else:
            if (group := self._groups.get((array, writing))) is None:
                self._groups[array, writing] = group = _RowClaims(array)
                self._indexes[writing].add(strided_range(*array), group)
            group.add(where, member)
            group.counts.update(rows)
        self._filed[member] = where, writing, group, rows

    def _remove(self, member: _Member) -> None:
        if member not in self._filed:
            return
        where, writing, group, rows = self._filed.pop(member)
        if group is None:
            self._indexes[writing].remove(where, member)
            return
        group.remove(where, member)
        for row in rows:
            if (left := group.counts.pop(row) - 1) > 0:
                group.counts[row] = left
        if not group:
            del self._groups[group.array, writing]
            self._indexes[writing].remove(strided_range(*group.array), group)


def _describe(byte_set: ByteSet) -> tuple[StridedRange, Geometry | None, list[int]]:
    """A range that includes the bytes; and if that is listed rows of an array, the array and the rows."""
    start, nbytes = byte_set.start, byte_set.end - byte_set.start
    if (detail := byte_set.detail) is None:
        return (start, nbytes, (), ()), None, []
    array, rows = detail.geometry(), detail.rows()
    return (start, nbytes, *strided_range(*array)[2:]), array if rows else None, rows


class Claims:
    """The open claims of all engines."""

    __slots__ = ("__weakref__", "_index", "dropped", "inherited", "lock", "open")

    def __init__(self) -> None:
        self.open: dict[Claim, None] = {}
        # Open claims whose maps were dropped at a moment when they could not be ended.
        self.dropped: dict[Claim, None] = {}
        # Claims that were open when this process was forked. The parent writes their edits back.
        self.inherited: WeakSet[Claim] = WeakSet()
        self._index: _ClaimIndex | None = None
        # No claim opens while this is held.
        self.lock = _os.new_lock()
        _os.watch_forks(self)

    def finish_dropped(self) -> None:
        """End the dropped maps. One that cannot be ended yet stays open, and goes on excluding others."""
        for claim in self.dropped.copy():
            release(claim.finish)

    def add(self, claim: Claim) -> None:
        """Open a claim, or raise if an open one excludes it. If this is interrupted, call `remove`."""
        with self.lock:
            if self.open:
                self.check(claim, claim.writing, "map")
            self.open[claim] = None
            if (index := self._index) is not None:
                index.changed[ref(claim)] = None

    def remove(self, claim: Claim) -> None:
        """Close a claim. This takes no lock, so finalizers may call it."""
        self.open.pop(claim, None)
        if self.dropped:
            self.dropped.pop(claim, None)
        if (index := self._index) is not None:
            index.changed[ref(claim)] = None
            if len(self.open) < _SCAN_LIMIT:
                self._index = None

    def check(self, byte_set: ByteSet, writing: bool, action: str) -> None:
        """Raise if an open map excludes this access."""
        if self.dropped:
            self.finish_dropped()
        with self.lock:
            if (claim := self._conflict(self.near(byte_set, writing), byte_set, writing)) is not None:
                oldest = self._conflict(self.open.copy(), byte_set, writing) or claim
                raise MapError(
                    f"cannot {action} {byte_set}: they overlap an open "
                    f"{'writing' if oldest.writing else 'read'} map of {oldest}; unmap that first"
                )

    def near(self, byte_set: ByteSet, writing: bool) -> Iterable[Claim]:
        """Some of the open claims, including all that exclude this access."""
        if self._index is None and len(self.open) <= _SCAN_LIMIT:
            return self.open.copy()
        with self.lock:
            if (index := self._index) is None or index.busy:
                self._index = index = _ClaimIndex()
                index.changed.update(dict.fromkeys(map(ref, self.open.copy())))
            index.busy = True
            found = index.near(byte_set, writing, self.open)
            index.busy = False
            return found

    def _conflict(self, claims: Iterable[Claim], byte_set: ByteSet, writing: bool) -> Claim | None:
        for claim in claims:
            # A claim that another thread is closing has lost its detail, and seems larger than it was.
            if (writing or claim.writing) and claim.overlaps(byte_set) and claim in self.open:
                return claim
        return None

    def _after_fork(self) -> None:
        # The child may lack a device's memory, and reuse its addresses.
        for claim in self.open.copy():
            self.inherited.add(claim)
            if claim in self.dropped or not claim.context.driver.traits.survives_fork:
                self.remove(claim)


table = Claims()
