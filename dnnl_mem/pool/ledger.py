"""Counting the bytes that are held from the driver, and deciding who may take more."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from dnnl_mem import _os
from dnnl_mem._interrupts import if_free
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import OutOfMemoryError

T = TypeVar("T")

# The thread that is reclaiming may be waiting for a stream that only we would feed, or for a lock of ours.
_RECLAIM_WAIT_SECONDS = 2.0

_reclaim_locks: WeakValueDictionary[Hashable, ReclaimLock] = WeakValueDictionary()


class LimitError(OutOfMemoryError):
    """A pool's own limit refused the bytes, so other pools' caches are of no use."""


class NeverFitsError(OutOfMemoryError):
    """No amount of reclaiming would help."""


class ReclaimingError(OutOfMemoryError):
    """Another thread is reclaiming. Ask again within `lock.run`."""

    def __init__(self, lock: ReclaimLock) -> None:
        super().__init__("another thread is reclaiming memory")
        self.lock = lock


class ReclaimLock:
    """While one thread reclaims memory under a limit, no other takes any from the driver under that limit.

    It would otherwise take what was just freed, cache it again, and leave the first thread to fail with most
    of the device idle. The limit is a pool's, or a device's, which all the engines on that device share.
    """

    def __init__(self) -> None:
        self._lock = _os.new_lock()
        # The thread of each call of `run`. A thread that has waited too long goes ahead, so there may be two.
        self._holders: dict[object, int] = {}
        _os.watch_forks(self)

    @staticmethod
    def of_device(identity: Hashable) -> ReclaimLock:
        return _reclaim_locks.setdefault(identity, ReclaimLock())

    def check(self) -> None:
        """Raise unless this thread may take memory from the driver."""
        if self._holders and threading.get_ident() not in self._holders.copy().values():
            raise ReclaimingError(self)

    def run(self, action: Callable[[], T]) -> T:
        def enter() -> tuple[T]:
            token, thread = object(), threading.get_ident()
            try:
                self._holders[token] = thread
                return (action(),)
            finally:
                self._holders.pop(token, None)

        return (if_free(self._lock, enter, _RECLAIM_WAIT_SECONDS) or enter())[0]

    def _after_fork(self) -> None:
        self._holders.clear()


class Ledger:
    """Bytes by kind. They count from before the driver is asked until it really has them back.

    A ledger with no parent only adds up its children, which share its lock. Its `reclaim_lock` is the
    device's, while a child's is for the child's own limit.
    """

    def __init__(
        self, limit: int | None = None, parent: Ledger | None = None, reclaim_lock: ReclaimLock | None = None
    ) -> None:
        self.limit = limit
        self.reserved: Counter[Kind] = Counter(dict.fromkeys(Kind, 0))
        self.peak: Counter[Kind] = Counter()
        # Each is called with the kind whose total has changed.
        self.observers: list[Callable[[Kind], object]] = []
        self._parent = parent
        self.reclaim_lock = reclaim_lock or ReclaimLock()
        self._promised = 0
        # What `set_aside` has left out of `reserved`, less the refunds since.
        self._aside: int | None = None
        self._lock = _os.new_lock()

    def check(self, nbytes: int) -> None:
        self.reclaim_lock.check()
        (self._parent or self).reclaim_lock.check()
        if self.limit is not None and self._promised + nbytes > self.limit:
            raise LimitError(
                f"the pool's limit is {self.limit} bytes; it holds {self._promised} over all kinds, and "
                f"with rounding and alignment needs {nbytes} more"
            )

    def acquire(self, kind: Kind, nbytes: int, allocate: Callable[[int], int]) -> int:
        """Return `allocate(nbytes)`, charging the bytes only if it succeeds."""
        total = self._parent or self
        with total._lock:
            self.check(nbytes)
            self._promised += nbytes
        try:
            result = allocate(nbytes)
        except BaseException:
            with total._lock:
                self._promised -= nbytes
            raise
        with total._lock:
            for ledger in {self, total}:
                ledger.reserved[kind] += nbytes
                ledger.peak[kind] = max(ledger.peak[kind], ledger.reserved[kind])
        total._tell(kind)
        return result

    def refunder(self, kind: Kind, nbytes: int) -> Callable[[], None]:
        """Return a function that refunds these bytes once, however often it is called or interrupted."""
        return partial(self._refund, kind, [nbytes])

    def set_aside(self, kind: Kind) -> None:
        """Leave the ledger's only kind out of `reserved`, while the system has taken that memory back."""
        total = self._parent or self
        with total._lock:
            if self._aside is None:
                self._aside = nbytes = self.reserved[kind]
                total.reserved[kind] -= nbytes
                self.reserved[kind] = 0
        total._tell(kind)

    def count_again(self, kind: Kind) -> None:
        """Undo `set_aside`, if that was called."""
        total = self._parent or self
        with total._lock:
            if self._aside is None:
                return
            nbytes, self._aside = self._aside, None
            total.reserved[kind] += nbytes
            self.reserved[kind] = nbytes
            total.peak[kind] = max(total.peak[kind], total.reserved[kind])
        total._tell(kind)

    def _refund(self, kind: Kind, owed: list[int]) -> None:
        total = self._parent or self
        # No call in here, so Ctrl-C cannot land between the lines.
        with total._lock:
            nbytes, owed[0] = owed[0], 0
            self._promised -= nbytes
            if self._aside is not None:
                self._aside, nbytes = self._aside - nbytes, 0
            self.reserved[kind] -= nbytes
            if total is not self:
                total.reserved[kind] -= nbytes
        total._tell(kind)

    def _tell(self, kind: Kind) -> None:
        for observer in self.observers:
            observer(kind)
