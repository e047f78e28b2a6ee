"""Counting the bytes that are held from the driver, and enforcing a limit on them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable

from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import OutOfMemoryError
from dnnl_mem.pool.territory import Territory
from dnnl_mem.runtime import fork


class LimitError(OutOfMemoryError):
    """A pool's own limit refused the bytes, so other pools' caches are of no use."""


class Ledger:
    """Bytes by kind. They count from before the driver is asked until it really has them back."""

    def __init__(self, limit: int | None = None, parent: Ledger | None = None) -> None:
        self.limit = limit
        self.reserved: Counter[Kind] = Counter()
        self.peak: Counter[Kind] = Counter()
        self.territory: Territory = Territory() if parent is None else parent.territory
        self._parent = parent
        self._promised = 0
        self._lock = threading.RLock()
        fork.watch(self)

    def check(self, nbytes: int) -> None:
        if self.limit is not None and self._promised + nbytes > self.limit:
            raise LimitError(
                f"the pool's limit is {self.limit} bytes; it holds {self._promised} over all kinds, and "
                f"with rounding and alignment needs {nbytes} more"
            )

    def acquire(self, kind: Kind, nbytes: int, allocate: Callable[[int], int]) -> int:
        """Return `allocate(nbytes)`, charging the bytes only if it succeeds."""
        with self._lock:
            self.check(nbytes)
            self._promised += nbytes
        try:
            result = allocate(nbytes)
        except BaseException:
            with self._lock:
                self._promised -= nbytes
            raise
        self._count(kind, nbytes)
        return result

    def refund(self, kind: Kind, nbytes: int) -> None:
        with self._lock:
            self._promised -= nbytes
        self._count(kind, -nbytes)

    def _count(self, kind: Kind, change: int) -> None:
        with self._lock:
            self.reserved[kind] += change
            self.peak[kind] = max(self.peak[kind], self.reserved[kind])
        if self._parent is not None:
            self._parent._count(kind, change)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
