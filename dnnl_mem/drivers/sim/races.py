"""Finding races: each access is checked, as it is queued, against those that are not ordered before it.

- Whether two accesses race depends only on the order that the program gave them, never on whether they ran.
- A probe is the library's own query of a stream, and orders nothing, with two exceptions. First, a pool may
  reuse memory once a probe has found its work complete. So after that an access can race only while the
  lease that it was made under lives. Second, a wait for all work on some memory skips the streams that a
  probe has found complete; see `rely`.
- A stream's wait for a block's earlier use counts as a probe, and a pool's zeroing as an earlier use.
- An access is forgotten once the host has awaited it, or a later write has covered it. Whatever would have
  raced with it then races with that write.
- A stream that is ordered after all other streams' accesses cannot race, so its own are logged unchecked.
- Callers hold the device's lock. A finalizer or Ctrl-C between two lines can hide a race, but not make one.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from dnnl_mem.drivers.sim.accesses import Access, AccessLog, access, covers, meet
from dnnl_mem.drivers.sim.clocks import Clock, Point, note_awaited
from dnnl_mem.drivers.sim.queues import Work
from dnnl_mem.drivers.sim.sites import Site, describe, find_site

# Streams that were destroyed with nobody waiting for them would otherwise stay in every clock for ever.
_CLOSED_STREAMS_KEPT = 64

_Alive = Callable[[], object]


class RaceWarning(RuntimeWarning):
    """Two simulated streams, or one and the host, touch the same bytes in no order, and one writes.

    It is a `RuntimeWarning`.
    """


class Race(NamedTuple):
    message: str
    site: Site


class RaceError(Exception):
    """Carries a race out of the device's lock. The work has been queued."""

    def __init__(self, race: Race) -> None:
        self.race = race


class _Leases:
    """The live leases, each with the number of the last access before it began."""

    def __init__(self) -> None:
        self.new: deque[tuple[int, int, int, _Alive]] = deque()
        """Each new lease's address, size, number and weak reference. Appending needs no lock."""
        self._sorted: AccessLog[tuple[int, _Alive]] = AccessLog(lambda _, lease: lease[1]() is not None)

    def sort(self) -> None:
        with contextlib.suppress(IndexError):
            for address, nbytes, before, alive in iter(self.new.popleft, None):
                if alive() is not None:
                    self._sorted.add(access(id(alive), address, nbytes), (before, alive))

    def began_before(self, address: int, number: int) -> bool:
        """Whether a lease that holds the address has lived since before that access."""
        if self.new:
            self.sort()
        return any(before < number for _, (before, _) in self._sorted.needed_near(access(0, address, 1)))


class History:
    """The accesses of one device that a later one could still race with."""

    def __init__(self) -> None:
        leases = _Leases()
        self.new_leases, self.sort_leases = leases.new, leases.sort
        self.reads: AccessLog[Work] = AccessLog(partial(_can_race, leases))
        self.writes: AccessLog[Work] = AccessLog(partial(_can_race, leases))
        self.latest = 0
        """The number of the last access."""
        self._tips: dict[Clock, None] = {}
        """Work that is ordered after the last access of each of these streams is ordered after all."""
        self._leader: Clock | None = None
        self.probed: dict[Clock, None] = {}
        """The streams on which a probe may have found more work complete than the host has awaited."""
        self.wanted: dict[int, list[Access]] = {}
        """By thread, the bytes that a strided download will keep, when it also reads the gaps between."""
        self._closed: deque[Clock] = deque()
        self._host = Clock(0)

    def add(self, work: Work, reads: Sequence[Access], writes: Sequence[Access], depth: int = 4) -> None:
        """Note what new work touches, and raise `RaceError` if that races. `depth` is for `find_site`."""
        queue = work.queue
        clock = queue.clock
        work.site = queue.site or find_site(depth)
        if work.number > clock.position:  # Unless a finalizer has overtaken it.
            clock.position = self.latest = work.number
        leads = clock is self._leader or self._takes_the_lead(clock)
        race = None if leads else self._check(clock, work.site, reads, writes)
        for each in reads:
            self.reads.add(each, work)
        for each in writes:
            self.writes.add(each, work)
        if race is not None:
            raise RaceError(race)

    def check_host(self, touched: Iterable[Access], writing: bool, site: Site) -> Race | None:
        """Check an access by the host. It is not logged, because no later work can race with it."""
        if self._takes_the_lead(self._host):
            return None
        reads, writes = ([], [*touched]) if writing else ([*touched], [])
        return self._check(self._host, site, reads, writes)

    def note_probed(self, point: Point) -> None:
        leader, position, seen = point
        for clock, number in seen.items():
            clock.probed = max(clock.probed, number)
        if position > leader.awaited and position >= (leader.probed_point or point)[1]:
            leader.probed, leader.probed_point = max(leader.probed, position), point
            self.probed[leader] = None

    def rely(self, address: int, nbytes: int, follower: Clock | None) -> None:
        """Order the host, or a stream, after the work on these bytes that probes have found complete."""
        # Usually the host has since awaited all that was probed, and there is nothing to look up.
        probed = self.probed
        while probed:
            clock, _ = probed.popitem()
            if clock.probed > clock.awaited:
                probed[clock] = None
                break
            clock.probed_point = None
        else:
            return
        for log in (self.reads, self.writes):
            for _, work in log.needed_near(access(0, address, nbytes)):
                point = work.queue.clock.probed_point
                if point is not None and work.number <= point[1]:
                    note_awaited(point) if follower is None else follower.join(point)

    def close(self, clock: Clock) -> None:
        """Note that a stream has been destroyed."""
        self._closed.append(clock)
        if len(self._closed) > _CLOSED_STREAMS_KEPT:
            oldest = self._closed.popleft()
            oldest.awaited, oldest.seen, oldest.probed_point = oldest.position, {}, None
            self._tips.pop(oldest, None)
            self.probed.pop(oldest, None)

    def _takes_the_lead(self, clock: Clock) -> bool:
        """Whether the clock is ordered after every access so far. If so, it becomes `_leader`."""
        self._leader, tips = None, self._tips
        while tips:
            other, _ = tips.popitem()
            if not clock.follows(other, other.position):
                tips[other] = tips[clock] = None
                return False
        tips[clock] = None
        self._leader = clock
        return True

    def _check(
        self, clock: Clock, site: Site, reads: Sequence[Access], writes: Sequence[Access]
    ) -> Race | None:
        """Return the race with the latest conflicting access that this site has not been warned about."""
        on_host, rivals = clock is self._host, []
        pairs = [(each, True, log) for each in writes for log in (self.writes, self.reads)]
        for mine, writing, log in pairs + [(each, False, self.writes) for each in reads]:
            for theirs, other in log.needed_near(mine):
                if not clock.follows(other.queue.clock, other.number) and meet(mine, theirs):
                    if other.reported != site:
                        rivals.append((other, log is self.writes, writing))
                if writing and not on_host and covers(mine, theirs):
                    log.discard(theirs)
        if not rivals:
            return None
        for other, _, _ in rivals:
            other.reported = site
        other, wrote, writing = max(rivals, key=lambda rival: rival[0].number)
        where = "the host" if on_host else f"stream {clock.handle:#x}"
        return Race(
            f"{describe(site)} {_verb(writing)} on {where} what {describe(other.site)} "
            f"{_verb(wrote)} on stream {other.queue.clock.handle:#x}, with no order between them; "
            f"{_remedy(site)}",
            site,
        )


def _can_race(leases: _Leases, touched: Access, work: Work) -> bool:
    """Whether a later access could race with this one."""
    clock = work.queue.clock
    number = work.number
    return number > clock.awaited and (
        number > clock.probed or (work.leased and leases.began_before(touched[0], number))
    )


def _verb(writing: bool) -> str:
    return "writes" if writing else "reads"


def _remedy(site: Site) -> str:
    """The advice for a race. Outside `Stream` and the device, a call may use streams the user cannot name."""
    if site[0].co_qualname.startswith(("Stream.", "SimulatedDevice.")):
        return "make the later stream wait_for the earlier"
    return (
        "declare a second stream with use_on, record any event for after= behind the earlier access, "
        "and let another thread's call return first"
    )
