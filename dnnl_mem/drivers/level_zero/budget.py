"""Our own count of allocated bytes.

Intel's driver accepts allocations that add up to more than the device has, and may lose the device when
they are used. Refusing the one that would not fit turns that into `OutOfMemoryError`.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from dnnl_mem.errors import OutOfMemoryError


class Budget:
    """The memory of one device, or of the host. Its bytes also count against `parent`."""

    def __init__(self, name: str, capacity: int | None, parent: Budget | None = None) -> None:
        self._name = name
        self._capacity = capacity
        self._chain: tuple[Budget, ...] = (self, *parent._chain) if parent else (self,)
        self._used = 0
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()

    def spend(self, nbytes: int, allocate: Callable[[], int]) -> int:
        """Count `nbytes` as used and return the result of `allocate`, or raise and count nothing."""
        self._add(nbytes)
        for budget in self._chain:
            if budget._capacity is not None and budget._used > budget._capacity:
                self.refund(nbytes)
                raise OutOfMemoryError(
                    f"{nbytes} bytes do not fit in {budget._name}, which has {budget._capacity} "
                    f"with {budget._used} allocated by this process"
                )
        try:
            return allocate()
        except BaseException:
            self.refund(nbytes)
            raise

    def refund(self, nbytes: int) -> None:
        self._add(-nbytes)

    def remaining(self) -> int | None:
        rooms = (max(each._capacity - each._used, 0) for each in self._chain if each._capacity is not None)
        return min(rooms, default=None)

    def _add(self, nbytes: int) -> None:
        with self._lock:
            for budget in self._chain:
                budget._used += nbytes
