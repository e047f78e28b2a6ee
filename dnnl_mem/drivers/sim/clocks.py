"""Vector clocks, which say whether an access is ordered before a later one on another stream or the host.

- Work is numbered in the order in which it is queued. A stream's position is the number of its last access.
- The host has no clock of its own. Each stream notes how far the host has `awaited` it, so nothing is kept
  for streams that are gone. Whatever the host has awaited comes before all later work on every stream.
- `seen` is replaced and never changed, so a point may share it. It leaves out what the host has awaited.
"""

from __future__ import annotations


class Clock:
    """One stream's vector clock."""

    __slots__ = ("awaited", "handle", "position", "probed", "probed_point", "seen")

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.position = 0
        self.seen: dict[Clock, int] = {}
        """The positions of other streams that this one has been ordered after."""
        self.awaited = 0
        """The position that the program has waited for."""
        self.probed = 0
        """The position that a probe has found complete. Unlike a wait, that gives the program no order."""
        self.probed_point: Point | None = None
        """The latest point that a probe of this stream itself has found complete."""

    def now(self) -> Point:
        return self, self.position, self.seen

    def follows(self, other: Clock, number: int) -> bool:
        """Whether this stream's next access is ordered after access `number` of the other."""
        return other is self or number <= other.awaited or number <= self.seen.get(other, 0)

    def join(self, point: Point) -> None:
        """Order this stream's later accesses after a point."""
        leader, position, theirs = point
        while True:
            mine = self.seen
            joined = {clock: number for clock, number in mine.items() if number > clock.awaited}
            for clock, number in (*theirs.items(), (leader, position)):
                if clock is not self and number > clock.awaited and number > joined.get(clock, 0):
                    joined[clock] = number
            if self.seen is mine:  # Otherwise a finalizer has changed it, and we start again.
                self.seen = joined
                return


Point = tuple[Clock, int, dict[Clock, int]]
"""A stream at one moment: its clock, its position, and what it had seen."""


def note_awaited(point: Point) -> None:
    """Order the host after a point."""
    leader, position, seen = point
    if seen:
        for clock, number in seen.items():
            if number > clock.awaited:
                clock.awaited = number
        if leader.seen is seen:
            leader.seen = {}
    if position > leader.awaited:
        leader.awaited = position
