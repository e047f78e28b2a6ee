"""Who waits for whom: the rules that make the use and reuse of memory safe across queues.

Invariants:

1. A block is reused in the order of its home queue, which needs no event.
2. Before a guest queue first touches a pooled lease it waits for home, where the previous lease's work
   may still be queued. It is noted in `block.guests` before the work is submitted.
3. The host is in no queue's order: it waits for home and guests before it touches the memory.
4. Borrowed memory has no pool to hold it back, so the queue keeps its owner until the work has ended.
5. One buffer may be borrowed many times. Each such block that has guests is in `_borrowed` for as long as
   its lease or its work lasts, so the others find those guests by address, in any engine.
6. A loan of memory that is already under a lease of ours is a use of that lease too.
7. A use on a captured queue is a declared use, and the graph holds the lease.
8. Every wait and every submission also obeys `reach`, which has the rules for undeclared work.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeVarTuple

from dnnl_mem import _os
from dnnl_mem.runtime import graphs, reach, visits
from dnnl_mem.runtime.block_index import BlockIndex
from dnnl_mem.runtime.cleanup import after
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.frameworks import Frameworks
from dnnl_mem.runtime.keeper import Keeper
from dnnl_mem.runtime.lease import DECLARED, Block, Holder, Lease, check_awake, with_bases
from dnnl_mem.runtime.queue import Queue, UnknownQueues

_Arguments = TypeVarTuple("_Arguments")

GiveBack = Callable[[object], object]
"""Ends a loan with the driver. It is given the owner, which it must keep if it has to put that off."""

# What an owner is taken to hold at least, since a small loan may be a slice of a large tensor.
_OWNER_BYTES = 4 << 20

_frameworks_of: Callable[[Lease], Frameworks] = attrgetter("origin.core.frameworks")

_borrowed = BlockIndex()
_opening_guest_list = _os.new_lock()


class _GraphHold:
    def __init__(self, lease: Lease) -> None:
        self.lease: Lease | None = lease
        self.role = "graph"


def busy_guests(block: Block) -> list[Queue]:
    """The guests that are not known to have finished with the block."""
    if not (guests := block.guests):
        return []
    return [queue for queue, ticket in guests.copy().items() if ticket > queue.backlog.completed]


def borrowers(address: int, nbytes: int) -> list[Queue]:
    """The queues that may have unfinished work on these addresses through any loan."""
    return [queue for block in _borrowed.overlapping(address, nbytes) for queue in busy_guests(block)]


def any_borrowers() -> bool:
    return not _borrowed.is_empty()


def users(lease: Lease) -> list[Queue]:
    """The queues, home first, that may have unfinished work on the lease's memory, as far as we were told."""
    origin, block = lease.origin, lease.block
    if origin.pooled and origin.home is not None:
        return [origin.home] if block.guests is None else [origin.home, *busy_guests(block)]
    found = [origin.home, *busy_guests(block)]
    if not origin.pooled:
        found += borrowers(block.address, block.nbytes)
        found += [] if origin.base is None else users(origin.base)
    return [queue for queue in dict.fromkeys(found) if queue is not None]


def wait_for_others(
    lease: Lease, queue: Queue | None, writing: bool = False, idle: Sequence[Queue] = ()
) -> None:
    """Block until the work on the lease's memory has ended, except for that on `queue` and on the `idle`."""
    origin, block = lease.origin, lease.block
    if block.guests is not None or origin.home is not queue or not origin.pooled:
        done = [queue, *idle]
        for user in users(lease):
            if user not in done:
                user.wait()
                done.append(user)
        reach.wait(lease, writing, done)
        _rely(lease, None)
    elif (reached := block.reach) is not None and (reached.shared or reached.unmapped or reached.exports):
        reach.wait(lease, writing, (queue, *idle))


def wait_for_users(lease: Lease, queue: Queue | None = None, writing: bool = True) -> None:
    """Block until the work on the lease's memory, and all work on `queue`, has ended."""
    wait_for_others(lease, queue, writing)
    if queue is not None:
        queue.wait()


def wait_for_declared(lease: Lease, queue: Queue | None = None) -> None:
    """`wait_for_users`, where the order against a framework's undeclared work is the user's."""
    for user in dict.fromkeys([*users(lease), queue]):
        if user is not None:
            user.wait()
    _rely(lease, None)


def wait_to_transfer(lease: Lease, queue: Queue, uploading: bool) -> None:
    """`wait_for_users` for a copy that leaves its queue. An upload keeps the order that a small one has."""
    if uploading and not queue.is_service:
        wait_for_declared(lease, queue)
    else:
        wait_for_users(lease, queue, uploading)


def wait_for_all(leases: Collection[Lease], others: Iterable[Queue] = (), writing: bool = True) -> None:
    """`wait_for_users` of each lease, with one wait for each queue, those of `others` too."""
    for queue in dict.fromkeys([*others, *(user for lease in leases for user in users(lease))]):
        queue.wait()
    for leader in dict.fromkeys(leader for lease in leases for leader in reach.leaders(lease, writing)):
        leader.try_wait()
    for lease in leases:
        _rely(lease, None)


def wait_for_borrowers(address: int, nbytes: int) -> None:
    """Block until the work on these addresses through any loan has ended."""
    for queue in dict.fromkeys(borrowers(address, nbytes)):
        queue.wait()
    for block in _borrowed.overlapping(address, nbytes):
        if (lease := block.watch()) is not None:
            _rely(lease, None)


def order_after_users(follower: Queue, lease: Lease) -> None:
    """Order the follower's later work after the work on the lease's memory so far."""
    declared = users(lease)
    for user in declared:
        follower.wait_for(user)
    reach.order(follower.handle, follower.context.driver, lease, (follower, *declared))
    _rely(lease, follower.handle)


def order_native_after_users(follower: int, lease: Lease) -> None:
    """The same for a native queue, which need only be valid during the call."""
    driver, declared = lease.origin.context.driver, users(lease)
    for user in declared:
        user.precede(follower, driver)
    reach.order(follower, driver, lease, declared)
    _rely(lease, follower)


def _rely(lease: Lease, follower: int | None) -> None:
    """`users` leaves out the queues that a probe has seen finish, which a checker must count as followed."""
    origin = lease.origin
    if (checker := origin.context.driver.checker) is not None:
        checker.rely(lease.block.address, lease.block.nbytes, follower)
    if origin.base is not None:
        _rely(origin.base, follower)


def submit(
    queue: Queue,
    leases: Sequence[Lease],
    work: Callable[[int, *_Arguments], object],
    *args: *_Arguments,
    awaited: bool = False,
) -> None:
    """Call `work(queue.handle, *args)`, which queues work on `leases`, and writes to none but the first.

    `awaited` says that the caller has waited for the frameworks, and will wait for this work.
    """
    call = (threading.get_ident(), leases)
    try:
        visits.under_way.append(call)
        at_home, reached = True, False
        for lease in leases:
            origin = lease.origin
            if origin.home is not queue or not origin.pooled or origin.suspect:
                check_awake(lease)
                at_home, reached = False, True
            elif lease.block.reach is not None:
                reached = True
        followers = reach.follow(queue, leases, 1) if reached and not awaited else ()
        try:
            if at_home:
                work(queue.handle, *args)
            else:
                _submit_as_guest(queue, leases, work, *args)
                if not awaited:
                    outlast(queue, leases)
        finally:
            for follower in followers:
                follower.follow(queue)
    finally:
        visits.under_way.remove(call)


def zero(queue: Queue, lease: Lease, address: int, nbytes: int) -> None:
    """Queue the zeroing of bytes that are new to the lease."""
    driver = queue.context.driver
    submit(queue, (lease,), driver.fill, address, b"\0", nbytes)
    if driver.checker is not None:
        driver.checker.zeroed(queue.handle, address, nbytes)


def _submit_as_guest(
    queue: Queue, leases: Sequence[Lease], work: Callable[[int, *_Arguments], object], *args: *_Arguments
) -> None:
    with queue.lock:
        visited = [each for lease in leases for each in with_bases(lease) if _admit(queue, each)]
        try:
            work(queue.handle, *args)
            _note_submitted(queue, leases, visited)
        except BaseException:
            _note_submitted(queue, leases, visited)
            raise
    if queue.context.driver.traits.host_only:
        queue.backlog.advance(next(queue.backlog.tickets))


def outlast(queue: Queue, leases: Iterable[Lease]) -> None:
    """Keep owners that move their bytes from reusing the old ones under the work on a user's queue."""
    for lease in leases:
        if (movable := lease.origin.movable) is not None and not (queue.is_service or queue.is_captured()):
            movable.outlast(queue)


def declare(queue: Queue, lease: Lease, ordered: bool = False) -> None:
    """Note that foreign work on `queue` may use the lease at any time while it lives.

    `ordered` says that the queue has just been ordered after the lease's home.
    """
    with queue.lock:
        for each in with_bases(lease):
            _admit(queue, each, ordered)
    if queue.is_captured():
        queue.keep_in_graph(lease)
        # The graph is replayed on the framework's current queue.
        reach.share(_frameworks_of(lease), lease)
    guard(lease)
    if isinstance(queue, UnknownQueues) and (keeper := lease.origin.keeper) is not None:
        keeper.forbid_waiting()


def hand_out(frameworks: Frameworks, lease: Lease, queues: tuple[Queue, ...], holder: object) -> None:
    """`reach.lend`. The owner of a loan cannot know of that work, so it is kept until the work has ended."""
    if reach.lend(frameworks, lease, queues, holder) and not lease.origin.pooled:
        guard(lease)


def end_direct_map(
    frameworks: Frameworks, lease: Lease, queue: Queue, readers: tuple[Queue, ...], holder: object
) -> None:
    """A framework may still read the array on `readers`. On a user's stream, that only delays reuse."""
    hand_out(frameworks, lease, readers, holder if queue.is_service else None)
    if (
        queue.is_service
        and (reached := lease.block.reach) is not None
        and reached.lent
        and not reached.shared
    ):
        for reader in readers:
            if reader is not queue and not reader.is_quiet():
                reach.note_unmap(lease, reader)


def end_use(block: Block, home: Queue | None) -> list[Queue]:
    """The lease has died, so only the work so far can use the block. Return the guests that may have some."""
    guests = {} if block.guests is None else block.guests.copy()
    for queue, ticket in guests.items():
        if ticket == DECLARED:
            guests[queue] = next(queue.backlog.tickets)
    for queue in reach.last_users(block):
        if queue is not home:
            guests[queue] = 0 if queue.is_quiet() else next(queue.backlog.tickets)
    block.guests, block.reach = guests, None
    return busy_guests(block)


def declare_all(queue: Queue, leases: Sequence[Lease]) -> None:
    """`declare` each, with one event for each home."""
    for home in dict.fromkeys(each.origin.home for lease in leases for each in with_bases(lease)):
        if home is not None:
            _follow_home(queue, home)
    for lease in leases:
        declare(queue, lease, ordered=True)


def graph_holders() -> list[Holder]:
    leases = [each for each in graphs.kept() if isinstance(each, Lease)]
    return [_GraphHold(each) for lease in leases for each in with_bases(lease)]


def guard(lease: Lease, give_back: Sequence[GiveBack] = ()) -> None:
    """Once a borrowed lease and all work on its memory have ended, make those calls, and drop the owner."""
    origin = lease.origin
    if not origin.pooled and origin.keeper is None:
        lenders = [each.origin.lender for each in with_bases(lease)]
        users = partial(_last_users, lease.block, bool(give_back))
        end = partial(_end_loan, origin.context, users, lenders, give_back)
        origin.keeper = Keeper(origin.context, origin.owner, end, users)


def _last_users(block: Block, taken_away: bool) -> list[Queue]:
    queues = busy_guests(block)
    # A framework orders the reuse of its own memory, but not that of memory which we have passed on.
    if block.reach is not None and (taken_away or block.reach.lent):
        queues += reach.last_users(block)
    for other in _borrowed.overlapping(block.address, block.nbytes):
        # A declared use has a guard of its own, and matters here only if we take the memory away.
        guests = (other.guests or {}).copy()
        queues += [queue for queue in busy_guests(other) if taken_away or guests.get(queue) != DECLARED]
    return queues


def _end_loan(
    context: Context,
    users: Callable[[], list[Queue]],
    lenders: object,
    give_back: Sequence[GiveBack],
    owner: object,
) -> None:
    after(context, users(), [owner, lenders, users].clear, [partial(call, owner) for call in give_back])


def _admit(queue: Queue, lease: Lease, ordered: bool = False) -> bool:
    """Make the queue a guest; return whether the use should be stamped with its ticket afterwards."""
    origin = lease.origin
    if origin.pooled and origin.home is queue:
        return False
    guests = _guest_list(lease)
    previous = guests.get(queue)
    if previous is None:
        # Otherwise a long-lived storage would keep every short-lived stream that ever touched it.
        for guest in [guest for guest in guests.copy() if _has_left(guest, guests)]:
            guests.pop(guest, None)
        if origin.pooled and not ordered and origin.home is not None:
            _follow_home(queue, origin.home)
    guests[queue] = DECLARED
    return previous != DECLARED


def _follow_home(queue: Queue, home: Queue) -> None:
    # What is uploaded with no stream named may go to any stream. Between streams that the user has named,
    # an order that holds only for the first use is luck.
    queue.wait_for(home, for_reuse=not home.is_service)


def _has_left(guest: Queue, guests: dict[Queue, float]) -> bool:
    # A stream outlives its engine's `close`, and a framework's queue outlives our `Stream` for it.
    if (
        (guest.borrowed or not guest.closed)
        and guests.get(guest) == DECLARED
        and not guest.backlog.handed_back
    ):
        return False
    return (guest.closed or guest.context.engine_closed) and guest.probe()


def _guest_list(lease: Lease) -> dict[Queue, float]:
    block = lease.block
    if block.guests is None:
        with _opening_guest_list:
            if block.guests is None:
                block.mark_noted()
                if not lease.origin.pooled:
                    _borrowed.add(block)
                block.guests = {}
    return block.guests


def _note_submitted(queue: Queue, leases: Sequence[Lease], visited: list[Lease]) -> None:
    ticket = next(queue.backlog.tickets)
    for lease in visited:
        _guest_list(lease)[queue] = ticket
    for lease in leases:
        if not (origin := lease.origin).pooled:
            queue.keep((origin.owner, origin.lender, lease.block), _weight(lease))


def _weight(loan: Lease) -> int:
    """The bytes that keeping a loan's owner ties up."""
    origin = loan.origin
    if origin.movable is not None:
        return origin.movable.nbytes
    return 0 if origin.owner is None and origin.lender is None else max(loan.block.nbytes, _OWNER_BYTES)
