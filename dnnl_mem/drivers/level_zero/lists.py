"""Immediate command lists as in-order streams.

- Two threads must never append to one list at once, and ctypes releases the GIL, so each has a `ListLock`.
- Waiting for a list needs the lock too: Intel's driver then recycles fill patterns and marks the list's
  counter as reached, with no lock of its own. So we keep that wait brief, and make a longer one on an event.
- A list that is not known to be in-order (an old loader or driver, or a borrowed list) gets a barrier on each
  side of every command, and is waited for through an event. The lock is held from the first barrier to the
  command, or another thread's work could come between them and run beside the command.
- A borrowed list's lender takes none of our locks, and a finalizer can run on any thread at any time. So a
  finalizer is refused the list, as it would be a queue that is being captured.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_void_p
from functools import partial
from operator import call, itemgetter
from typing import TypeVarTuple

from dnnl_mem._caller import in_finalizer
from dnnl_mem.drivers.base import CapturedError, Priority
from dnnl_mem.drivers.level_zero import api, fills
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.events import Events
from dnnl_mem.drivers.level_zero.list_lock import ListLock, Postponed
from dnnl_mem.drivers.level_zero.loader import failure
from dnnl_mem.errors import Error

_BARRIER = "zeCommandListAppendBarrier"
_SYNCHRONIZE = "zeCommandListHostSynchronize"
_NO_EVENTS = (None, 0, None)
# Even an idle list takes a moment to signal a new event, so a poll by event waits this long.
SIGNAL_SECONDS = 0.001
_LOCKED_WAIT_SECONDS = 0.001
_PATTERNS_BEFORE_POLL = 64
_PATTERNS_BEFORE_WAIT = 16_384

_Arguments = TypeVarTuple("_Arguments")


class CommandList:
    """One immediate list. The length of `users` counts its creation and its adoptions.

    `take` gives further lists of ours. `give_back` takes this one when it closes, unless it is borrowed.
    """

    def __init__(
        self,
        device: Device,
        events: Events,
        handle: int,
        in_order: bool,
        take: Callable[[Device, Priority, bool], CommandList],
        give_back: Callable[[CommandList], object] | None,
    ) -> None:
        self.handle = handle
        self.device = device
        self.users: list[None] = []
        self._ze = device.platform.ze
        self._events = events
        self._in_order = in_order
        self._take = take
        self._give_back = give_back
        self._owned = give_back is not None
        self._lock = ListLock()
        self._closing = threading.RLock()
        self._usable = True
        self._unfinished: deque[int] = deque()
        self._patterns = 0
        # Lists of ours that work for this one, by their device and whether they copy.
        self._helpers: dict[tuple[Device, bool], CommandList] = {}

    def run(
        self, device: Device, work: Callable[[CommandList, *_Arguments], object], *args: *_Arguments
    ) -> None:
        """Have `work` append commands on the memory of `device`, in this list's order.

        A peer's list is never given that memory, which may be pages, or lie across a link that corrupts it.
        """
        if device.index == self.device.index:
            work(self, *args)
            return
        helper = self._helper(device, copies=True)
        helper._follow(self)
        try:
            work(helper, *args)
        finally:
            self._follow(helper)

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        self._append_in_order("zeCommandListAppendMemoryCopy", dst, src, nbytes, on=(dst, src))

    def copy_region(
        self, dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, height: int
    ) -> None:
        region = byref(api.CopyRegion(width=width, height=height, depth=1))
        sides = (dst, region, dst_pitch, 0, src, region, src_pitch, 0)
        self._append_in_order("zeCommandListAppendMemoryCopyRegion", *sides, on=(dst, src))

    def fill(self, address: int, pattern: bytes, nbytes: int) -> None:
        if len(pattern) > 1:
            self._make_room_for_pattern()
        for start, size in fills.pieces(address, len(pattern), nbytes):
            self._append_in_order(
                "zeCommandListAppendMemoryFill", start, pattern, len(pattern), size, on=(start,)
            )

    def launch(self, kernel: int, groups: int, addresses: Iterable[int]) -> None:
        self._append_in_order(
            "zeCommandListAppendLaunchKernel", kernel, byref(api.GroupCount(groups, 1, 1)), on=addresses
        )

    def record(self) -> int:
        """An event that follows the work so far. It does not wait for an exclusive section to end."""
        return self.signal(None)

    def record_time(self) -> int:
        write = partial(self._append_in_order, "zeCommandListAppendWriteGlobalTimestamp")
        return self._events.stamps.record(self.device, write, self.record)

    def record_if_usable(self) -> int | None:
        """As `record`, but `None` if the list has been closed meanwhile."""
        with self._closing:
            return self.record() if self._usable else None

    def wait_event(self, event: int) -> None:
        self._events.queue_wait(event, partial(self.signal, event))

    def wait_borrowed_event(self, handle: int) -> None:
        """The event's lender keeps it until the list has got past it, so the wait needs no completion."""
        self._append(_BARRIER, None, *_waiting_for(handle))

    def signal(self, awaited: int | None) -> int:
        """An event that follows the `awaited` one, or else the work so far."""
        proxy_list = None if self._owned else self._helper(self.device, copies=False)
        # Before release 26.31, an event that an in-order list has signalled stays set for any other kind.
        event = self._events.take(self.device.watchdog, new=not self._owned)
        barrier = self._bind(_BARRIER, event, *_waiting_for(awaited))
        # A wait must come before whatever its caller queues next, so it cannot be postponed.
        status = self._lock.call(barrier) if awaited else self._lock.call_unless_held(barrier)
        if status is None:
            return self._postpone(event, Postponed(self._lock, barrier), proxy_list)
        if status:
            self._events.put_back(event)
            raise failure(_BARRIER, status)
        if proxy_list is None:
            return event
        return self._events.replace_by_proxy(event, partial(proxy_list.signal, event))

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._lock.exclusive():
            if not self._in_order:
                # The last command may be the user's too, with no barrier after it.
                self._append(_BARRIER, *_NO_EVENTS)
            yield

    def synchronize(self, timeout: float | None) -> bool:
        if not self._in_order:
            return self._synchronize_by_event(timeout)
        brief = _LOCKED_WAIT_SECONDS if timeout is None else min(timeout, _LOCKED_WAIT_SECONDS)
        status = self._lock.call_unless_held(self._bind(_SYNCHRONIZE, int(brief * 1e9)))
        if status is None:
            return self._synchronize_by_event(timeout)
        if not status:
            self._patterns = 0
            return True
        if status != Result.NOT_READY:
            raise failure(_SYNCHRONIZE, status)
        self.device.watchdog.check()
        return brief != timeout and self._synchronize_by_event(timeout and timeout - brief)

    def close(self) -> None:
        """Give back a list of ours. A borrowed one may be gone already, and is not touched."""
        with self._closing:
            self._usable = self._owned
        while self._unfinished:
            self._events.release(self._unfinished.pop())
        while self._helpers:
            self._helpers.popitem()[1].close()
        if self._give_back is not None:
            self._give_back(self)

    def _helper(self, device: Device, copies: bool) -> CommandList:
        self._check_caller()
        if (helper := self._helpers.get((device, copies))) is None:
            new = self._take(device, Priority.NORMAL, copies)
            if (helper := self._helpers.setdefault((device, copies), new)) is not new:
                new.close()
        return helper

    def _follow(self, leader: CommandList) -> None:
        event = leader.record()
        try:
            self.wait_event(event)
        finally:
            self._events.release(event)

    def _check_caller(self) -> None:
        if not self._owned and in_finalizer():
            raise CapturedError(f"a finalizer may not use the borrowed command list {self.handle:#x}")

    def _make_room_for_pattern(self) -> None:
        """Intel's driver keeps each pattern until a wait on the list itself, not on an event, succeeds."""
        if self._patterns >= _PATTERNS_BEFORE_POLL and self.device.platform.in_order_lists:
            if self._patterns >= _PATTERNS_BEFORE_WAIT:
                self.synchronize(None)
            if not self._call(_SYNCHRONIZE, 0):
                self._patterns = 0
        self._patterns += 1

    def _synchronize_by_event(self, timeout: float | None) -> bool:
        start = time.monotonic()
        try:
            earlier = self._unfinished.popleft()
        except IndexError:
            pass
        else:
            # Polling a busy list must not add an event each time.
            if not self._finish(earlier, timeout):
                return False
        if timeout is not None:
            timeout = max(timeout - (time.monotonic() - start), SIGNAL_SECONDS)
        return self._finish(self.record(), timeout)

    def _finish(self, event: int, timeout: float | None) -> bool:
        done = False
        try:
            done = self._events.wait(event, timeout)
        finally:
            (self._events.release if done else self._unfinished.append)(event)
        return done

    def _postpone(self, event: int, signal: Postponed, proxy_list: CommandList | None) -> int:
        if proxy_list is None:
            return self._events.postpone(event, signal)
        try:
            proxy = self._events.take(self.device.watchdog)
        except Error:
            self._events.put_back(event)
            raise
        self._events.put_behind(proxy, event)
        barrier = proxy_list._bind(_BARRIER, proxy, *_waiting_for(event))
        return self._events.postpone(proxy, Postponed(proxy_list._lock, barrier, signal))

    def _append_in_order(self, name: str, *args: object, on: Iterable[int] = ()) -> None:
        """`on` has an address in each piece of memory that the command uses."""
        if self._in_order:
            if status := self._lock.call(self._bind(name, *args, *_NO_EVENTS), on):
                raise failure(name, status)
            return
        calls = self._bind(_BARRIER, *_NO_EVENTS), self._bind(name, *args, *_NO_EVENTS)
        failures = filter(itemgetter(1), zip((_BARRIER, name), map(call, calls), strict=True))
        if first := self._lock.call(partial(next, failures, None), on):
            raise failure(*first)
        # This orders later foreign commands. A failure is ignored, because ours is queued already.
        self._call(_BARRIER, *_NO_EVENTS)

    def _append(self, name: str, *args: object) -> None:
        if status := self._call(name, *args):
            raise failure(name, status)

    def _call(self, name: str, *args: object) -> int:
        return self._lock.call(self._bind(name, *args))

    def _bind(self, name: str, *args: object) -> Callable[[], int]:
        self._check_caller()
        return partial(getattr(self._ze, name), self.handle, *args)


def _waiting_for(event: int | None) -> tuple[int, object]:
    return (1, byref(c_void_p(event))) if event else (0, None)
