"""Recycled events.

A Level Zero event must not be reset or destroyed while a list may still signal it or wait on it. So:

- Each wait also signals a *receipt*: a second event, which shows that the list has got past the wait.
- A released event is reused only once it and all its receipts are signalled.
- Each event is in one place at a time: with the caller, among another's receipts, retired or idle. It moves
  by single deque and dict operations, so threads and finalizers need no lock, and an interrupt can at worst
  strand an event until `destroy`.
"""

from __future__ import annotations

from collections import deque
from ctypes import byref

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.loader import Loader

_POOL_SIZE = 128
# Polling a few retired events for each one taken keeps both the time and the number of events in proportion.
_POLLS_PER_TAKE = 3


class Events:
    """The events of one context."""

    def __init__(self, ze: Loader, context: int) -> None:
        self._ze = ze
        self._context = context
        self._pools: list[int] = []
        self._vacant: deque[tuple[int, int]] = deque()
        self._receipts: dict[int, deque[int]] = {}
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

    def add_receipt(self, event: int, receipt: int) -> None:
        """Keep `event` from being reused until `receipt` is signalled."""
        self._receipts[event].append(receipt)

    def prune_receipts(self, event: int) -> None:
        """Recycle a few of an event's receipts, so that one that is waited on for ever gathers none."""
        receipts = self._receipts[event]
        for _ in range(min(_POLLS_PER_TAKE, len(receipts))):
            self._recycle_oldest(receipts)

    def wait(self, event: int, timeout: float | None) -> bool:
        return self._ze.wait("zeEventHostSynchronize", event, timeout)

    def retire(self, event: int) -> None:
        self._retired.append(event)

    def destroy(self) -> None:
        """Destroy every event. No list may have work left."""
        while self._receipts:
            self._ze.release("zeEventDestroy", self._receipts.popitem()[0])
        while self._pools:
            self._ze.release("zeEventPoolDestroy", self._pools.pop())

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
