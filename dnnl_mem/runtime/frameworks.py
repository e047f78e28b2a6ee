"""The queues on which frameworks put their work: the driver's default one, and each one's current one.

`exchange/frameworks.py` says how each framework is asked, and `undeclared` what follows from the answer.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Hashable
from operator import call
from typing import Any, NamedTuple

from dnnl_mem.drivers.base import Driver
from dnnl_mem.runtime.queue import HostQueue, Queue, Queues, Relay

Ask = Callable[[], Any]
"""Gives the framework's own name for the calling thread's current queue. It is called often."""


class Framework(NamedTuple):
    """How to find a framework's queue, once the user's program has imported `module`."""

    module: str
    connect: Callable[[Any, Driver], Ask | None]
    """Given the module. `None` while the framework has not started the device."""
    find: Callable[[Frameworks, Any, Any], Queue | None]
    """Given the module and a name. `None` for the default queue, and for one that is not on our device."""
    only_reads: bool = False


class Frameworks:
    """The queues, on one engine's device, of the frameworks that may write. `readers` has the others'."""

    readers: Frameworks

    def __init__(self, queues: Queues, known: Collection[Framework], only_reads: bool = False) -> None:
        self.driver = queues.context.driver
        self._queues = queues
        self._awaited = tuple(each for each in known if each.only_reads == only_reads)
        self._connected: dict[Framework, Ask] = {}
        self._asks: tuple[Ask, ...] = ()
        self._default_handle = None if only_reads else self.driver.dialect.default_stream
        # The last answer, and the names that it was for.
        self._last: tuple[object, tuple[Queue, ...]] = None, ()
        # Whether there can be any queue at all.
        self.possible = bool(self._awaited) or self._default_handle is not None
        self._attached: Queue | None = None
        # By a framework's name for each. It lasts as long as some memory, or the last answer, refers to it.
        self.seen: weakref.WeakValueDictionary[Hashable, Queue] = weakref.WeakValueDictionary()
        if not only_reads:
            self.readers = Frameworks(queues, known, True)

    def current(self) -> tuple[Queue, ...]:
        """The queues that the frameworks would use if this thread called them now, the default one first.

        While that stays the same, so does the tuple.
        """
        for framework in self._awaited:
            if framework.module in sys.modules:
                self._connect(framework)
        names, queues = self._last
        return queues if names == [*map(call, self._asks)] else self._find()

    def any_captured(self) -> bool:
        return any(
            queue.is_followed_captured() if isinstance(queue, Relay) else queue.is_captured()
            for queue in self.current()
        )

    def attach(self, queue: Queue | None) -> None:
        """Count a framework's queue as current from now on, on every thread."""
        self._attached, self._last, self.possible = queue, (None, ()), True

    def borrow(self, handle: int, owner: object = None) -> Queue:
        """The queue for a native one that is valid for as long as `owner` lives, or for ever."""
        if (queue := self.seen.get(handle)) is None:
            queue = self._queues.borrow(handle, owner)
            queue.is_frameworks = queue.borrowed
        return self.seen.setdefault(handle, queue)

    def relay(self, handle: int) -> Queue | None:
        """The queue for a native one that is known to be valid only during this call."""
        if (relay := self.seen.get((Relay, handle))) is None:
            if (ours := self._queues.created(handle)) is not None:
                return ours
            relay = self.seen.setdefault((Relay, handle), self._queues.relay(handle))
        assert isinstance(relay, Relay)
        relay.catch_up()
        return relay

    def on_host(
        self, name: Hashable, wait: Callable[[], object], is_idle: Callable[[], bool] = bool
    ) -> Queue:
        """The queue for one that can be waited for, and perhaps asked, only through its framework."""
        return self.seen.get(name) or self.seen.setdefault(name, HostQueue(self._queues, wait, is_idle))

    def _connect(self, framework: Framework) -> None:
        try:
            ask = framework.connect(sys.modules[framework.module], self.driver)
        except AttributeError:
            # The framework is still being imported, or was built without this device.
            return
        if ask is not None:
            self._connected[framework] = ask
            self._asks = tuple(self._connected.copy().values())
            self._awaited = tuple(each for each in self._awaited if each not in self._connected)

    def _find(self) -> tuple[Queue, ...]:
        names = {framework: ask() for framework, ask in self._connected.copy().items()}
        found = [None if self._default_handle is None else self.borrow(self._default_handle), self._attached]
        found += [each.find(self, sys.modules.get(each.module), name) for each, name in names.items()]
        queues = tuple(filter(None, dict.fromkeys(found)))
        # Where a handle is not ours to keep, it may name another queue next time.
        lasting = all(queue.borrowed for queue in queues)
        self._last = [*names.values()] if lasting else None, queues
        return queues
