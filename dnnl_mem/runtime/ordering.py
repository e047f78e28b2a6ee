"""Which queues use a block: the record that makes the use and reuse of memory safe across queues.

Invariants:

1. A block is reused in the order of its home queue, which needs no event.
2. Before a guest queue first touches a pooled lease it waits for home, where the previous lease's work
   may still be queued. It is noted in `block.guests` before the work is submitted.
3. Borrowed memory has no pool to hold it back, so the queue keeps its owner until the work has ended.
4. One buffer may be borrowed many times. Each such block that has guests is in `_borrowed` for as long as
   its lease or its work lasts, so the others find those guests by address, in any engine.
5. A loan of memory that is already under a lease of ours is a use of that lease too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from dnnl_mem import _os
from dnnl_mem.runtime import undeclared
from dnnl_mem.runtime.block_index import BlockIndex
from dnnl_mem.runtime.cleanup import after
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.keeper import Keeper
from dnnl_mem.runtime.lease import DECLARED, Block, Lease, with_bases
from dnnl_mem.runtime.queue import Queue

GiveBack = Callable[[object], object]
"""Ends a loan with the driver. It is given the owner, which it must keep if it has to put that off."""

# What an owner is taken to hold at least, since a small loan may be a slice of a large tensor.
_OWNER_BYTES = 4 << 20

_borrowed = BlockIndex()
loans_in_use = _borrowed.members
_opening_guest_list = _os.new_lock()


class _Guests(dict[Queue, float]):
    """Each guest of a block, with the ticket of its last use."""

    sweep_at = 0
    """At this size, the guests that have left are taken out. It grows with those that stay."""


def busy_guests(block: Block) -> list[Queue]:
    """The guests that are not known to have finished with the block."""
    if not (guests := block.guests):
        return []
    return [queue for queue, ticket in guests.copy().items() if ticket > queue.backlog.completed]


def borrowers(address: int, nbytes: int) -> list[Queue]:
    """The queues that may have unfinished work on these addresses through any loan."""
    return [queue for block in _borrowed.overlapping(address, nbytes) for queue in busy_guests(block)]


def loans(address: int, nbytes: int) -> list[Lease]:
    """The live loans of these addresses that have had guests."""
    return [lease for block in _borrowed.overlapping(address, nbytes) if (lease := block.watch()) is not None]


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


def submit_as_guest(queue: Queue, leases: Sequence[Lease], work: Callable[[], object]) -> None:
    with queue.lock:
        visited = [each for lease in leases for each in with_bases(lease) if _admit(queue, each)]
        try:
            work()
            _note_submitted(queue, leases, visited)
        except BaseException:
            _note_submitted(queue, leases, visited)
            raise
    if queue.context.driver.traits.host_only:
        queue.backlog.advance(next(queue.backlog.tickets))


def note_work(queue: Queue, leases: Sequence[Lease]) -> None:
    """Note work that was queued after the host had waited for the leases' homes, and was not seen to end."""
    with queue.lock:
        visited = [each for lease in leases for each in with_bases(lease) if _admit(queue, each, True)]
        _note_submitted(queue, leases, visited)


def admit(queue: Queue, lease: Lease, ordered: bool) -> None:
    """Make the queue a guest for as long as the lease lives. If `ordered`, it follows home already."""
    with queue.lock:
        for each in with_bases(lease):
            _admit(queue, each, ordered)


def follow_homes(queue: Queue, leases: Sequence[Lease]) -> None:
    for home in dict.fromkeys(each.origin.home for lease in leases for each in with_bases(lease)):
        if home is not None:
            _follow_home(queue, home)


def end_use(block: Block, home: Queue | None) -> list[Queue]:
    """The lease has died, so only the work so far can use the block. Return the guests that may have some."""
    guests = {} if block.guests is None else block.guests.copy()
    for queue, ticket in guests.items():
        if ticket == DECLARED:
            guests[queue] = next(queue.backlog.tickets)
    for queue in undeclared.last_users(block):
        if queue is not home:
            guests[queue] = 0 if queue.is_quiet() else next(queue.backlog.tickets)
    block.guests, block.undeclared = guests, None
    return busy_guests(block)


def guard(lease: Lease, give_back: Sequence[GiveBack] = ()) -> None:
    """Once a borrowed lease and all work on its memory have ended, make those calls, and drop the owner."""
    origin = lease.origin
    if not origin.pooled and origin.keeper is None:
        lenders = [each.origin.lender for each in with_bases(lease)]
        users = partial(_last_users, lease.block, bool(give_back))
        end = partial(_end_loan, origin.context, users, lenders, give_back)
        origin.keeper = Keeper(origin.context, origin.owner, end, users)
        if origin.home is not None and not origin.home.serves_finalizers:
            origin.keeper.forbid_waiting()


def _last_users(block: Block, taken_away: bool) -> list[Queue]:
    queues = busy_guests(block)
    # A framework orders the reuse of its own memory, but not that of memory which we have passed on.
    if block.undeclared is not None and (taken_away or block.undeclared.lent):
        queues += undeclared.last_users(block)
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
        if isinstance(guests, _Guests) and len(guests) >= guests.sweep_at:
            for guest in [guest for guest in guests.copy() if _has_left(guest, guests)]:
                guests.pop(guest, None)
            guests.sweep_at = len(guests) * 5 // 4
        if origin.pooled and not ordered and origin.home is not None:
            _follow_home(queue, origin.home)
    guests[queue] = DECLARED
    return previous != DECLARED


def _follow_home(queue: Queue, home: Queue) -> None:
    # What is uploaded with no stream named may go to any stream. Streams that the user has named are ordered
    # only at the first use, so a checker must not count that as an order of the user's data.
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
                block.guests = _Guests()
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
