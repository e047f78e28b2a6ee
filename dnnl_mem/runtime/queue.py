"""In-order queues, and the rules that make reuse of memory safe across them.

Invariants:

1. A block is reused in the order of its home queue, which needs no event.
2. Before a guest queue first touches a pooled lease it waits for home, where the previous lease's work
   may still be queued. It is noted in `block.guests` before the work is submitted.
3. The host is in no queue's order: it waits for home and guests before it touches the memory.
4. Borrowed memory has no pool to hold it back, so the queue keeps its owner until the work has ended.
5. `keep` follows its work inside a `try`, and is repeated in the handler. Ctrl-C could cut a `finally` short.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from dnnl_mem.runtime import fork
from dnnl_mem.runtime.backlog import Backlog, Job
from dnnl_mem.runtime.context import Context, release
from dnnl_mem.runtime.lease import DECLARED, Block, Lease, Loan
from dnnl_mem.runtime.roster import Roster

WAIT_SLICE_SECONDS = 0.05
"""The longest that a wait stays in the driver, where Ctrl-C cannot reach it."""

# A queue that nobody waits for still lets go of what it keeps, after this many objects or bytes.
_CHECKPOINT_OBJECTS = 64
_CHECKPOINT_BYTES = 8 << 20


class Queue:
    """A native queue, destroyed (or handed back) after its last reference and its last work."""

    __slots__ = (
        "__weakref__",
        "_lock",
        "_unchecked",
        "abandoned",
        "backlog",
        "borrowed",
        "context",
        "handle",
        "peers",
    )

    def __init__(self, peers: Queues, handle: int, borrowed: bool) -> None:
        self.peers = peers
        self.context = peers.context
        self.handle = handle
        self.borrowed = borrowed
        # Its stream is closed or gone; only memory that it has touched still refers to it.
        self.abandoned = False
        self.backlog = Backlog(self.context, handle)
        self._lock = threading.RLock()
        self._unchecked = 0
        fork.watch(self)

    def wait(self) -> None:
        """Block until the work so far has ended."""
        while not self.backlog.synchronize(WAIT_SLICE_SECONDS):
            pass

    def is_idle(self, timeout: float | None = 0.0) -> bool:
        return self.backlog.synchronize(timeout)

    def notify(self, job: Job) -> None:
        self.backlog.notify(job)

    def lead(self, follower: Queue) -> None:
        """Order the later work of `follower` after this queue's work so far."""
        if follower is not self:
            self.lead_native(follower.handle)

    def lead_native(self, follower: int) -> None:
        """`lead` for a native queue, which need only be valid during the call."""
        if not self.backlog.detached:
            driver = self.context.driver
            event = driver.record(self.handle)
            try:
                driver.wait_event(follower, event)
            finally:
                release(driver.release_event, event)

    def submit(self, leases: Sequence[Lease], work: Callable[..., object], *args: object) -> None:
        """Call `work(handle, *args)`, which queues work on the memory of `leases`."""
        for lease in leases:
            if lease.origin.home is not self or type(lease.origin) is Loan:
                break
        else:
            work(self.handle, *args)
            return
        backlog = self.backlog
        with self._lock:
            visited = [lease for lease in leases if self._admit(lease)]
            try:
                work(self.handle, *args)
                self._note_submitted(leases, visited)
            except BaseException:
                self._note_submitted(leases, visited)
                raise
        if self.context.driver.traits.host_only:
            backlog.advance(next(backlog.tickets))

    def keep(self, keepsake: object, start: int = 0, end: int = 0, weight: int = 0) -> None:
        """Hold `keepsake`, which ties up `weight` bytes, until the work so far has ended."""
        backlog = self.backlog
        backlog.kept.append((next(backlog.tickets), start, end, keepsake))
        if len(backlog.kept) == 1:
            self._unchecked = 0
        self._unchecked += weight + _CHECKPOINT_BYTES // _CHECKPOINT_OBJECTS
        # A closed engine gets no trim, and what a queue keeps may keep that queue alive.
        if self._unchecked >= _CHECKPOINT_BYTES or self.context.unattended:
            self._unchecked = 0
            backlog.poll()
            release(backlog.add_checkpoint)

    def declare(self, lease: Lease, ordered: bool = True) -> None:
        """Note that foreign work on this queue may use the lease at any time while it lives.

        `ordered=False` says that this queue has just been ordered after the lease's home.
        """
        with self._lock:
            self._admit(lease, ordered)
        if isinstance(lease.origin, Loan) and not lease.origin.guarded:
            self.peers.guard(lease)

    def _note_submitted(self, leases: Sequence[Lease], visited: list[Lease]) -> None:
        ticket = next(self.backlog.tickets)
        for lease in visited:
            lease.block.guests[self] = ticket  # type: ignore[index]
        for lease in leases:
            if isinstance(lease.origin, Loan):
                self.peers.has_borrowed |= lease.origin.host_accessible
                block = lease.block
                self.keep(lease.origin.owner, block.address, block.address + block.nbytes)

    def _admit(self, lease: Lease, ordered: bool = True) -> bool:
        """Make this queue a guest; return whether the use should be stamped with its ticket afterwards."""
        origin, block = lease.origin, lease.block
        pooled = not isinstance(origin, Loan)
        if pooled and origin.home is self:
            return False
        guests = block.guests if block.guests is not None else self.peers.open_guest_list(block)
        previous = guests.get(self)
        if previous is None:
            # Otherwise a long-lived storage would keep every short-lived stream that ever touched it.
            for guest in [guest for guest in guests.copy() if guest.abandoned and guest.is_idle()]:
                guests.pop(guest, None)
            if pooled and ordered and origin.home is not None:
                origin.home.lead(self)
        guests[self] = DECLARED
        return previous != DECLARED

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


class UnknownQueues(Queue):
    """Stands for queues that we may not name, because their owners can destroy them at any time."""

    __slots__ = ()

    def wait(self) -> None:
        self.context.driver.synchronize_device()

    def is_idle(self, timeout: float | None = 0.0) -> bool:
        return False

    def notify(self, job: Job) -> None:
        release(self.wait)
        job.passed()

    def lead_native(self, follower: int) -> None:
        self.wait()

    def declare(self, lease: Lease, ordered: bool = False) -> None:
        super().declare(lease, ordered=False)


def after(queues: Iterable[Queue], action: Callable[[], object]) -> None:
    """Run `action` once the work so far on `queues` has ended: now if it has, else in a later call."""
    distinct = dict.fromkeys(queues)
    job = Job(action, len(distinct) + 1)
    for queue in distinct:
        queue.notify(job)
    job.passed()


class Queues:
    """The live queues of one engine."""

    __slots__ = ("__weakref__", "_lock", "_roster", "context", "has_borrowed")

    def __init__(self, context: Context) -> None:
        self.context = context
        # Whether work was ever queued on borrowed memory that the host can touch.
        self.has_borrowed = False
        self._roster: Roster[Queue] = Roster()
        self._lock = threading.RLock()
        fork.watch(self)

    def live(self) -> list[Queue]:
        return [queue for queue in self._roster if not queue.backlog.detached]

    def create(self) -> Queue:
        driver = self.context.driver
        queue = Queue(self, driver.create_stream(), borrowed=False)
        destroy = Job(partial(release, driver.destroy_stream, queue.handle))
        self.context.finalize(queue, queue.backlog.notify, destroy)
        self._roster.add(queue)
        return queue

    def borrow(self, handle: int, owner: object = None) -> Queue:
        """A queue over someone's native one. A handle that is one of ours gives that queue."""
        for queue in self._roster:
            if queue.handle == handle and not queue.borrowed:
                return queue
        self.context.driver.adopt_stream(handle)
        queue = Queue(self, handle, borrowed=True)
        self.context.finalize(queue, _hand_back, queue.backlog, owner)
        self._roster.add(queue)
        return queue

    def open_guest_list(self, block: Block) -> dict[Queue, float]:
        with self._lock:
            if block.guests is None:
                block.key = 0
                block.guests = {}
            return block.guests

    def users(self, lease: Lease) -> list[Queue]:
        """The queues, home first, that may have unfinished work on the lease's memory."""
        home, borrowed = lease.origin.home, type(lease.origin) is Loan
        if lease.block.guests is None and home is not None and not borrowed:
            return [home]
        users = [home, *busy_guests(lease.block)]
        if borrowed:
            users += self.borrowers(lease.block.address, lease.block.nbytes)
        return [queue for queue in dict.fromkeys(users) if queue is not None]

    def guard(self, lease: Lease, give_back: Callable[[], object] | None = None) -> None:
        """Once a borrowed lease and all work on its memory have ended, call `give_back`; drop the owner."""
        assert isinstance(lease.origin, Loan)
        lease.origin.guarded = True
        self.context.finalize(lease, self._end_loan, lease.block, lease.origin.owner, give_back)

    def _end_loan(self, block: Block, owner: object, give_back: Callable[[], object] | None) -> None:
        after(
            busy_guests(block) + self.borrowers(block.address, block.nbytes),
            partial(_call_holding, give_back, owner),
        )

    def borrowers(self, address: int, nbytes: int) -> list[Queue]:
        """Queues with work on these addresses through any loan: one buffer may be wrapped many times."""
        low, high = address, address + nbytes
        return [
            queue
            for queue in self._roster
            if queue.backlog.kept
            and any(start < high and low < end for _, start, end, _ in queue.backlog.kept.copy())
        ]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


def busy_guests(block: Block) -> list[Queue]:
    """The guests that are not known to have finished with the block."""
    if not block.guests:
        return []
    return [queue for queue, ticket in block.guests.copy().items() if ticket > queue.backlog.completed]


def _call_holding(action: Callable[[], object] | None, keepsake: object) -> None:
    if action is not None:
        action()


def _hand_back(backlog: Backlog, owner: object) -> None:
    disown = partial(release, backlog.context.driver.disown_stream, backlog.stream)
    job = Job(partial(_call_holding, disown, owner))
    # With no owner the queue may be gone, so it is touched only if something of ours is waiting for it.
    if owner is not None or backlog.kept or backlog.checkpoints:
        backlog.notify(job)
    else:
        job.passed()
