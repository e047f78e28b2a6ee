"""What must wait until a queue has passed a point: objects to keep alive, and cleanup to run.

Invariants:

- A ticket is drawn *after* its work was submitted, and a wait draws its own *before* it starts. So when a
  wait succeeds, all work with a smaller ticket has ended. `completed` may lag; it never runs ahead.
- Finalizers come here from any thread and any line, so nothing takes a lock. An entry is acted on by
  whoever manages to remove it.
- A backlog outlives its queue for as long as it has fences, and then uses only their events.
- `_with_fences` lists just the backlogs that have fences or postponed jobs. An empty one would never be taken
  off, and would keep its context open.
- A job for which no fence can be had is postponed, and never waited for. A captured queue gets its fence from
  the first poll after the capture. A `WaitedBacklog` has none, so its jobs pass with the next wait for it.
  A queue with a `borrower` gets its fence only on that thread, since its lender may be using it on any other.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import TypeVar

from dnnl_mem._interrupts import results_of
from dnnl_mem.drivers.base import CapturedError
from dnnl_mem.errors import DeviceLostError, Error
from dnnl_mem.runtime import graphs
from dnnl_mem.runtime.context import Context, release

WAIT_SLICE_SECONDS = 0.05
"""The longest that a wait stays in the driver, where Ctrl-C cannot reach it."""

# How long cleanup waits for a busy queue when no later call may come to finish it.
_LAST_CHANCE_SECONDS = 1.0

_Entry = TypeVar("_Entry", tuple[int, object], "tuple[int, Job]", "tuple[int, Fence, Job | None]")

_with_fences: dict[Backlog, None] = {}


class Fence:
    """A native event, released with the last reference."""

    __slots__ = ("__weakref__", "handle", "ticket")

    def __init__(self, backlog: Backlog, timing: bool = False) -> None:
        context = backlog.context
        self.ticket = next(backlog.tickets)
        self.handle = context.driver.record(backlog.stream, timing)
        context.finalize(self, release, context.driver.release_event, self.handle)


class Job:
    """Cleanup that runs once `passed` has been called `count` times."""

    __slots__ = ("_action", "_countdown")

    def __init__(self, action: Callable[[], object], count: int = 1) -> None:
        self._action = action
        self._countdown = list(range(count))

    def passed(self) -> None:
        if self._countdown.pop() == 0:
            self._action()


class Backlog:
    """The progress of one native queue."""

    __slots__ = (
        "borrower",
        "completed",
        "context",
        "fences",
        "handed_back",
        "kept",
        "postponed",
        "stream",
        "tickets",
    )

    def __init__(self, context: Context, stream: int) -> None:
        self.context = context
        self.stream = stream
        # A borrowed queue that was drained and handed back; its owner may have destroyed it.
        self.handed_back = False
        # The thread that borrowed a queue which two threads may not use at once.
        self.borrower: int | None = None
        self.tickets = itertools.count(1)
        self.completed = 0
        self.kept: deque[tuple[int, object]] = deque()
        self.fences: deque[tuple[int, Fence, Job | None]] = deque()
        self.postponed: deque[tuple[int, Job]] = deque()

    def advance(self, ticket: int) -> None:
        """Note that the work before `ticket` has ended, and let go of what waited for it."""
        if ticket > self.completed:
            self.completed = ticket
        while self.kept and _pop_passed(self.kept, ticket):
            pass
        if self.fences or self.postponed:
            while entry := _pop_passed(self.fences, ticket) or _pop_passed(self.postponed, ticket):
                if entry[-1] is not None:
                    entry[-1].passed()
            self._update_list()

    def _update_list(self) -> None:
        # Another thread may add or take an entry meanwhile, so whoever writes looks again afterwards.
        listed = None
        while listed != (waiting := bool(self.fences or self.postponed)):
            if waiting:
                _with_fences[self] = None
            else:
                _with_fences.pop(self, None)
            listed = waiting

    def synchronize(self, timeout: float | None, probing: bool = False) -> bool:
        """Wait at most `timeout` seconds for the work so far; return whether it has ended."""
        ticket = next(self.tickets)
        driver = self.context.driver
        try:
            if not (
                self.handed_back or (driver.probe if probing else driver.synchronize)(self.stream, timeout)
            ):
                return False
        except DeviceLostError:
            self.advance(ticket)
            raise
        self.advance(ticket)
        return True

    def wait(self) -> None:
        """Block until the work so far has ended."""
        while not self.synchronize(WAIT_SLICE_SECONDS):
            pass

    def pass_unfenced(self) -> None:
        """Block until the jobs for which this thread can have no fence have passed, on any engine."""
        if self.postponed and self.borrower == get_ident():
            self.wait()
        elif self.postponed and self.borrower is not None:
            ticket = next(self.tickets)
            self.context.driver.synchronize_device()
            self.advance(ticket)

    def notify(self, job: Job) -> None:
        """Pass `job` once the work so far has ended. If the driver cannot tell when, it is not passed."""
        release(self._notify, job)

    def _notify(self, job: Job) -> None:
        try:
            if not self._is_known_idle():
                # Nobody may wait for this queue, and it may never be idle.
                self.poll()
                self.add_fence(job)
                return
        except DeviceLostError:
            pass
        job.passed()

    def _is_known_idle(self) -> bool:
        try:
            return self.synchronize(_LAST_CHANCE_SECONDS if self.context.engine_closed else 0.0, probing=True)
        except DeviceLostError:
            return True
        except Error:
            return False

    def add_fence(self, job: Job | None = None) -> None:
        """Record a point that `poll` can see pass, even if the queue is never idle."""
        try:
            fence = Fence(self)
            self.fences.append((fence.ticket, fence, job))
        except CapturedError:
            if job is None:
                return
            self.postponed.append((next(self.tickets), job))
        self._update_list()

    def poll(self, timeout: float = 0.0, before: int | None = None) -> None:
        """Advance past each fence that has been reached, of those before a ticket; by default, before now."""
        if self.postponed and self.borrower in (None, get_ident()):
            self._fence_postponed()
        before = before or next(self.tickets)
        while (head := _first(self.fences)) is not None and head[0] < before:
            ticket, fence, _ = head
            try:
                if not self.context.driver.probe_event(fence.handle, timeout):
                    return
            except DeviceLostError:
                pass
            except Error:
                return
            self.advance(ticket)

    def _fence_postponed(self) -> None:
        # Holding a job keeps the queue from being destroyed meanwhile, so each is taken before it is fenced.
        with contextlib.suppress(IndexError):
            for entry in results_of(self.postponed.popleft):
                if self.handed_back:
                    entry[1].passed()
                    continue
                try:
                    fence = Fence(self)
                    self.fences.append((fence.ticket, fence, entry[1]))
                except DeviceLostError:
                    entry[1].passed()
                except Error:
                    self.postponed.appendleft(entry)
                    break
        self._update_list()


class WaitedBacklog(Backlog):
    """The progress of work that takes no event, so that only a wait can tell it, or perhaps a query."""

    __slots__ = ("_is_idle", "_wait")

    def __init__(self, context: Context, wait: Callable[[], object], is_idle: Callable[[], bool]) -> None:
        super().__init__(context, 0)
        self._wait = wait
        self._is_idle = is_idle

    def synchronize(self, timeout: float | None, probing: bool = False) -> bool:
        ticket = next(self.tickets)
        try:
            if self.handed_back:
                pass
            elif timeout != 0:
                self._wait()
            elif not self._is_idle():
                return False
        except DeviceLostError:
            self.advance(ticket)
            raise
        self.advance(ticket)
        return True

    def notify(self, job: Job) -> None:
        self.postponed.append((next(self.tickets), job))
        self._update_list()
        self._fence_postponed(_LAST_CHANCE_SECONDS)

    def pass_unfenced(self) -> None:
        self.wait()

    def add_fence(self, job: Job | None = None) -> None:
        """There is no queue to record one on."""

    def _fence_postponed(self, timeout: float = 0.0) -> None:
        self.synchronize(0.0)


class DeviceBacklog(WaitedBacklog):
    """The progress of all queues in a context."""

    __slots__ = ()

    def __init__(self, context: Context, wait: Callable[[], object]) -> None:
        super().__init__(context, wait, bool)

    def _fence_postponed(self, timeout: float = 0.0) -> None:
        """No wait will come on a closed engine, so ask a driver that can tell without one."""
        ticket = next(self.tickets)
        try:
            if self.context.engine_closed and self.context.driver.probe_device(timeout):
                self.advance(ticket)
        except DeviceLostError:
            self.advance(ticket)


def _first(entries: deque[_Entry]) -> _Entry | None:
    try:
        return entries[0] if entries else None
    except IndexError:
        return None


def _pop_passed(entries: deque[_Entry], ticket: int) -> _Entry | None:
    """Remove and return the first entry, unless it comes after `ticket`."""
    while entries:
        try:
            head = entries[0]
            if head[0] > ticket:
                break
            entries.remove(head)
        except (ValueError, IndexError):
            continue
        return head
    return None


def reap() -> None:
    """Run the deferred cleanup that has become due, on any engine. Does not block."""
    graphs.reap()
    if _with_fences:
        for backlog in _with_fences.copy():
            if not backlog.context.forked:
                backlog.poll()


def drain(context: Context) -> None:
    """Wait for all deferred cleanup on `context`, that of dead queues included, and run it.

    What other engines have left waiting for the same device is included, since they may get no more calls.
    """
    graphs.reap()
    identity = context.driver.traits.identity
    for backlog in _with_fences.copy():
        theirs = backlog.context
        if theirs.driver.traits.identity == identity and not theirs.forked:
            with contextlib.suppress(CapturedError, DeviceLostError):
                backlog.pass_unfenced()
    reap()
    for backlog in _with_fences.copy():
        # Another thread may go on adding fences for ever.
        now = next(backlog.tickets)
        while backlog.context is context and (head := _first(backlog.fences)) is not None and head[0] < now:
            backlog.poll(WAIT_SLICE_SECONDS, now)
