"""Immediate command lists as in-order streams.

- Two threads must never append to one list at once, and ctypes releases the GIL, so each list has a lock.
- Waiting for a list takes that lock too: Intel's driver then recycles fill patterns and marks the list's
  counter as reached, with no lock of its own. So that wait is brief, and a longer one uses an event.
- A list that is not known to be in-order (an old loader or driver, or a borrowed list) gets a barrier on each
  side of every command, and is waited for through an event.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_uint8, c_uint32, c_void_p
from functools import partial
from operator import call
from typing import Any

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.events import Events
from dnnl_mem.drivers.level_zero.loader import Loader, failure
from dnnl_mem.errors import DriverError, InvalidArgumentError

_BARRIER = "zeCommandListAppendBarrier"
_SYNCHRONIZE = "zeCommandListHostSynchronize"
_NO_EVENTS = (None, 0, None)
_LONGEST_PATTERN = 128
# Even an idle list takes a moment to signal a new event, so a poll must allow for that.
_SIGNAL_SECONDS = 0.001
_LOCKED_WAIT_SECONDS = 0.001


def fill_widths(device: Device) -> tuple[int, ...]:
    """The pattern lengths that our lists take on this device."""
    longest = min(max(device.fill_limits[device.ordinal], 1), _LONGEST_PATTERN)
    return tuple(1 << shift for shift in range(longest.bit_length()))


class CommandList:
    """One immediate list. `users` has an entry for its creation and for each adoption."""

    def __init__(self, ze: Loader, events: Events, handle: int, *, in_order: bool, owned: bool) -> None:
        self.handle = handle
        self.users: list[None] = []
        self._ze = ze
        self._events = events
        self._in_order = in_order
        self._owned = owned
        self._lock = threading.RLock()
        self._usable = True
        self._unfinished: deque[int] = deque()

    @classmethod
    def create(cls, device: Device, context: int, events: Events) -> CommandList:
        ze = device.platform.ze

        def create_with(flags: int) -> CommandList:
            desc = api.QueueDesc(
                ordinal=device.ordinal, flags=flags, mode=api.COMMAND_QUEUE_MODE_ASYNCHRONOUS
            )
            handle = ze.create("zeCommandListCreateImmediate", context, device.handle, byref(desc))
            return cls(ze, events, handle, in_order=bool(flags), owned=True)

        if device.platform.in_order_lists:
            try:
                return create_with(api.COMMAND_QUEUE_FLAG_IN_ORDER)
            except DriverError as error:
                # A validation layer from before the flag refuses it.
                if error.code != Result.ERROR_INVALID_ENUMERATION:
                    raise
        return create_with(0)

    @classmethod
    def borrow(cls, device: Device, context: int, events: Events, handle: int) -> CommandList:
        """Check someone else's list, as far as the loader has the queries."""
        ze = device.platform.ze
        immediate, owner, ordinal, flags = c_uint8(), c_void_p(), c_uint32(), c_uint32()
        if not handle:
            raise InvalidArgumentError("0 is no command list; pass a ze_command_list_handle_t")
        if ze.attempt("zeCommandListIsImmediate", handle, byref(immediate)) and not immediate.value:
            raise InvalidArgumentError(
                f"command list {handle:#x} is not immediate; create it with zeCommandListCreateImmediate"
            )
        if ze.attempt("zeCommandListGetContextHandle", handle, byref(owner)) and owner.value != context:
            raise InvalidArgumentError(
                f"command list {handle:#x} belongs to context {owner.value or 0:#x}, not {context:#x}; "
                "borrow that context with Engine.from_native"
            )
        if ze.attempt("zeCommandListGetOrdinal", handle, byref(ordinal)):
            limits = device.fill_limits
            if ordinal.value >= len(limits) or limits[ordinal.value] < fill_widths(device)[-1]:
                raise InvalidArgumentError(
                    f"command list {handle:#x} is in queue group {ordinal.value}, which cannot do all fills "
                    f"on {device.info.name}; pass a list of group {device.ordinal}"
                )
        ze.attempt("zeCommandListImmediateGetFlags", handle, byref(flags))
        in_order = device.platform.in_order_lists and bool(flags.value & api.COMMAND_QUEUE_FLAG_IN_ORDER)
        return cls(ze, events, handle, in_order=in_order, owned=False)

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        self._append_in_order("zeCommandListAppendMemoryCopy", dst, src, nbytes)

    def fill(self, address: int, pattern: bytes, nbytes: int) -> None:
        self._append_in_order("zeCommandListAppendMemoryFill", address, pattern, len(pattern), nbytes)

    def record(self) -> int:
        return self._signal(0, None)

    def record_if_usable(self) -> int | None:
        """As `record`, for a caller that does not keep the list alive."""
        with self._lock:
            return self.record() if self._usable else None

    def wait_event(self, event: int) -> None:
        self._events.lend(event, partial(self._signal, 1, byref(c_void_p(event))))

    def synchronize(self, timeout: float | None) -> bool:
        if not self._in_order:
            return self._synchronize_by_event(timeout)
        brief = _LOCKED_WAIT_SECONDS if timeout is None else min(timeout, _LOCKED_WAIT_SECONDS)
        status = self._call(_SYNCHRONIZE, int(brief * 1e9))
        if not status:
            return True
        if status != Result.NOT_READY:
            raise failure(_SYNCHRONIZE, status)
        return brief != timeout and self._synchronize_by_event(timeout and timeout - brief)

    def close(self) -> None:
        """Destroy a list that we created. A borrowed one may be gone already, and is not touched."""
        with self._lock:
            self._usable = False
        while self._unfinished:
            self._events.retire(self._unfinished.pop())
        if self._owned:
            self._ze.release("zeCommandListDestroy", self.handle)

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
            timeout = max(timeout - (time.monotonic() - start), _SIGNAL_SECONDS)
        return self._finish(self.record(), timeout)

    def _finish(self, event: int, timeout: float | None) -> bool:
        done = False
        try:
            done = self._events.wait(event, timeout)
        finally:
            (self._events.retire if done else self._unfinished.append)(event)
        return done

    def _signal(self, wait_count: int, waits: object) -> int:
        event = self._events.take()
        if status := self._call(_BARRIER, event, wait_count, waits):
            self._events.put_back(event)
            raise failure(_BARRIER, status)
        return event

    def _append_in_order(self, name: str, *args: object) -> None:
        if not self._in_order and (status := self._call(_BARRIER, *_NO_EVENTS)):
            raise failure(_BARRIER, status)
        if status := self._call(name, *args, *_NO_EVENTS):
            raise failure(name, status)
        if not self._in_order:
            # This one is for foreign kernels. Raising now would tell the caller that nothing was queued.
            self._call(_BARRIER, *_NO_EVENTS)

    def _call(self, name: str, *args: object) -> int:
        function = partial(getattr(self._ze, name), self.handle, *args)
        # The three steps run as one bytecode. Under `with`, a finalizer could start while the lock is held
        # and take another list's, and two threads doing that would deadlock.
        steps: tuple[Callable[[], Any], ...] = (self._lock.acquire, function, self._lock.release)
        _, status, _ = map(call, steps)
        return int(status)
