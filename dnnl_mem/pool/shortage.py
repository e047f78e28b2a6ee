"""Taking turns when a device is short of memory, so that running out is true on any number of threads.

While one thread reclaims, no other takes memory from the driver. It would otherwise take what was just freed,
cache it again, and leave the first to fail with most of the device idle.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

from dnnl_mem import _os
from dnnl_mem._interrupts import if_free
from dnnl_mem.errors import OutOfMemoryError

T = TypeVar("T")

# The thread whose turn it is may be waiting for a stream that only we would feed, or for a lock that we hold.
_TURN_SECONDS = 2.0

_by_device: WeakValueDictionary[Hashable, Shortage] = WeakValueDictionary()


class NotYourTurnError(OutOfMemoryError):
    """Another thread is reclaiming. Ask again within `shortage.in_turn`."""

    def __init__(self, shortage: Shortage) -> None:
        super().__init__("another thread is reclaiming memory")
        self.shortage = shortage


class Shortage:
    """The turn to reclaim under one limit: a pool's, or a device's, which all its engines share."""

    def __init__(self) -> None:
        self._lock = _os.new_lock()
        self._turns: dict[object, int] = {}
        _os.watch_forks(self)

    @staticmethod
    def of(identity: Hashable) -> Shortage:
        return _by_device.setdefault(identity, Shortage())

    def check(self) -> None:
        """Raise unless this thread may take memory from the driver."""
        if self._turns and threading.get_ident() not in self._turns.copy().values():
            raise NotYourTurnError(self)

    def in_turn(self, action: Callable[[], T]) -> T:
        def enter() -> tuple[T]:
            token, thread = object(), threading.get_ident()
            try:
                self._turns[token] = thread
                return (action(),)
            finally:
                self._turns.pop(token, None)

        return (if_free(self._lock, enter, _TURN_SECONDS) or enter())[0]

    def _after_fork(self) -> None:
        self._turns.clear()
