"""Pinning users' host memory in place. Pins are counted, since drivers refuse to register a byte twice.

Invariants:

- The registered ranges of a domain never overlap. A pin holds every range that it touches, and registers
  only the gaps between them.
- The pin that made a range holds its buffer, and leaves that to the range when it ends. So the pages stay
  mapped for as long as they are registered.
- Finalizers only queue a release and try the lock; whoever holds the lock empties that queue.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial

from dnnl_mem._interrupts import if_free
from dnnl_mem.drivers.ranges import AddressRange, RangeTable
from dnnl_mem.errors import UnsupportedError
from dnnl_mem.pool.arena import round_up
from dnnl_mem.runtime import cleanup
from dnnl_mem.runtime.context import Context, release


class _Range(AddressRange):
    """Registered memory. `maker` identifies the pin that made it, whose buffer later becomes `backing`."""

    def __init__(self, start: int, end: int, read_only: bool, context: Context, maker: int) -> None:
        super().__init__(start, end - start)
        self.read_only, self.context, self.maker = read_only, context, maker
        self.pins = 0


class _Domain:
    def __init__(self) -> None:
        self._ranges: RangeTable[_Range] = RangeTable()
        self._released: deque[list[_Range]] = deque()
        self._lock = threading.RLock()
        self._busy = False

    def covers(self, address: int) -> bool:
        with self._lock:
            return self._ranges.find(address) is not None

    def pin(
        self, context: Context, start: int, end: int, read_only: bool, buffer: object
    ) -> Callable[[object], None]:
        held: list[_Range] = []
        try:
            with self._lock:
                outermost, self._busy = not self._busy, True
                try:
                    while start < end:
                        held.append(self._hold_range_at(context, start, end, read_only, id(held)))
                        start = held[-1].end
                finally:
                    self._busy = not outermost
        except BaseException:
            self._unpin(held, buffer)
            raise
        self._collect()
        return partial(self._unpin, held)

    def _hold_range_at(self, context: Context, start: int, end: int, read_only: bool, maker: int) -> _Range:
        found = self._ranges.first_in(start, end)
        if found is None or found.base > start:
            end = end if found is None else found.base
            assert context.driver.host_registration is not None
            context.driver.host_registration.register(start, end - start, read_only)
            self._ranges.add(found := _Range(start, end, read_only, context, maker))
        elif found.read_only and not read_only:
            raise UnsupportedError(
                f"the bytes at {start:#x} are pinned read-only; drop that pin before pinning them writable"
            )
        found.pins += 1
        return found

    def _unpin(self, held: list[_Range], buffer: object = None) -> None:
        for each in held:
            if each.maker == id(held):
                each.maker, each.backing = 0, buffer
        self._released.append(held)
        self._collect()

    def _collect(self) -> None:
        while self._released:
            if not if_free(self._lock, self._empty_queue):
                return

    def _empty_queue(self) -> bool:
        if self._busy:
            return False
        self._busy = True
        try:
            while self._released:
                for held in self._released.popleft():
                    self._let_go(held)
        finally:
            self._busy = False
        return True

    def _let_go(self, held: _Range) -> None:
        held.pins -= 1
        if held.pins:
            return
        assert held.context.driver.host_registration is not None
        if release(held.context.driver.host_registration.unregister, held.base):
            self._ranges.remove(held)
            held.backing = None
        else:
            # Its pages must stay mapped for as long as the driver knows them.
            held.pins += 1
            cleanup.retry_later(held.context, partial(self._unpin, [held]))


_domains: dict[Hashable, _Domain] = {}


def is_pinned(context: Context, address: int) -> bool:
    registration = context.driver.host_registration
    domain = None if registration is None else _domains.get(registration.domain)
    return domain is not None and domain.covers(address)


def pin(
    context: Context, address: int, nbytes: int, read_only: bool, buffer: object
) -> Callable[[object], None]:
    """Register a buffer's memory, and return what releases it, which must be given the buffer."""
    registration = context.driver.host_registration
    if registration is None:
        raise UnsupportedError(
            f"{context.driver.info.name} cannot pin existing memory; use allocate(nbytes, 'host') instead"
        )
    unit = registration.granularity
    domain = _domains.setdefault(registration.domain, _Domain())
    return domain.pin(context, address // unit * unit, round_up(address + nbytes, unit), read_only, buffer)
