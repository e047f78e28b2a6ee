"""Recycled events.

Level Zero forbids resetting or destroying an event while a list may still signal it or wait on it. Intel's
driver also writes to the list that signalled an event when that event is polled or reset, so the list must
still exist, as ours do until the events are destroyed. Therefore:

- Each wait also signals a second event, its *completion*, which shows that the list has got past the wait.
- A released event is reset only once it and all its completions are signalled.
- A borrowed list's lender may destroy it at any time, so its events are never polled or reset. A list of ours
  waits for each and signals a *proxy*, which the caller gets. Resetting the proxy destroys the original.
- No list waits for an event until its postponed signal has been appended: lists share hardware queues,
  where a wait that came before its signal would never end. If the driver refuses the signal, waits raise.
- Each event is in one place at a time: with the caller, among another's completions, behind a proxy,
  released or idle. It moves by single deque and dict operations, so threads and finalizers need no lock. An
  interrupt can at worst keep an event until `destroy`.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from ctypes import byref

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.list_lock import Postponed
from dnnl_mem.drivers.level_zero.loader import Loader, Watchdog, failure
from dnnl_mem.drivers.level_zero.stamps import Stamps
from dnnl_mem.drivers.native import poll, removing
from dnnl_mem.errors import Error, InvalidArgumentError

_POOL_SIZE = 128
# Polling a few released events for each one taken bounds both the cost of a take and the number of events.
_POLLS_PER_TAKE = 3
# Ctrl-C gets through only between calls to the driver.
_WAIT_SLICE_SECONDS = 0.05
CLOSING_WAIT_SECONDS = 1.0


class Events:
    """The events of one context."""

    def __init__(self, ze: Loader, context: int) -> None:
        self._ze = ze
        self.context = context
        self.stamps = Stamps(ze, context)
        self._pools: list[int] = []
        # A slot is a pool and an index in it.
        self._slots: dict[int, tuple[int, int]] = {}
        self._free_slots: deque[tuple[int, int]] = deque()
        self._completions: dict[int, deque[int]] = {}
        self._being_awaited: list[int] = []
        self._originals: dict[int, int] = {}
        self._postponed: dict[int, Postponed] = {}
        # For each event in use, that of the device which signals it.
        self._watchdogs: dict[int, Watchdog] = {}
        self._released: deque[int] = deque()
        self._idle: deque[int] = deque()

    def take(self, watchdog: Watchdog, *, new: bool = False) -> int:
        """An unsignalled event. The caller must have a list signal it, or else call `put_back`."""
        self._recycle(self._released, _POLLS_PER_TAKE)
        try:
            event = self._create() if new else self._idle.pop()
        except IndexError:
            event = self._create()
        self._watchdogs[event] = watchdog
        return event

    def put_back(self, event: int) -> None:
        """Return an event that no list was given."""
        del self._watchdogs[event]
        self._idle.append(event)

    def is_ours(self, handle: int) -> bool:
        """Whether we made an event. Raises if it has been released and is not in use again."""
        if handle in self._slots and (handle not in self._watchdogs or handle in self._released.copy()):
            raise InvalidArgumentError(
                f"event {handle:#x} was ours and has been released; keep an Event while its handle is in use"
            )
        return handle in self._slots

    def postpone(self, event: int, signal: Postponed) -> int:
        """Return `event`, whose `signal` is appended once another thread's exclusive section has ended."""
        self._postponed[event] = signal
        signal.schedule()
        return event

    def wait_until_appended(self, event: int, timeout: float | None = None) -> bool:
        """Wait for a list to have been given the event's signal; return whether it has."""
        if signal := self._postponed.get(event):
            if not poll(signal.is_made, timeout):
                return False
            if status := signal.status:
                raise failure("zeCommandListAppendBarrier", status)
        return True

    def queue_wait(self, event: int, append: Callable[[], int]) -> None:
        """Call `append`, and keep `event` from reuse until the completion that it returns is signalled."""
        self.wait_until_appended(event)
        completions = self._completions[event]
        # Otherwise an event that is waited on again and again would gather completions without limit.
        self._recycle(completions, _POLLS_PER_TAKE)
        # After an interrupt the wait may be queued and its completion lost, so the event is never reused.
        self._being_awaited.append(event)
        try:
            completions.append(append())
        except Error:
            self._being_awaited.remove(event)
            raise
        self._being_awaited.remove(event)

    def replace_by_proxy(self, event: int, append: Callable[[], int]) -> int:
        """Return the result of `append`, which queues a wait for a borrowed list's `event` on one of ours."""
        try:
            proxy = append()
        except Error:
            # The borrowed list is sure to exist only during this call, so finish with the event now.
            self.wait(event, None)
            self._reset(event)
            self._idle.append(event)
            raise
        self.put_behind(proxy, event)
        return proxy

    def put_behind(self, proxy: int, event: int) -> None:
        """Keep a borrowed list's `event` untouched until `proxy` is reset, and then destroy it."""
        del self._watchdogs[event]
        self._originals[proxy] = event

    def wait(self, event: int, timeout: float | None) -> bool:
        if event in self._postponed:
            start = time.monotonic()
            if not self.wait_until_appended(event, timeout):
                return False
            timeout = timeout and max(timeout - (time.monotonic() - start), 0)
        return self.wait_natively(event, timeout, self._watchdogs[event])

    def wait_natively(self, event: int, timeout: float | None, watchdog: Watchdog) -> bool:
        """Wait for anyone's event that the host can see."""
        remaining = math.inf if timeout is None else timeout
        deadline = time.monotonic() + remaining
        while status := self._ze.zeEventHostSynchronize(
            event, int(min(remaining, _WAIT_SLICE_SECONDS) * 1e9)
        ):
            if status != api.Result.NOT_READY:
                raise failure("zeEventHostSynchronize", status)
            watchdog.check()
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return False
        return True

    def release(self, event: int) -> None:
        if event not in self._being_awaited:
            self._released.append(event)

    def wait_for_released(self) -> bool:
        """Wait a second at most for lists to finish with the released events; return whether they have."""
        deadline = time.monotonic() + CLOSING_WAIT_SECONDS
        events = [each for event in self._released for each in (event, *self._completions[event])]
        try:
            return all(self.wait(event, max(deadline - time.monotonic(), 0)) for event in events)
        except Error:
            # A lost device or an unloaded driver signals nothing more.
            return True

    def destroy(self) -> None:
        """Destroy every event. No list may use one any more."""
        for table in (self._released, self._idle, self._originals, self._postponed, self._watchdogs):
            table.clear()
        for event in list(self._slots):
            self._destroy_event(event)
        self.stamps.destroy()
        self._free_slots.clear()
        self._ze.release_all("zeEventPoolDestroy", self._pools)

    def _recycle(self, events: deque[int], most: int) -> None:
        for _ in range(min(most, len(events))):
            self._recycle_oldest(events)

    def _recycle_oldest(self, events: deque[int]) -> bool:
        """Make the first of `events` idle if nothing uses it any more, or else move it to the end."""
        try:
            event = events.popleft()
        except IndexError:
            return True
        try:
            completions, signal = self._completions[event], self._postponed.get(event)
            if (signal is None or signal.status == 0) and self.wait(event, 0):
                while completions and self._recycle_oldest(completions):
                    pass
                if not completions:
                    self._reset(event)
        finally:
            unused = event not in self._watchdogs
            (self._idle if unused else events).append(event)
        return unused

    def _reset(self, event: int) -> None:
        with removing(self._originals, event) as original:
            if original is not None:
                self._destroy_event(original)
        self._ze.call("zeEventHostReset", event)
        self._postponed.pop(event, None)
        self.stamps.forget(event)
        del self._watchdogs[event]

    def _destroy_event(self, event: int) -> None:
        slot = self._slots[event]
        with removing(self._slots, event), removing(self._completions, event):
            self._ze.release("zeEventDestroy", event)
        self._free_slots.append(slot)

    def _create(self) -> int:
        pool, index = slot = self._take_slot()
        # Host scope flushes the device's caches, which a map needs before it reads.
        scope = api.EVENT_SCOPE_FLAG_HOST
        try:
            desc = api.EventDesc(index=index, signal=scope, wait=scope)
            event = self._ze.create("zeEventCreate", pool, byref(desc))
        except BaseException:
            self._free_slots.append(slot)
            raise
        self._slots[event] = slot
        self._completions[event] = deque()
        return event

    def _take_slot(self) -> tuple[int, int]:
        try:
            return self._free_slots.popleft()
        except IndexError:
            desc = api.EventPoolDesc(flags=api.EVENT_POOL_FLAG_HOST_VISIBLE, count=_POOL_SIZE)
            pool = self._ze.create("zeEventPoolCreate", self.context, byref(desc), 0, None)
            self._pools.append(pool)
            self._free_slots.extend([(pool, index) for index in range(1, _POOL_SIZE)])
            return pool, 0
