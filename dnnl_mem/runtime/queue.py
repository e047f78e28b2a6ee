"""In-order queues, and what they keep alive. They know nothing of memory; `ordering` does.

While a queue is captured, nothing can be learnt of its earlier work: it is never idle, and a wait for it
raises `CapturedError`. Its new work goes into a graph, which follows other queues by a wait on the host.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from threading import get_ident
from typing import TypeVar

from dnnl_mem import _os
from dnnl_mem._interrupts import WeakList
from dnnl_mem.drivers.base import CapturedError, Driver, Priority
from dnnl_mem.runtime import graphs
from dnnl_mem.runtime.backlog import WAIT_SLICE_SECONDS, Backlog, DeviceBacklog, Job, WaitedBacklog
from dnnl_mem.runtime.cleanup import after
from dnnl_mem.runtime.context import Context, release

# A queue that nobody waits for still lets go of what it keeps, after this many objects or bytes.
_FENCE_OBJECTS = 64
_FENCE_BYTES = 8 << 20

_Queue = TypeVar("_Queue", bound="Queue")

_capturable: WeakList[Queue] = WeakList()
# The queues of all engines. Several may stand for one native queue.
_by_handle: dict[int, WeakList[Queue]] = {}


class Queue:
    """A native queue, destroyed (or handed back) after its last reference and its last work."""

    __slots__ = (
        "__weakref__",
        "_unchecked",
        "backlog",
        "borrowed",
        "borrowed_in",
        "closed",
        "context",
        "exposed",
        "feeds_graph",
        "hand_back",
        "handle",
        "is_captured",
        "is_frameworks",
        "is_quiet",
        "is_service",
        "lock",
        "peers",
        "serves_finalizers",
    )

    def __init__(self, peers: Queues, handle: int, borrowed: bool) -> None:
        self.peers = peers
        self.context = peers.context
        self.handle = handle
        self.borrowed = borrowed
        self.is_service = False
        # It was found as a framework's current queue, and no `Stream` stands for it.
        self.is_frameworks = False
        # The graph that it was being captured into when it was borrowed, or 0.
        self.borrowed_in = 0
        # Someone else has its native handle, and so may have work on it that we do not know of.
        self.exposed = False
        # Asks the driver, but only of a queue that is exposed. `bool()` is the quickest `False`.
        self.is_captured: Callable[[], bool] = bool
        # A quicker `probe` of an exposed queue, which lets go of nothing. `False` leaves the question open.
        self.is_quiet: Callable[[], bool] = bool
        # Memory has been given to a graph through it, so its next work may be that graph's too.
        self.feeds_graph = False
        # A finalizer may wait for it, and give it work.
        self.serves_finalizers = True
        # Its stream is closed or gone; only memory that it has touched still refers to it.
        self.closed = False
        self.backlog = Backlog(self.context, handle)
        # Tells the driver, once, that a borrowed queue is no longer ours.
        self.hand_back: Callable[[], object] = lambda: None
        # Held while this queue is made a guest and its work is submitted.
        self.lock = _os.new_lock()
        self._unchecked = 0
        _os.watch_forks(self)

    def expose(self) -> int:
        """The native handle, for someone else."""
        if not self.exposed:
            if (capture := self.context.driver.capture) is not None:
                self.is_captured, self.is_quiet = capture.expose(self.handle), capture.idle_test(self.handle)
                _capturable.add(self)
            self.exposed = True
        return self.handle

    def is_valid_on(self, device: Hashable) -> bool:
        """Whether it is a queue of the device with this identity, and its owner cannot have destroyed it."""
        gone = self.backlog.handed_back or (self.borrowed and self.closed)
        return not gone and self.context.driver.traits.identity == device

    def refuse_capture(self, action: str) -> None:
        if self.is_captured():
            raise CapturedError.of(self.handle, action)

    def graph(self) -> int:
        """The number of the graph that the queue is being captured into, or 0."""
        capture = self.context.driver.capture
        return capture.identify(self.handle) if capture is not None and self.is_captured() else 0

    def keep_in_graph(self, keepalive: object) -> bool:
        """If the queue is being captured, hold `keepalive` until the graph has died, and return `True`."""
        capture = self.context.driver.capture
        feeding = capture is not None and self.is_captured() and graphs.keep(capture, self.handle, keepalive)
        self.feeds_graph = feeding
        return feeding

    def wait(self) -> None:
        """Block until the work so far has ended."""
        # `Backlog.wait`, inlined for speed.
        while not self.backlog.synchronize(WAIT_SLICE_SECONDS):
            pass

    def wait_to_close(self) -> None:
        """`wait`, unless all of its work is in the graph that it was borrowed for, which keeps that alive."""
        if self.borrowed_in and self.borrowed_in == self.graph():
            self.backlog.advance(next(self.backlog.tickets))
        else:
            self.wait()

    def try_wait(self) -> bool:
        """`wait`, unless a capture forbids it; say whether the work has ended."""
        try:
            self.wait()
        except CapturedError:
            return False
        return True

    def is_idle(self, timeout: float | None = 0.0) -> bool:
        try:
            return self.backlog.synchronize(timeout)
        except CapturedError:
            return False

    def probe(self, timeout: float = 0.0) -> bool:
        """`is_idle` for bookkeeping: it is no wait in the user's program, and so hides no race."""
        try:
            return self.backlog.synchronize(timeout, True)
        except CapturedError:
            return False

    def notify(self, job: Job) -> None:
        self.backlog.notify(job)

    def wait_for(self, other: Queue, for_reuse: bool = False) -> None:
        """Order this queue's later work after the other's so far. Blocks if no event can join the two."""
        if other is not self:
            other.precede(self.handle, self.context.driver, for_reuse)

    def inherit_from(self, other: Queue) -> None:
        """`wait_for`, in order to take over the other's memory. An order within a graph is not enough."""
        if other is not self and self.is_captured():
            other.wait()
        else:
            self.wait_for(other)

    def precede(self, follower: int, driver: Driver, for_reuse: bool = False) -> None:
        """`wait_for`, for a native queue of `driver` that need only be valid during the call."""
        ours = self.context.driver
        domain = ours.traits.event_domain
        if driver is not ours and (domain is None or domain != driver.traits.event_domain):
            self.wait()
        elif not self.backlog.handed_back:
            order_native(ours, self.handle, driver, follower, for_reuse)

    def lead(self, follower: int, driver: Driver) -> None:
        """`precede`, unless either queue is being captured."""
        if (capture := driver.capture) is not None and driver is self.context.driver:
            capture.order(follower, self.handle)
        elif not (self.is_captured() or (capture is not None and capture.is_captured(follower))):
            self.precede(follower, driver)

    def follow(self, leader: Queue) -> None:
        """`wait_for`, unless either queue is being captured."""
        leader.lead(self.handle, self.context.driver)

    def leave(self) -> None:
        """Never touch the native queue again."""
        self.is_captured = self.is_quiet = bool
        self.backlog.handed_back = True

    def let_go_later(self) -> None:
        """Nobody will wait for this queue again, so have a fence let go of what it keeps."""
        if self.backlog.kept:
            after(self.context, [self], lambda: None)

    def watch_progress(self) -> None:
        """Have a fence show when the work so far has ended, if others may keep the queue busy for ever."""
        if self.exposed and not self.backlog.fences:
            release(self.backlog.add_fence)

    def keep(self, keepalive: object, weight: int = 0) -> None:
        """Hold `keepalive`, which ties up `weight` bytes, until the work so far has ended."""
        if self.feeds_graph and self.keep_in_graph(keepalive):
            return
        backlog = self.backlog
        backlog.kept.append((next(backlog.tickets), keepalive))
        if len(backlog.kept) == 1:
            self._unchecked = 0
        self._unchecked += weight + _FENCE_BYTES // _FENCE_OBJECTS
        # A closed engine gets no trim, and what a queue keeps may keep that queue alive.
        if self._unchecked >= _FENCE_BYTES or self.context.engine_closed:
            self._unchecked = 0
            backlog.poll()
            release(backlog.add_fence)

    def _after_fork(self) -> None:
        # An engine that still works may have this queue among the users of its memory.
        if not self.context.driver.traits.survives_fork:
            self.leave()


class UnknownQueues(Queue):
    """Stands for queues that we may not name, because their owners can destroy them at any time."""

    __slots__ = ()

    def __init__(self, peers: Queues, any_captured: Callable[[], bool]) -> None:
        """`any_captured` tells whether a framework is capturing on this thread."""
        super().__init__(peers, 0, borrowed=True)
        self.exposed, self.serves_finalizers = True, False
        self.backlog = DeviceBacklog(self.context, partial(_wait_for_device, self.context, any_captured))

    def wait_for(self, other: Queue, for_reuse: bool = False) -> None:
        """They cannot be ordered. Whoever hands memory to them orders or waits for its users."""

    def precede(self, follower: int, driver: Driver, for_reuse: bool = False) -> None:
        """A wait would break the follower's capture. Its work runs only in replays, which the user orders."""
        if driver.capture is None or not driver.capture.is_captured(follower):
            self.wait()

    def settle(self) -> None:
        """Wait for the device if cleanup is waiting for that, which no finalizer may do."""
        if self.backlog.postponed:
            self.try_wait()


class HostQueue(Queue):
    """A framework's queue that takes none of our events, so that the host keeps the order, by waiting."""

    __slots__ = ()

    def __init__(self, peers: Queues, wait: Callable[[], object], is_idle: Callable[[], bool]) -> None:
        super().__init__(peers, 0, borrowed=True)
        self.exposed = True
        self.backlog = WaitedBacklog(self.context, wait, is_idle)

    def precede(self, follower: int, driver: Driver, for_reuse: bool = False) -> None:
        self.wait()

    def lead(self, follower: int, driver: Driver) -> None:
        self.try_wait()

    def follow(self, leader: Queue) -> None:
        leader.try_wait()


class Relay(Queue):
    """A queue of ours that follows a framework's, which may be destroyed once the present call has ended."""

    __slots__ = ("followed",)

    followed: int

    def catch_up(self) -> None:
        """Follow the framework's work so far, unless that is being captured."""
        capture = self.context.driver.capture
        assert capture is not None
        capture.order(self.handle, self.followed)

    def is_followed_captured(self) -> bool:
        capture = self.context.driver.capture
        return capture is not None and capture.is_captured(self.followed)

    def follow(self, leader: Queue) -> None:
        """Order the framework's own queue. Only for the call that has caught up with it."""
        leader.lead(self.followed, self.context.driver)


class Queues:
    """The live queues of one engine."""

    __slots__ = ("__weakref__", "_queues", "context")

    def __init__(self, context: Context) -> None:
        self.context = context
        self._queues: WeakList[Queue] = WeakList()

    def live(self) -> list[Queue]:
        return [queue for queue in self._queues if not queue.backlog.handed_back]

    def created(self, handle: int) -> Queue | None:
        """The queue of ours that has this handle."""
        return next(
            (each for each in _by_handle.get(handle, ()) if each.peers is self and not each.borrowed), None
        )

    def named(self, handle: int) -> list[Queue]:
        """The queues that have this handle and are still valid: ours, and those that a framework has too."""
        identity = self.context.driver.traits.identity
        return [
            queue
            for queue in _by_handle.get(handle, ())
            if (queue.peers is self or (queue.exposed and queue.context.driver.capture))
            and queue.is_valid_on(identity)
        ]

    def create(self, priority: Priority = Priority.NORMAL) -> Queue:
        return self._own(Queue(self, self.context.driver.create_stream(priority), borrowed=False))

    def relay(self, followed: int) -> Relay:
        relay = self._own(Relay(self, self.context.driver.create_stream(), borrowed=False))
        relay.followed, relay.exposed = followed, True
        return relay

    def borrow(self, handle: int, owner: object = None) -> Queue:
        """A queue over someone's native one. A handle that is one of ours gives that queue."""
        if (ours := self.created(handle)) is not None:
            return ours
        self.context.driver.adopt_stream(handle)
        queue = Queue(self, handle, borrowed=True)
        queue.expose()
        if not self.context.driver.traits.finalizers_use_borrowed_queues:
            queue.serves_finalizers, queue.backlog.borrower = False, get_ident()
        with contextlib.suppress(CapturedError):
            queue.borrowed_in = queue.graph()
        queue.hand_back = self.context.finalize(queue, _hand_back, queue.backlog, owner)
        return self._add(queue)

    def _own(self, queue: _Queue) -> _Queue:
        destroy = partial(self.context.driver.destroy_stream, queue.handle)
        self.context.finalize(queue, after, self.context, [queue.backlog], lambda: None, [destroy])
        return self._add(queue)

    def _add(self, queue: _Queue) -> _Queue:
        self._queues.add(queue)
        _by_handle.setdefault(queue.handle, WeakList()).add(queue)
        weakref.finalize(queue, _forget_handle, queue.handle).atexit = False
        return queue


def _forget_handle(handle: int) -> None:
    # If this races with the borrowing of that handle, exports to it only take the slower way of a stranger's.
    if not any(_by_handle.get(handle, ())):
        _by_handle.pop(handle, None)


def order_native(ours: Driver, leader: int, theirs: Driver, follower: int, for_reuse: bool = False) -> None:
    """Order the follower's later work after the leader's so far. The two drivers take each other's events."""
    capture = theirs.capture
    if capture is not None and ours is theirs and capture.order(follower, leader):
        return
    if capture is None or not capture.is_captured(follower):
        event = ours.record(leader)
        try:
            (theirs.wait_event_for_reuse if for_reuse else theirs.wait_event)(follower, event)
        finally:
            release(ours.release_event, event)
    elif ours.capture is not None and ours.capture.identify(leader) == capture.identify(follower):
        capture.join(follower, leader)
    else:
        while not ours.synchronize(leader, WAIT_SLICE_SECONDS):
            pass


def _hand_back(backlog: Backlog, owner: object) -> None:
    # With no owner the queue may be gone, so it is touched only if something of ours is waiting for it.
    waited = [backlog] if owner is not None or backlog.kept or backlog.fences or backlog.postponed else []
    disown = partial(backlog.context.driver.disown_stream, backlog.stream)
    after(backlog.context, waited, [owner].clear, [disown])


def _wait_for_device(context: Context, any_captured: Callable[[], bool]) -> None:
    action = "wait for the whole device, as memory exported to an unknown stream needs"
    for queue in _capturable:
        if queue.is_valid_on(context.driver.traits.identity):
            queue.refuse_capture(action)
    if any_captured():
        raise CapturedError(
            f"a framework is capturing a graph, so we cannot {action}; do that before or after"
        )
    context.driver.synchronize_device()
