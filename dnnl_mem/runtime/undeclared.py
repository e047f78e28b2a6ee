"""Work that a framework does on memory without telling us.

A framework can use memory that it gave us or took from us, and memory that a mapped array has shown.

Invariants:

1. A block that no framework has had has no `UndeclaredUse`, and nothing here runs for it.
2. A queue that was a framework's current one in a call of ours on a block is among that block's users, until
   it is idle and several others have been current since. A loan shares those of the lease that it lies in.
3. The host waits for those users. The service queue follows them, and the current ones follow it in turn, so
   its work is ordered as a framework's own is. The order of the user's own streams is the user's.
4. Through a mapped array a framework only reads, and only until the unmap. What it had queued by then holds
   up the next write, and its later work does not.
5. A framework that never writes holds its input while it reads. It holds up a write while an export or an
   array that it may have lives.
6. A tensor on the host has no queue to follow with. While one lives, the service queue's work on it blocks.
   So does any queue's, and for a NumPy array too, where a touch of one byte would take all from the device.
7. A queue that is being captured is passed over. Its work runs only in replays, which are later work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Sequence
from operator import attrgetter

from dnnl_mem import _os
from dnnl_mem._interrupts import WeakList
from dnnl_mem.drivers.base import CapturedError, Driver, Kind
from dnnl_mem.errors import DeviceLostError
from dnnl_mem.runtime.backlog import WAIT_SLICE_SECONDS, Fence
from dnnl_mem.runtime.frameworks import Frameworks
from dnnl_mem.runtime.lease import Block, Lease, with_bases
from dnnl_mem.runtime.queue import HostQueue, Queue

# A device has finished with pageable memory when the call that uses it returns.
_PAGEABLE = Kind.UNKNOWN

_QUEUES_KEPT = 8

_frameworks_of: Callable[[Lease], Frameworks] = attrgetter("origin.core.frameworks")
_lock = _os.new_lock()


class _Point:
    """A queue's work so far, which can be followed without its later work."""

    __slots__ = ("_backlog", "_fence")

    is_quiet = bool

    def __init__(self, queue: Queue) -> None:
        self._backlog, self._fence = queue.backlog, Fence(queue.backlog)

    def try_wait(self) -> bool:
        while not self._backlog.context.driver.synchronize_event(self._fence.handle, WAIT_SLICE_SECONDS):
            pass
        self._backlog.advance(self._fence.ticket)
        return True

    def lead(self, follower: int, driver: Driver) -> None:
        if driver is not self._backlog.context.driver:
            self.try_wait()
        elif driver.capture is None or not driver.capture.is_captured(follower):
            driver.wait_event(follower, self._fence.handle)


class _Host:
    """The follower that stands for a framework's work on the host."""

    def follow(self, leader: Queue) -> None:
        leader.try_wait()


_HOST = _Host()
_Leader = Queue | _Point


class UndeclaredUse:
    """What the frameworks may be doing with one block."""

    __slots__ = ("exports", "frameworks", "lent", "noted", "on_host", "queues", "shared", "unmapped")

    def __init__(self, frameworks: Frameworks) -> None:
        self.frameworks = frameworks
        # A framework may have the memory as a tensor, and not only through a mapped array.
        self.shared = False
        # We have handed the memory out, so no framework orders its reuse.
        self.lent = False
        # Those that were current longest ago come first.
        self.queues: tuple[Queue, ...] = ()
        self.noted: tuple[Queue, ...] = ()
        # For each queue that was busy at an unmap, its ticket then, and its work until then.
        self.unmapped: dict[Queue, tuple[int, _Leader]] | None = None
        # The consumers' holds and the mapped arrays that a framework which only reads may have.
        self.exports: WeakList[object] | None = None
        # What lives as long as a tensor that a framework has on the host.
        self.on_host: WeakList[object] | None = None

    def note(self, queues: tuple[Queue, ...]) -> None:
        with _lock:
            if not self.queues:
                self.queues = self.noted = queues
                return
            noted = {queue: None for queue in self.queues if queue not in queues} | dict.fromkeys(queues)
            # Otherwise a long-lived block would keep every short-lived stream, and ask each at every use.
            old = [queue for queue in list(noted)[:-_QUEUES_KEPT] if queue.is_quiet()]
            self.queues, self.noted = tuple(queue for queue in noted if queue not in old), queues

    def leaders(self, current: tuple[Queue, ...], writing: bool) -> tuple[_Leader, ...]:
        """The work that an access must follow."""
        found: tuple[_Leader, ...] = ()
        if self.shared:
            if current is not self.noted:
                self.note(current)
            found = self.queues
        if writing and self.exports:
            found += self.frameworks.readers.current()
        if writing and (unmapped := self.unmapped):
            found += (
                *(work for each, (ticket, work) in unmapped.items() if ticket > each.backlog.completed),
            )
        return found


def share(lease: Lease, queues: tuple[Queue, ...] = ()) -> None:
    """Note that a framework may have the memory as a tensor, and use it on `queues` as well."""
    frameworks = _frameworks_of(lease)
    if (frameworks.possible or queues) and lease.origin.kind is not _PAGEABLE:
        queues = frameworks.current() + queues
        for each in with_bases(lease):
            use = each.block.undeclared or _open(frameworks, each.block)
            use.shared = True
            if queues is not use.noted:
                use.note(queues)


def lend(lease: Lease, queues: tuple[Queue, ...], holder: object) -> bool:
    """Note that we have handed the memory out, while these queues were current. Say if a device may use it.

    A framework that only reads may have it for as long as `holder` lives, unless that is `None`.
    """
    frameworks = _frameworks_of(lease)
    on_device = frameworks.possible and lease.origin.kind is not _PAGEABLE
    for each in with_bases(lease) if on_device or holder is not None else ():
        use = each.block.undeclared or _open(frameworks, each.block)
        use.lent |= on_device
        if on_device and queues and queues is not use.noted:
            use.note(queues)
        if holder is not None:
            with _lock:
                use.exports = WeakList() if use.exports is None else use.exports
            use.exports.add(holder)
    return on_device


def share_on_host(lease: Lease, holder: object) -> None:
    """Note that a framework has the memory as a tensor on the host, for as long as `holder` lives."""
    frameworks = _frameworks_of(lease)
    for each in () if frameworks.driver.traits.host_only else with_bases(lease):
        use = each.block.undeclared or _open(frameworks, each.block)
        with _lock:
            use.on_host = WeakList() if use.on_host is None else use.on_host
        use.on_host.add(holder)


def note_unmap(lease: Lease, queue: Queue) -> None:
    """A mapped array's time has ended, and this framework's queue may be busy with it."""
    with contextlib.suppress(CapturedError, DeviceLostError):
        if not queue.backlog.synchronize(0.0, probing=True):
            work = next(queue.backlog.tickets), queue if isinstance(queue, HostQueue) else _Point(queue)
            for each in with_bases(lease):
                if (use := each.block.undeclared) is not None:
                    earlier = (use.unmapped or {}).items()
                    busy = {key: value for key, value in earlier if not key.is_quiet()}
                    use.unmapped = busy | {queue: work}


def leaders(lease: Lease, writing: bool) -> tuple[_Leader, ...]:
    """The frameworks' work that an access to the lease's memory must follow."""
    use, base = lease.block.undeclared, lease.origin.base
    found = () if use is None else use.leaders(use.frameworks.current() if use.shared else (), writing)
    return found if base is None else (*dict.fromkeys(found + leaders(base, writing)),)


def wait(lease: Lease, writing: bool, done: set[object]) -> None:
    """Block until that work has ended, except on the queues in `done`, and add the others to those."""
    for leader in leaders(lease, writing):
        if leader not in done and (leader.is_quiet() or leader.try_wait()):
            done.add(leader)


def order(follower: int, driver: Driver, lease: Lease, done: Container[object]) -> None:
    """The same for a read on a native queue, which need only be valid during the call."""
    for leader in leaders(lease, False):
        if leader not in done:
            leader.lead(follower, driver)


def follow(queue: Queue, leases: Sequence[Lease], written: int) -> list[Queue | _Host]:
    """Order the service queue after the frameworks' work, and return the queues that must follow it in turn.

    Its coming work writes to the first `written` leases. Another queue follows none, and few follow it.
    """
    if not queue.is_service:
        return [_HOST] if any(map(_may_migrate, leases)) else []
    done: list[_Leader] = [queue]
    followers: list[Queue | _Host] = []
    for index, lease in enumerate(leases):
        for each in with_bases(lease):
            if (use := each.block.undeclared) is not None:
                current = use.frameworks.current() if use.shared else ()
                for leader in use.leaders(current, index < written):
                    if leader not in done:
                        done.append(leader)
                        leader.lead(queue.handle, queue.context.driver)
                        # Another thread could begin to capture a native queue that is not ours to use now.
                        if isinstance(leader, Queue) and (leader in current or isinstance(leader, HostQueue)):
                            followers.append(leader)
                if use.on_host:
                    followers.append(_HOST)
    return followers


def _may_migrate(lease: Lease) -> bool:
    """Whether the host has an array of memory that it must not touch while the device works."""
    origin, use = lease.origin, lease.block.undeclared
    if origin.maps_directly:
        return False
    return bool(use and use.on_host) or (origin.base is not None and _may_migrate(origin.base))


def last_users(block: Block) -> tuple[Queue, ...]:
    """The queues that may still have work on a block whose lease has died."""
    if (use := block.undeclared) is None or not (use.shared or use.lent):
        return ()
    if (current := use.frameworks.current()) is not use.noted:
        use.note(current)
    return use.queues


def _open(frameworks: Frameworks, block: Block) -> UndeclaredUse:
    with _lock:
        if block.undeclared is None:
            block.mark_noted()
            block.undeclared = UndeclaredUse(frameworks)
        return block.undeclared
