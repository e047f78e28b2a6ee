"""Other libraries' events, which we only wait for.

- Each adoption gets a negative number, unlike any handle. A lender may reset its event and lend it again,
  so what we learn of it holds for one adoption.
- The host polls an event only if the driver says that it is host-visible and flushes the device's caches.
  For any other event, a list of its own waits for it and then signals a proxy. That is queued only at the
  host's first wait, because a waiting list can hold up the hardware queue that it shares with others.
"""

from __future__ import annotations

import contextlib
import itertools
from ctypes import c_uint32, c_void_p

import attrs

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.events import CLOSING_WAIT_SECONDS, Events
from dnnl_mem.drivers.level_zero.list_source import ListSource
from dnnl_mem.drivers.level_zero.lists import SIGNAL_SECONDS, CommandList
from dnnl_mem.errors import Error, InvalidArgumentError


@attrs.frozen
class _Adoption:
    handle: int
    device: Device
    host_visible: bool
    proxies: list[tuple[int, CommandList]] = attrs.Factory(list)
    """An event of ours that follows it, and the list that signals that. Racing threads may each make one."""


class BorrowedEvents:
    """The adopted events of one context."""

    def __init__(self, events: Events, source: ListSource) -> None:
        self._events = events
        self._source = source
        self._numbers = itertools.count(-1, -1)
        self._adoptions: dict[int, _Adoption] = {}

    def __contains__(self, event: int) -> bool:
        return event in self._adoptions

    def adopt(self, device: Device, handle: int) -> int:
        """Number an event, after whichever checks this loader has the queries for."""
        if not handle:
            raise InvalidArgumentError("0 is no event; pass a ze_event_handle_t")
        ze, context = device.platform.ze, self._events.context
        scope = ze.ask(c_uint32, "zeEventGetSignalScope", handle) or 0
        host_visible = bool(scope & api.EVENT_SCOPE_FLAG_HOST)
        # A counter-based event has no pool.
        if pool := ze.ask(c_void_p, "zeEventGetEventPool", handle):
            if (theirs := ze.ask(c_void_p, "zeEventPoolGetContextHandle", pool)) not in (None, context):
                raise InvalidArgumentError(
                    f"event {handle:#x} belongs to context {theirs:#x}, not {context:#x}; "
                    "borrow that context with Engine.from_native"
                )
            flags = ze.ask(c_uint32, "zeEventPoolGetFlags", pool) or 0
            host_visible &= bool(flags & api.EVENT_POOL_FLAG_HOST_VISIBLE)
        event = next(self._numbers)
        self._adoptions[event] = _Adoption(handle, device, host_visible)
        return event

    def handle(self, event: int) -> int:
        return self._adoptions[event].handle

    def wait(self, event: int, timeout: float | None) -> bool:
        adoption = self._adoptions[event]
        if adoption.host_visible:
            return self._events.wait_natively(adoption.handle, timeout, adoption.device.watchdog)
        if not adoption.proxies:
            proxy_list = self._source.take(adoption.device, copies=False)
            try:
                adoption.proxies.append((proxy_list.signal(adoption.handle), proxy_list))
            except Error:
                proxy_list.close()
                raise
            timeout = None if timeout is None else max(timeout, SIGNAL_SECONDS)
        return self._events.wait(adoption.proxies[0][0], timeout)

    def disown(self, event: int) -> None:
        for proxy, proxy_list in self._adoptions.pop(event).proxies:
            # The lender may reset the event next, and a list that had not got past it would never do so.
            with contextlib.suppress(Error):
                self._events.wait(proxy, CLOSING_WAIT_SECONDS)
            self._events.release(proxy)
            proxy_list.close()
