"""The gate. Every access to memory passes here, whether it is queued or the host makes it.

This module alone applies the rules of sleep, graph capture, open maps, the frameworks' streams, `after=` and
the race checker, and it alone keeps memory alive after an interrupt. A call `check`s each of its sides. Then
it hands its work to `submit`, or to `on_host`; a copy that needs both has `submit_and_wait`. These take
functions, since Ctrl-C could part the two halves of a `with` block. Maps, `using`, exports and allocations
outlast a call, and have functions of their own below.

Invariants:

1. A call is in `_calls` before it checks that its memory is awake, and until it has queued or finished its
   work. A pool is marked asleep before its sleep looks there. So a call is either refused or waited for.
2. The host is in no queue's order, so it waits for all users of the memory before it touches that. With
   `after` it waits for that event instead, and the caller has vouched for the rest.
3. Work on a captured queue joins the graph, which then holds its leases. Whatever would block is refused.
4. Whatever queued work may still touch is kept by its queue, however the call ends.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from threading import get_ident
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError, MapError
from dnnl_mem.runtime import graphs, ordering, undeclared
from dnnl_mem.runtime.claims import ByteSet, Claim
from dnnl_mem.runtime.claims import table as _claims
from dnnl_mem.runtime.context import release
from dnnl_mem.runtime.frameworks import Frameworks
from dnnl_mem.runtime.lease import DECLARED, Lease, SleepState, with_bases
from dnnl_mem.runtime.queue import Queue

T = TypeVar("T")
_Arguments = TypeVarTuple("_Arguments")

_POLL_SECONDS = 0.001


class Elements(Protocol):
    """A region, as far as the gate needs to know it."""

    lease: Lease
    nbytes: int
    dense: bool
    read_only: bool

    def byte_set(self) -> ByteSet: ...

    def runs(self) -> tuple[list[int], int, tuple[int, ...], tuple[int, ...]]: ...

    def check_writable(self, action: str) -> None: ...


class HostArray:
    """A NumPy array as a side of a copy, and the lease that it lies in if it is in a pool of ours."""

    __slots__ = ("address", "array", "lease")

    address: int
    array: NDArray[Any]
    lease: Lease | None


class After(Protocol):
    """The event that a call waits for, in place of the users of its memory."""

    def wait(self) -> None: ...


class _Passed:
    def wait(self) -> None:
        pass


PASSED: After = _Passed()
"""An `after` that has been waited for already."""

Side = Elements | HostArray
Step = Callable[[], object]
_Call = tuple[int, Sequence[Side | Lease | SleepState], *tuple[object, ...]]
"""The thread of a call in progress, and the memory that it uses or the pool that it allocates from.

Calls are removed by equality, so one that may have an equal one within it ends with a new object.
"""

_calls: list[_Call] = []


def check(region: Elements, writing: bool, action: str) -> None:
    """Raise unless we may read, or write, the region now."""
    lease = region.lease
    origin = lease.origin
    if origin.needs_check or origin.sleep.asleep or origin.context.forked or lease.block.watch() is not lease:
        check_usable(lease, region.nbytes, action)
    if writing and (region.read_only or not region.dense):
        region.check_writable(action)
    if _claims.open:
        _claims.check(region.byte_set(), writing, action)


def check_usable(lease: Lease, nbytes: int, action: str) -> None:
    """The part of `check` that holds for an export too, which no open map excludes."""
    origin = lease.origin
    origin.context.check_process()
    if _claims.dropped:
        _claims.finish_dropped()
    lease.check_alive()
    check_awake(origin.sleep)
    if nbytes and not origin.host_accessible and origin.kind is Kind.UNKNOWN:
        raise MapError(
            f"cannot {action} the memory at {lease.block.address:#x}: {origin.context.driver.info.name} "
            "does not know it, so it may belong to another context, or to a device that this one cannot "
            "safely reach; copy it from an engine there, or if the host can touch it, wrap it with "
            "host_accessible=True"
        )


def check_awake(pool: SleepState) -> None:
    if pool.asleep:
        raise InvalidArgumentError(f"{pool.name} is asleep; wake() it before using it or its memory")


def check_can_wait(queue: Queue, action: str) -> None:
    """Refuse now, before anything has changed, an action that will have to wait for the queue."""
    if queue.is_captured():
        queue.refuse_capture(action)


def submit(
    queue: Queue, leases: Sequence[Lease], work: Callable[[int, *_Arguments], object], *args: *_Arguments
) -> None:
    """Call `work(queue.handle, *args)`, which queues work on `leases`, and writes to none but the first."""
    call = (get_ident(), leases)
    try:
        _calls.append(call)
        if queue.is_captured():
            _give_to_graph(queue, leases)
        for lease in leases:
            origin = lease.origin
            if origin.home is not queue or not origin.pooled or origin.sleep.asleep or lease.block.undeclared:
                _submit_in_order(queue, leases, partial(work, queue.handle, *args))
                break
        else:
            work(queue.handle, *args)
    finally:
        _calls.remove(call)


def submit_if_private(
    queue: Queue, leases: Sequence[Lease], work: Callable[..., object], a: Any, b: Any, c: Any, d: Any
) -> bool:
    """`check` and `submit` in one step, if no rule of the gate applies. If one may, do nothing and say so.

    That is the usual case: no other queue and no framework has had the memory, and no map is open. The work
    may itself decline, by returning `False`. Its arguments are spelled out, since `*args` is slower.
    """
    call = (get_ident(), leases)
    try:
        _calls.append(call)
        for lease in leases:
            origin, block = lease.origin, lease.block
            if (
                origin.home is not queue
                or not block.reusable_for
                or origin.sleep.asleep
                or block.watch() is not lease
            ):
                return False
        if _claims.open or queue.context.forked or queue.is_captured():
            return False
        return work(queue.handle, a, b, c, d) is not False
    finally:
        _calls.remove(call)


def submit_staged(
    queue: Queue, dst: Side, src: Side, after: After | None, staged: Lease, by_host: Step, by_device: Step
) -> None:
    """Copy between a region and an array in two steps, through staging. Only an upload need not block."""
    if isinstance(dst, HostArray):
        submit_and_wait(queue, dst, src, after, copy=by_device, last=by_host, staged=staged)
    elif after is not None:
        # As a guest, the queue would follow the very work that the caller has vouched for.
        submit_and_wait(queue, dst, src, after, first=by_host, copy=by_device, staged=staged)
    else:
        check_can_wait(queue, "copy from a host array")
        on_host(None, (src,), 0, None, by_host) if src.lease or ordering.loans_in_use else by_host()
        keeping(queue, staged, dst.nbytes, submit, queue, (dst.lease,), lambda _: by_device())


def submit_and_wait(
    queue: Queue,
    dst: Side,
    src: Side,
    after: After | None,
    first: Step | None = None,
    copy: Step | None = None,
    last: Step | None = None,
    staged: Lease | None = None,
) -> None:
    """Wait for the work on both sides except that on `queue`, and then take the steps of a blocking copy.

    The `first` and the `last` are the host's, and may be all that there is. The `copy` is queued on `queue`,
    and waited for. It may use the `staged` block.
    """
    sides, steps = (dst, src), (first, copy, last)
    call = (get_ident(), sides, object())
    try:
        _calls.append(call)
        if queue.is_captured():
            queue.refuse_capture(_blocking_copy(sides))
        # An upload on the user's own stream follows no framework, whatever its size.
        if dst.lease or ordering.loans_in_use:
            wait(dst, True, {queue}, after, queue.is_service or type(src) is not HostArray)
        wait(src, False, {queue}, after)
        if (
            isinstance(src, HostArray)
            or src.dense
            or not (checker := src.lease.origin.context.driver.checker)
        ):
            _take_steps(queue, sides, staged, *steps)
        else:
            # The copy may read the gaps too, which the user's program does not.
            checker.narrow(*src.runs(), partial(_take_steps, queue, sides, staged, *steps))
    finally:
        _calls.remove(call)


def on_host(
    queue: Queue | None,
    sides: Sequence[Side],
    written: int,
    after: After | None,
    work: Callable[[*_Arguments], T],
    *args: *_Arguments,
) -> T:
    """Wait for all work on the sides and on `queue`, and return `work(*args)`, which leaves none behind.

    It writes to the first `written` sides.
    """
    call = (get_ident(), sides, object())
    try:
        _calls.append(call)
        _wait_for_all(queue, sides, written, after)
        return work(*args)
    finally:
        _calls.remove(call)


def wait(side: Side, writing: bool, done: set[object], after: After | None, frameworks: bool = True) -> None:
    """Wait for a side's users, within a call or a map. It skips the queues in `done`, and adds the rest."""
    if isinstance(side, HostArray):
        # A plain array may be a mapped one, whose order against a framework's work is the user's.
        if ordering.loans_in_use and side.array.size:
            low, high = np.lib.array_utils.byte_bounds(side.array)
            for queue in dict.fromkeys(ordering.borrowers(low, high - low)):
                queue.wait()
            for loan in ordering.loans(low, high - low):
                _rely(loan, None)
        if side.lease is not None:
            check_awake(side.lease.origin.sleep)
            _wait_for_users(side.lease, writing, set(), False)
        return
    lease = side.lease
    if lease.origin.sleep.asleep:
        check_awake(lease.origin.sleep)
    if after is not None:
        after.wait()
    elif not (lease.block.reusable_for and lease.origin.home in done):
        _wait_for_users(lease, writing, done, frameworks)


def _touch(region: Elements, writing: bool) -> None:
    """Tell a checker that the host is about to use the region in place, if it can."""
    origin = region.lease.origin
    if (checker := origin.context.driver.checker) is not None and origin.maps_directly and region.nbytes:
        checker.touch(*region.runs(), writing)


def keeping(
    queue: Queue, keepalive: object, weight: int, work: Callable[[*_Arguments], object], *args: *_Arguments
) -> None:
    """Call `work(*args)`, and have the queue keep what that work uses, which ties up `weight` bytes."""
    # Ctrl-C could cut a `finally` short.
    try:
        work(*args)
        queue.keep(keepalive, weight)
    except BaseException:
        queue.keep(keepalive)
        raise


def leave_on(queue: Queue, sides: Sequence[Side], staged: Lease | None) -> None:
    """A blocking copy was cut short, and may have left work on the queue. Call this from the handler."""
    if not isinstance(sys.exception(), DeviceLostError):
        queue.keep((sides, staged))
        ordering.note_work(queue, [side.lease for side in sides if not isinstance(side, HostArray)])


def wait_for_event(queue: Queue, event: After, handle: int, is_borrowed: bool) -> None:
    """Order the queue's later work after an event. A graph follows one of ours by a wait on the host."""
    if is_borrowed:
        keeping(queue, event, 0, queue.context.driver.wait_event, queue.handle, handle)
    elif queue.is_captured():
        event.wait()
    else:
        queue.context.driver.wait_event(queue.handle, handle)


def on_private_queues(queues: Sequence[Queue], work: Callable[[], object], *owners: Iterable[object]) -> None:
    """Call `work`, which has these queues to itself and waits for them. They are idle however it ends."""
    for queue in queues:
        if (checker := queue.context.driver.checker) is not None:
            checker.dedicate(queue.handle)
    try:
        work()
    except BaseException:
        for queue in queues:
            queue.keep([*chain(*owners)])
        # An exception's traceback keeps this frame, and must not keep memory with it.
        del owners, work
        for queue in queues:
            release(queue.is_idle, None)
        raise


def _wait_for_all(queue: Queue | None, sides: Sequence[Side], written: int, after: After | None) -> None:
    if queue is not None and queue.is_captured():
        queue.refuse_capture(_blocking_copy(sides))
    done: set[object] = {queue}
    for index, side in enumerate(sides):
        if side.lease or ordering.loans_in_use:
            wait(side, index < written, done, after)
    if queue is not None:
        queue.wait()
    for index, side in enumerate(sides):
        if side.lease and side.lease.origin.context.driver.checker and not isinstance(side, HostArray):
            _touch(side, index < written)


def _submit_in_order(queue: Queue, leases: Sequence[Lease], work: Callable[[], object]) -> None:
    at_home = True
    for lease in leases:
        check_awake(lease.origin.sleep)
        at_home = at_home and lease.origin.home is queue and lease.origin.pooled
    followers = undeclared.follow(queue, leases, 1)
    try:
        if at_home:
            work()
        else:
            ordering.submit_as_guest(queue, leases, work)
            _outlast(queue, leases)
    finally:
        for follower in followers:
            follower.follow(queue)


def _outlast(queue: Queue, leases: Iterable[Lease]) -> None:
    """Keep owners that move their bytes from reusing the old ones under the work on a user's queue."""
    for lease in leases:
        if (movable := lease.origin.movable) is not None and not (queue.is_service or queue.is_captured()):
            movable.outlast(queue)


def _give_to_graph(queue: Queue, leases: Sequence[Lease]) -> None:
    if any(lease.origin.kind is Kind.UNKNOWN for lease in leases):
        queue.refuse_capture("use host memory that is not pinned")
    for lease in leases:
        declare(queue, lease)


def _take_steps(
    queue: Queue,
    sides: Sequence[Side],
    staged: Lease | None,
    first: Step | None,
    copy: Step | None,
    last: Step | None,
) -> None:
    if first is not None:
        first()
    if copy is not None:
        try:
            copy()
            queue.wait()
        except BaseException:
            leave_on(queue, sides, staged)
            raise
    if last is not None:
        last()


def _blocking_copy(sides: Sequence[Side]) -> str:
    """The action to name when a capture refuses a call on these sides, of which the first is written."""
    if any(isinstance(side, HostArray) for side in sides[1:]):
        return "copy from a host array"
    return "copy into a host array" if sides and isinstance(sides[0], HostArray) else "wait for it"


def _wait_for_users(lease: Lease, writing: bool, done: set[object], frameworks: bool = True) -> None:
    origin, block = lease.origin, lease.block
    if block.guests is not None or origin.home not in done or not origin.pooled:
        for user in ordering.users(lease):
            if user not in done:
                user.wait()
                done.add(user)
        _rely(lease, None)
    use = block.undeclared
    if frameworks and (origin.base or (use is not None and (use.shared or use.unmapped or use.exports))):
        undeclared.wait(lease, writing, done)


def _rely(lease: Lease, follower: int | None) -> None:
    """`users` leaves out the queues that a probe has seen finish, which a checker must count as followed."""
    if (checker := lease.origin.context.driver.checker) is not None:
        checker.rely(lease.block.address, lease.block.nbytes, follower)
    if lease.origin.base is not None:
        _rely(lease.origin.base, follower)


# Maps. An open map holds a claim, which refuses a sleep, so it need not be among the calls.


def open_map(claim: Claim, region: Elements, queue: Queue, mode: str) -> None:
    """Check the region, and claim it. The caller goes on to `wait`, and removes the claim if it fails."""
    lease = region.lease
    origin = lease.origin
    if origin.needs_check or origin.sleep.asleep or origin.context.forked or lease.block.watch() is not lease:
        check_usable(lease, region.nbytes, "map")
    if claim.writing and (region.read_only or not region.dense):
        region.check_writable(f"map for {mode}")
    if queue.is_captured():
        queue.refuse_capture("map on it")
    if _claims.dropped:
        _claims.finish_dropped()
    _claims.add(claim)
    # A sleep that has not seen the claim has marked its pool by now.
    if origin.sleep.asleep:
        check_awake(origin.sleep)


def wait_in_place(region: Elements, writing: bool, queue: Queue, after: After | None) -> None:
    """Block until the host may use mapped memory in place."""
    if after is not None:
        after.wait()
    elif region.nbytes:
        _wait_for_users(region.lease, writing, {queue})
    if region.nbytes:
        queue.wait()
        if queue.context.driver.checker is not None:
            _touch(region, writing)


def wait_to_write_back(region: Elements, queue: Queue, after: After | None) -> None:
    """Our own work has been refused while the map was open, but a framework may have queued more."""
    if queue.is_captured():
        queue.refuse_capture("copy a map's edits back on it")
    if after is None and (region.lease.block.undeclared is not None or region.lease.origin.base is not None):
        undeclared.wait(region.lease, True, {queue})


def end_direct_map(lease: Lease, queue: Queue, readers: tuple[Queue, ...], holder: object) -> None:
    """A framework may still read the array on `readers`. On a user's stream, that only delays reuse."""
    use, holder = lease.block.undeclared, holder if queue.is_service else None
    if (
        use is None
        or readers is not use.noted
        or holder is not None
        or not (use.lent and lease.origin.pooled)
    ):
        hand_out(lease, readers, holder)
        use = lease.block.undeclared
    if queue.is_service and use is not None and use.lent and not use.shared:
        for reader in readers:
            if reader is not queue and not reader.is_quiet():
                undeclared.note_unmap(lease, reader)


def end_staged_map(lease: Lease, queue: Queue, readers: tuple[Queue, ...], staged: Lease) -> None:
    """Foreign work may still read the staging block: on `readers`, and on the queues of the mapped memory."""
    # Unlike other notes, this one leaves the block quick to take again: `Staging.take` deals with it.
    guests, origin = dict.fromkeys(readers, DECLARED), lease.origin
    is_only_user = origin.home is queue and origin.pooled and lease.block.guests is None
    for user in (queue,) if is_only_user else (queue, *ordering.users(lease)):
        if not (user.closed and user.borrowed):
            guests[user] = DECLARED
    staged.block.guests = guests


# Uses by foreign kernels.


def hand_out(lease: Lease, queues: tuple[Queue, ...], holder: object) -> None:
    """`undeclared.lend`. The owner of a loan cannot know of that work, so it is kept until that has ended."""
    if undeclared.lend(lease, queues, holder) and not lease.origin.pooled:
        ordering.guard(lease)


def declare(queue: Queue, lease: Lease, ordered: bool = False) -> None:
    """Note that foreign work on `queue` may use the lease at any time while it lives.

    `ordered` says that the queue has just been ordered after the lease's home.
    """
    check_awake(lease.origin.sleep)
    _declare(queue, lease, ordered)


def _declare(queue: Queue, lease: Lease, ordered: bool) -> None:
    ordering.admit(queue, lease, ordered)
    if queue.is_captured():
        queue.keep_in_graph(lease)
        # The graph is replayed on the framework's current queue.
        undeclared.share(lease)
    ordering.guard(lease)
    if not queue.serves_finalizers and (keeper := lease.origin.keeper) is not None:
        keeper.forbid_waiting()


def declare_all(queue: Queue, leases: Sequence[Lease]) -> None:
    """`declare` each, awake or not, with one event for each home."""
    ordering.follow_homes(queue, leases)
    for lease in leases:
        _declare(queue, lease, True)


@contextlib.contextmanager
def using(queue: Queue, leases: Sequence[Lease]) -> Iterator[int]:
    """A block in which foreign kernels on the queue write to the leases."""
    call = (get_ident(), leases, object())
    try:
        _calls.append(call)
        handle, captured, plain = queue.expose(), queue.is_captured(), True
        for lease in leases:
            origin = lease.origin
            if captured or origin.home is not queue or not origin.pooled or origin.sleep.asleep:
                declare(queue, lease)
            plain = plain and origin.pooled and lease.block.undeclared is None
        followers = () if plain else undeclared.follow(queue, leases, len(leases))
        try:
            if (exclusive := queue.context.driver.exclusive(handle)) is None:
                yield handle
            else:
                # A copy takes the queue's lock before the driver's, so the block must as well.
                with queue.lock, exclusive:
                    yield handle
        finally:
            if not plain:
                for follower in followers:
                    follower.follow(queue)
                _outlast(queue, leases)
    finally:
        _calls.remove(call)


def wait_for_users(lease: Lease, queue: Queue | None = None) -> None:
    """Block until all work on the memory and on `queue` has ended, for a consumer that has no queue."""
    _wait_for_users(lease, True, {queue})
    if queue is not None:
        queue.wait()


def order_after_users(follower: Queue, lease: Lease) -> None:
    """Order the follower's later work after the work on the lease's memory so far."""
    origin, block = lease.origin, lease.block
    if origin.home is not follower or not origin.pooled or block.guests is not None or block.undeclared:
        declared = ordering.users(lease)
        for user in declared:
            follower.wait_for(user)
        undeclared.order(follower.handle, follower.context.driver, lease, (follower, *declared))
        _rely(lease, follower.handle)


def hand_to_native(follower: int, lease: Lease) -> bool:
    """The same for a native queue that is valid only during the call. Say if a graph has taken the lease."""
    driver, declared = lease.origin.context.driver, ordering.users(lease)
    for user in declared:
        user.precede(follower, driver)
    undeclared.order(follower, driver, lease, declared)
    _rely(lease, follower)
    return driver.capture is not None and graphs.keep(driver.capture, follower, lease)


def follow_around_capture(queue: Queue, frameworks: Frameworks) -> bool:
    """If a producer would draw the queue into its capture, or break that, order it ourselves and say so."""
    if not frameworks.any_captured() or queue.is_captured():
        return False
    for each in frameworks.current():
        each.lead(queue.handle, queue.context.driver)
    return True


# Allocations.


def allocating(pool: SleepState, queue: Queue, allocate: Callable[[], Lease]) -> Lease:
    """Return `allocate()`, which the pool's sleep waits for."""
    call = (get_ident(), (pool,))
    try:
        _calls.append(call)
        check_awake(pool)
        lease = allocate()
    finally:
        _calls.remove(call)
    keep_if_captured(queue, lease)
    return lease


def keep_if_captured(queue: Queue, lease: Lease) -> None:
    if queue.is_captured():
        queue.keep_in_graph(lease)


def zero(queue: Queue, lease: Lease, address: int, nbytes: int) -> None:
    """Queue the zeroing of bytes that are new to the lease."""
    driver = queue.context.driver
    submit(queue, (lease,), driver.fill, address, b"\0", nbytes)
    if driver.checker is not None:
        driver.checker.zeroed(queue.handle, address, nbytes)


# Sleep.


def let_calls_finish(pool: SleepState) -> None:
    """Block until the calls that have begun on the pool have ended. A sleep would refuse their next step."""
    begun = _calls_on(pool)
    while begun := [call for call in begun if any(call is each for each in _calls.copy())]:
        time.sleep(_POLL_SECONDS)


def fall_asleep(pool: SleepState, mark_asleep: Callable[[], object]) -> None:
    """Call `mark_asleep`, unless the pool's memory is mapped. Then wait for the calls that came before."""
    _claims.finish_dropped()
    with _claims.lock:
        for claim in _claims.open.copy():
            if (lease := claim.lease) is not None and lease.origin.sleep is pool:
                raise MapError(
                    f"{pool.name} cannot sleep while its memory at {lease.block.address:#x} is mapped; "
                    "unmap that first"
                )
        mark_asleep()
    while _calls_on(pool):
        time.sleep(_POLL_SECONDS)


def wait_until_idle(leases: Iterable[Lease], queues: Iterable[Queue]) -> None:
    """Block until all work on the queues, and on the memory of a pool that is falling asleep, has ended."""
    done: set[object] = set()
    for queue in dict.fromkeys(queues):
        queue.wait()
        done.add(queue)
    for lease in leases:
        _wait_for_users(lease, True, done)


def note_woken(queue: Queue, ranges: Iterable[tuple[int, int]]) -> None:
    """Tell a checker that the ranges hold data again, so that it poisons the next block that lies there."""
    if (checker := queue.context.driver.checker) is not None:
        for address, nbytes in ranges:
            checker.lease(address, nbytes, lambda: None, queue.handle)


def held_by_graphs() -> list[Lease]:
    return [each for kept in graphs.kept() if isinstance(kept, Lease) for each in with_bases(kept)]


def _calls_on(pool: SleepState) -> list[_Call]:
    def is_in_pool(used: Side | Lease | SleepState) -> bool:
        found = used if isinstance(used, Lease | SleepState) else used.lease
        return (found.origin.sleep if isinstance(found, Lease) else found) is pool

    calls = [call for call in _calls.copy() if any(map(is_in_pool, call[1]))]
    if any(call[0] == get_ident() for call in calls):
        raise InvalidArgumentError(
            f"{pool.name} cannot sleep in the middle of a call that uses it; sleep once that has returned"
        )
    return calls


def _forget_other_threads() -> None:
    _calls[:] = [call for call in _calls if call[0] == get_ident()]


_os.after_fork(_forget_other_threads)
