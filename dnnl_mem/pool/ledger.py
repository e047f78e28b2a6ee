"""Counting the bytes that are held from the driver, and enforcing a limit on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from dnnl_mem import _os
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import OutOfMemoryError
from dnnl_mem.pool.shortage import Shortage


class LimitError(OutOfMemoryError):
    """A pool's own limit refused the bytes, so other pools' caches are of no use."""


class NeverFitsError(OutOfMemoryError):
    """No amount of reclaiming would help."""


class Ledger:
    """Bytes by kind. They count from before the driver is asked until it really has them back.

    A ledger with no parent only adds up its children, which share its lock. Its `shortage` is the device's,
    and a child's is that of its limit.
    """

    def __init__(
        self, limit: int | None = None, parent: Ledger | None = None, shortage: Shortage | None = None
    ) -> None:
        self.limit = limit
        self.reserved: Counter[Kind] = Counter(dict.fromkeys(Kind, 0))
        self.peak: Counter[Kind] = Counter()
        # Each is called with the kind whose total has changed.
        self.observers: list[Callable[[Kind], object]] = []
        self._parent = parent
        self.shortage = shortage or Shortage()
        self._promised = 0
        # The bytes that are left out of `reserved`, while any are.
        self._aside: int | None = None
        self._lock = _os.new_lock()

    def check(self, nbytes: int) -> None:
        self.shortage.check()
        (self._parent or self).shortage.check()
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
        """What refunds these bytes once, however often it is called or interrupted."""
        return partial(self._refund, kind, [nbytes])

    def set_aside(self, kind: Kind) -> None:
        """Stop counting the bytes of the ledger's only kind, whose addresses it keeps. Refunds go on."""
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
