"""Recycled events.

A Level Zero event must not be reset or destroyed while a list may still signal it or wait on it. So:

- Each wait also signals a *receipt*: a second event, which shows that the list has got past the wait.
- A released event is reused only once it and all its receipts are signalled.
- Each event is in one place at a time: with the caller, among another's receipts, retired or idle. It moves
  by single deque and dict operations, so threads and finalizers need no lock, and an interrupt can at worst
  strand an event until `destroy`.
- Someone else's list may outlive the context's last driver, with our events still in it.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from ctypes import byref

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import Error

_POOL_SIZE = 128
# Polling a few retired events for each one taken keeps both the time and the number of events in proportion.
_POLLS_PER_TAKE = 3
_SETTLE_SECONDS = 1.0


class Events:
    """The events of one context."""

    def __init__(self, ze: Loader, context: int) -> None:
        self._ze = ze
        self._context = context
        self._pools: list[int] = []
        self._vacant: deque[tuple[int, int]] = deque()
        self._receipts: dict[int, deque[int]] = {}
        self._awaiting_receipt: list[int] = []
        self._retired: deque[int] = deque()
        self._idle: deque[int] = deque()

    def take(self) -> int:
        """An unsignalled event. The caller has a list signal it, or else calls `put_back`."""
        for _ in range(min(_POLLS_PER_TAKE, len(self._retired))):
            self._recycle_oldest(self._retired)
        try:
            return self._idle.pop()
        except IndexError:
            return self._create()

    def put_back(self, event: int) -> None:
        """Return an event that no list was given."""
        self._idle.append(event)

    def lend(self, event: int, queue_wait: Callable[[], int]) -> None:
        """Call `queue_wait`, and keep `event` from reuse until the receipt that it returns is signalled."""
        receipts = self._receipts[event]
        # So an event that is waited on for ever gathers no receipts.
        for _ in range(min(_POLLS_PER_TAKE, len(receipts))):
            self._recycle_oldest(receipts)
        # An interrupt leaves this mark for good: the wait may be queued, and its receipt lost.
        self._awaiting_receipt.append(event)
        try:
            receipts.append(queue_wait())
        except Error:
            self._awaiting_receipt.remove(event)
            raise
        self._awaiting_receipt.remove(event)

    def wait(self, event: int, timeout: float | None) -> bool:
        return self._ze.wait("zeEventHostSynchronize", event, timeout)

    def retire(self, event: int) -> None:
        if event not in self._awaiting_receipt:
            self._retired.append(event)

    def settle(self) -> bool:
        """Wait a little for lists to finish with the released events; return whether they have."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        events = [each for event in self._retired for each in (event, *self._receipts[event])]
        try:
            return all(self.wait(event, max(deadline - time.monotonic(), 0)) for event in events)
        except Error:
            # A lost device or an unloaded driver signals nothing more.
            return True

    def destroy(self) -> None:
        """Destroy every event. No list may use one any more."""
        for events in (self._retired, self._idle, self._vacant):
            events.clear()
        for event in list(self._receipts):
            self._ze.release("zeEventDestroy", event)
            del self._receipts[event]
        while self._pools:
            self._ze.release("zeEventPoolDestroy", self._pools[-1])
            self._pools.pop()

    def _recycle_oldest(self, events: deque[int]) -> bool:
        """Make the first of `events` idle if nothing uses it any more, or else move it to the end."""
        try:
            event = events.popleft()
        except IndexError:
            return True
        unused = False
        try:
            receipts = self._receipts[event]
            if self.wait(event, 0):
                while receipts and self._recycle_oldest(receipts):
                    pass
                if not receipts:
                    self._ze.call("zeEventHostReset", event)
                    unused = True
        finally:
            (self._idle if unused else events).append(event)
        return unused

    def _create(self) -> int:
        pool, index = self._vacancy()
        # Host scope flushes the device's caches, which a map needs before it reads.
        scope = api.EVENT_SCOPE_FLAG_HOST
        try:
            desc = api.EventDesc(index=index, signal=scope, wait=scope)
            event = self._ze.create("zeEventCreate", pool, byref(desc))
        except BaseException:
            self._vacant.append((pool, index))
            raise
        self._receipts[event] = deque()
        return event

    def _vacancy(self) -> tuple[int, int]:
        try:
            return self._vacant.popleft()
        except IndexError:
            desc = api.EventPoolDesc(flags=api.EVENT_POOL_FLAG_HOST_VISIBLE, count=_POOL_SIZE)
            pool = self._ze.create("zeEventPoolCreate", self._context, byref(desc), 0, None)
            self._pools.append(pool)
            self._vacant.extend([(pool, index) for index in range(1, _POOL_SIZE)])
            return pool, 0
