"""Streams and events, whose work runs as late as possible.

- Work runs only inside `finish`, in order, and only if the work waited for depends on it.
- Only `Work.done` says whether work has ended. Finished work may linger in its queue, and removing it twice
  is harmless.
- Work runs without the device's lock, on one thread, so a slow kernel stalls only its own stream.
- A blocked wait polls. It holds no lock, so an interrupt leaves nothing to undo.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable

from dnnl_mem.drivers.sim.clocks import Clock
from dnnl_mem.drivers.sim.sites import Site

_NAP = 0.0005
_numbers = itertools.count(1)


class MisuseError(Exception):
    """A caller broke its side of the driver interface. It is recorded, then raised as a `DriverError`."""


class Work:
    """One entry of a queue: an action, or a wait for work on another queue."""

    __slots__ = (
        "action",
        "after",
        "done",
        "epilogue",
        "leased",
        "number",
        "queue",
        "reported",
        "runner",
        "site",
    )

    site: Site
    """The user's call that queued it. Only work in the history has one."""

    def __init__(self, queue: Queue, action: Callable[[], object] | None, after: Work | None) -> None:
        self.queue = queue
        self.action = action
        self.after = after
        self.done = False
        self.number = next(_numbers)
        self.epilogue: dict[object, Callable[[], object]] | None = None
        """Steps that run after the action and before the work is done, such as poisoning its memory."""
        self.leased = True
        """False for a pool's zeroing, which prepares memory for a lease and is not a use of it."""
        self.reported: object = None
        """The last site that was warned of a race with it, so that a call made in pieces warns only once."""
        self.runner: dict[None, list[int]] = {}
        """The thread that is running it. It is in a dict because `setdefault` tests and sets in one step."""

    def run(self, caller: list[int]) -> bool:
        """Run the action, unless someone else is doing so. Interrupted work stays queued."""
        try:
            if self.runner.setdefault(None, caller) is not caller:
                return self.done
            action = self.action
            if action is not None and not self.done:
                action()
            self.conclude() if self.epilogue else self.retire()
        except MisuseError:
            self.retire()
            raise
        finally:
            if not self.done and self.runner.get(None) is caller:
                self.runner.clear()
        return True

    def conclude(self) -> None:
        """End work whose action has run."""
        self.action = None
        while steps := self.epilogue:
            steps.popitem()[1]()
        self.retire()

    def retire(self) -> None:
        self.done = True
        self.action = self.after = self.epilogue = None
        try:  # Not `contextlib.suppress`, which would cost more than the rest of a small copy.
            self.queue.entries.remove(self)
        except ValueError:
            return


class Queue:
    """An in-order stream."""

    __slots__ = ("caller", "clock", "entries", "holds", "opaque", "site")

    def __init__(self, handle: int) -> None:
        self.clock = Clock(handle)
        self.opaque: Work | None = None
        """The newest work whose accesses are unknown: a wait, or a kernel that did not declare them all."""
        self.site: Site | None = None
        """The user's call that one of the library's own streams is serving."""
        self.caller = 0
        """The thread that made that call."""
        self.entries: deque[Work] = deque()
        self.holds: set[object] = set()

    def submit(self, action: Callable[[], object] | None, after: Work | None = None) -> Work:
        work = Work(self, action, after)
        self.entries.append(work)
        return work

    def last(self) -> Work | None:
        """The newest work, or `None` if all has ended."""
        while self.entries:
            try:
                work = self.entries[-1]
            except IndexError:
                # Without the GIL, older work may be removed between finding the last index and reading it.
                continue
            return None if work.done else work
        return None

    def drop(self) -> None:
        """End all work without running it."""
        for work in self.entries.copy():
            work.retire()


class Event:
    """A point in a queue. A timing event also queues work, which notes when the queue reaches it."""

    __slots__ = ("handle", "point", "seconds", "timing", "work")

    def __init__(self, handle: int, queue: Queue, timing: bool) -> None:
        self.handle = handle
        """The handle that `record` returned. Adopting the event gives it a second one."""
        self.point = queue.clock.now()
        self.timing = timing
        self.seconds: float | None = None
        self.work = queue.submit(self._note_time) if timing else queue.last()

    def _note_time(self) -> None:
        self.seconds = time.perf_counter()


def _advance(target: Work, caller: list[int]) -> Work | None:
    """Run what `target` needs, and then it. Return the work that stands in the way, if any."""
    goals = [target]
    while goals:
        goal = goals[-1]
        try:
            work = goal.queue.entries[0]
        except IndexError:
            work = goal
        after = work.after
        # This is tested after reading `work`, so if the goal is still pending, `work` is not behind it.
        if goal.done:
            goals.pop()
        elif work.done:
            work.retire()
        elif work.queue.holds:
            return work
        elif after is not None and not after.done:
            goals.append(after)
        elif not work.run(caller):
            return work
    return None


def finish(target: Work, timeout: float | None) -> bool:
    """Force `target` to end, waiting at most `timeout` seconds for holds and for other threads."""
    caller = [threading.get_ident()]
    deadline = None if timeout is None else time.monotonic() + timeout
    while (obstacle := _advance(target, caller)) is not None:
        if deadline is not None and time.monotonic() >= deadline:
            return False
        if obstacle.runner.get(None) == caller and not obstacle.done:
            raise MisuseError("a kernel or finalizer waits for the work that it interrupted")
        time.sleep(_NAP)
    return True
