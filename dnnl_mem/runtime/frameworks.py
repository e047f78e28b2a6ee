"""Work that a framework does on memory without telling us.

A framework can *reach* memory that it gave us or took from us, and memory that a mapped array has shown. It
works on its default queue and on the calling thread's current one. `exchange/frameworks.py` finds those.

Invariants:

1. A block that no framework can reach has no `Reach`, and nothing here runs for it.
2. A queue that was current in any call of ours on a block counts among that block's users from then on.
3. The host waits for those users. The service queue follows them, and the current ones follow it in turn, so
   its work is ordered as the framework's own is. The order of the user's own streams is the user's.
4. A mapped array is only read, and only until its unmap. What the frameworks had queued by then holds up the
   next write, and no later work of theirs does.
5. Some frameworks only read, and hold an export while they do. They hold up a write while any export lives.
6. A queue that is being captured is passed over. Its work runs only in replays, which are later work.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from dnnl_mem.drivers.base import CapturedError, Driver
from dnnl_mem.errors import DeviceLostError
from dnnl_mem.runtime.backlog import WAIT_SLICE_SECONDS, Fence
from dnnl_mem.runtime.queue import HostQueue, Queue, Queues, Relay
from dnnl_mem.runtime.roster import Roster


class Framework(NamedTuple):
    """How to find a framework's queues, once the user's program has imported it."""

    module: str
    find: Callable[[Frameworks, Any], Queue | None]
    """Given the module, the queue that this thread's work would go on, if that is not the default queue."""
    only_reads: bool = False


class Frameworks:
    """The frameworks' queues on one engine's device."""

    def __init__(self, queues: Queues, known: Collection[Framework]) -> None:
        self.driver = queues.context.driver
        self._queues = queues
        self._writers = [each[:2] for each in known if not each.only_reads]
        self._readers = [each[:2] for each in known if each.only_reads]
        self.has_queues = bool(self._writers or self.driver.dialect.default_stream is not None)
        # By whatever names a queue to its framework. Each lasts as long as some memory refers to it.
        self.seen: weakref.WeakValueDictionary[Hashable, Queue] = weakref.WeakValueDictionary()
        # No memory refers to these.
        self._last_readers: tuple[Queue, ...] = ()

    @cached_property
    def index(self) -> int:
        """The frameworks' number for the device."""
        return self.driver.dialect.device[1]

    @cached_property
    def default(self) -> tuple[Queue, ...]:
        """The driver's default queue, if it has one."""
        handle = self.driver.dialect.default_stream
        return () if handle is None else (self.borrow(handle),)

    def current(self) -> tuple[Queue, ...]:
        """The queues that the frameworks would use if this thread called them now."""
        return self._find(self._writers, self.default)

    def readers(self) -> tuple[Queue, ...]:
        """The queues of the frameworks that only read."""
        self._last_readers = found = self._find(self._readers, ())
        return found

    def borrow(self, handle: int, owner: object = None) -> Queue:
        """The queue for a native one that is valid for as long as `owner` lives, or for ever."""
        return self.seen.get(handle) or self.seen.setdefault(handle, self._queues.borrow(handle, owner))

    def relay(self, handle: int) -> Queue | None:
        """The queue for a native one that is known to be valid only during this call."""
        if (relay := self.seen.get((Relay, handle))) is None:
            if (ours := self._queues.created(handle)) is not None:
                return self.seen.setdefault(handle, ours)
            relay = self.seen.setdefault((Relay, handle), self._queues.relay(handle))
        assert isinstance(relay, Relay)
        return relay if relay.catch_up() else None

    def on_host(self, key: Hashable, wait: Callable[[], object], is_idle: Callable[[], bool] = bool) -> Queue:
        """The queue for one that can be waited for, and perhaps asked, only through its framework."""
        return self.seen.get(key) or self.seen.setdefault(key, HostQueue(self._queues, wait, is_idle))

    def _find(
        self, known: Sequence[tuple[str, Callable[[Frameworks, Any], Queue | None]]], found: tuple[Queue, ...]
    ) -> tuple[Queue, ...]:
        for name, find in known:
            if name in sys.modules:
                try:
                    queue = find(self, sys.modules[name])
                except AttributeError:
                    # The framework is still being imported, or was built without this device.
                    continue
                if queue is not None and queue not in found:
                    found += (queue,)
        return found


class Leader(Protocol):
    """Work that an access must follow: all that is on a queue, or all before a point in one."""

    def is_captured(self) -> bool: ...

    def try_wait(self) -> object: ...

    def precede(self, follower: int, driver: Driver) -> None: ...


class _Point:
    """A queue's work so far, which can be followed without its later work."""

    __slots__ = ("_backlog", "_fence")

    def __init__(self, queue: Queue) -> None:
        self._backlog, self._fence = queue.backlog, Fence(queue.backlog)

    def is_captured(self) -> bool:
        return False

    def try_wait(self) -> None:
        while not self._backlog.context.driver.synchronize_event(self._fence.handle, WAIT_SLICE_SECONDS):
            pass
        self._backlog.advance(self._fence.ticket)

    def precede(self, follower: int, driver: Driver) -> None:
        if driver is self._backlog.context.driver:
            driver.wait_event(follower, self._fence.handle)
        else:
            self.try_wait()


class Reach:
    """What the frameworks may be doing with one block."""

    __slots__ = ("exports", "frameworks", "queues", "shared", "unmapped")

    def __init__(self, frameworks: Frameworks) -> None:
        self.frameworks = frameworks
        # A framework may have the memory as a tensor, and not only through a mapped array.
        self.shared = False
        self.queues: dict[Queue, None] = {}
        # For each queue that was busy at an unmap, its ticket then, and its work until then.
        self.unmapped: dict[Queue, tuple[int, Leader]] = {}
        # The consumers' holds and the mapped arrays that live; `None` if there have been none.
        self.exports: Roster[object] | None = None

    def note(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            self.queues[queue] = None

    def note_export(self, holder: object) -> None:
        if self.exports is None:
            self.exports = Roster()
        if holder is not None:
            self.exports.add(holder)

    def note_unmap(self, mapped_on: Queue) -> None:
        for queue in self.queues.copy():
            try:
                if queue is not mapped_on and not queue.backlog.synchronize(0.0, probing=True):
                    ticket = next(queue.backlog.tickets)
                    self.unmapped[queue] = ticket, queue if isinstance(queue, HostQueue) else _Point(queue)
            except (CapturedError, DeviceLostError):
                continue

    def leaders(self, writing: bool) -> list[Leader]:
        """What an access must follow, once the current queues have been noted."""
        found: list[Leader] = [*self.queues] if self.shared else []
        if writing:
            for queue, (ticket, work) in self.unmapped.copy().items():
                if ticket > queue.backlog.completed:
                    found.append(work)
            if self.exports:
                found += self.frameworks.readers()
        return found
