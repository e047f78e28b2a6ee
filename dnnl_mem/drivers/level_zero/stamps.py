"""The device's time at an event.

A list writes its device's clock into host memory just before it signals the event. An event's own kernel
timestamps would not do: they have fewer bits, and reading them polls the event, and a borrowed list's
events must never be polled.

The clock wraps: before Battlemage it has 36 bits, or about an hour. The host's clock tells how often, because
a stamp was taken after it was queued and before its event was seen complete. An interval is given only if
exactly one number of wraps agrees with that.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_uint64, sizeof

import attrs

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.discovery import Device
from dnnl_mem.drivers.level_zero.loader import Loader
from dnnl_mem.errors import Error, InvalidArgumentError, UnsupportedError

_PAGE_BYTES = 4096
_STAMP_BYTES = sizeof(c_uint64)
# How far the two clocks may disagree: by this share of an interval, and this much more.
_DRIFT = 0.05
_JITTER_SECONDS = 0.001


def _now() -> float:
    # Unlike the monotonic clock, this one counts the time that the machine was suspended.
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@attrs.define
class _Stamp:
    """Where a device's ticks are, and the host's times between which they were written."""

    device: Device
    address: int
    earliest: float
    latest: float = math.inf

    @property
    def ticks(self) -> int:
        return c_uint64.from_address(self.address).value


class Stamps:
    """The times of one context's events. An event keeps its stamp's address until it is reset."""

    def __init__(self, ze: Loader, context: int) -> None:
        self._ze = ze
        self._context = context
        self._pages: list[int] = []
        self._free: deque[int] = deque()
        self._stamps: dict[int, _Stamp] = {}

    def record(self, device: Device, write: Callable[[int], object], signal: Callable[[], int]) -> int:
        """Have `write` queue a stamp at an address, and give it to the event that `signal` then queues."""
        stamp = _Stamp(device, self._take_address(), _now())
        try:
            write(stamp.address)
        except Error:
            self._free.append(stamp.address)
            raise
        # If this fails, nothing will tell when the address has been written, so it is not used again.
        event = signal()
        self._stamps[event] = stamp
        return event

    def note_complete(self, event: int) -> None:
        if stamp := self._stamps.get(event):
            stamp.latest = min(stamp.latest, _now())

    def forget(self, event: int) -> None:
        if stamp := self._stamps.pop(event, None):
            self._free.append(stamp.address)

    def seconds_between(self, start: int, end: int) -> float:
        first, last = self._complete(start), self._complete(end)
        device = first.device
        if last.device is not device:
            raise InvalidArgumentError(
                f"the events were recorded on {device.info.name} and {last.device.info.name}, which have "
                "different clocks; record both on one device"
            )
        frequency, ticks_per_wrap = self._clock(device)
        seconds, period = (last.ticks - first.ticks) / frequency, ticks_per_wrap / frequency
        least, most = last.earliest - first.latest, last.latest - first.earliest
        least -= abs(least) * _DRIFT + _JITTER_SECONDS
        most += abs(most) * _DRIFT + _JITTER_SECONDS
        wraps = range(math.ceil((least - seconds) / period), math.floor((most - seconds) / period) + 1)
        if not wraps:
            raise UnsupportedError(
                f"the clock of {device.info.name} disagrees with the host's about the time between these "
                "events; the device may have been suspended, so measure again"
            )
        if len(wraps) > 1:
            raise UnsupportedError(
                f"the clock of {device.info.name} wraps every {period:.0f} s, and these events were pending "
                "too long to tell how often it did; wait for each sooner after recording it"
            )
        return (last.ticks - first.ticks + wraps[0] * ticks_per_wrap) / frequency

    def destroy(self) -> None:
        """Free the stamps' memory. No list may write to it any more."""
        self._stamps.clear()
        self._free.clear()
        self._ze.release_all("zeMemFree", self._pages, self._context)

    def _complete(self, event: int) -> _Stamp:
        if event not in self._stamps:
            raise InvalidArgumentError(
                "this event has no time that we can read, and on Level Zero no event of another library "
                "has; use one from record(timing=True)"
            )
        self.note_complete(event)
        return self._stamps[event]

    def _clock(self, device: Device) -> tuple[int, int]:
        """The device's ticks in a second, and in a wrap."""
        properties = api.DeviceProperties()
        # With the older `stype`, the resolution is in whole nanoseconds a tick: 52 for 52.08.
        properties.stype = api.STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2
        self._ze.call("zeDeviceGetProperties", device.handle, byref(properties))
        if not (properties.timerResolution and properties.timestampValidBits):
            raise UnsupportedError(f"{device.info.name} reports no clock; a newer GPU driver may offer one")
        return properties.timerResolution, 1 << properties.timestampValidBits

    def _take_address(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            desc = byref(api.HostAllocDesc())
            page = self._ze.create("zeMemAllocHost", self._context, desc, _PAGE_BYTES, _STAMP_BYTES)
            self._pages.append(page)
            self._free.extend(range(page + _STAMP_BYTES, page + _PAGE_BYTES, _STAMP_BYTES))
            return page
