"""The Level Zero loader's calling conventions, and its statuses as our errors."""

from __future__ import annotations

import time
from ctypes import byref, c_uint32, c_void_p
from typing import Any

from dnnl_mem.drivers.level_zero import api
from dnnl_mem.drivers.level_zero.api import Result
from dnnl_mem.drivers.native import Library
from dnnl_mem.errors import DeviceLostError, DriverError, Error, OutOfMemoryError, UnsupportedError

INSTALL = "install the Level Zero loader and a GPU driver (libze1 and libze-intel-gpu1 on Debian and Ubuntu)"

OUT_OF_MEMORY = frozenset({Result.ERROR_OUT_OF_HOST_MEMORY, Result.ERROR_OUT_OF_DEVICE_MEMORY})
_LOST = frozenset({Result.ERROR_DEVICE_LOST, Result.ERROR_DEVICE_REQUIRES_RESET})
# The loader answers every call with UNINITIALIZED once it has unloaded the driver.
_GONE = _LOST | {Result.ERROR_UNINITIALIZED}
# For a function that the driver lacks, new loaders give the first of these and old ones the second.
_MISSING = frozenset({Result.ERROR_UNSUPPORTED_FEATURE, Result.ERROR_UNINITIALIZED})
_NAMES = {result.value: f"ZE_RESULT_{result.name}" for result in Result}

_HANG_CHECK_SECONDS = 0.5


def failure(call: str, status: int, subject: str = "") -> Error:
    """The error for a status other than success. `subject` says what the call was for."""
    message = f"{call} returned {_NAMES.get(status, 'an unknown status')} ({status:#x})"
    if subject:
        message += f" for {subject}"
    if status in OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    if status in _LOST:
        return DeviceLostError(f"{message}; the device has stopped, so restart the process", call, status)
    if status == Result.ERROR_UNSUPPORTED_FEATURE:
        return UnsupportedError(f"{message}; a newer GPU driver may offer it")
    return DriverError(message, call, status)


class Loader(Library):
    """`libze_loader.so.1`. Its functions are attributes that return a status; the methods check it."""

    def __init__(self) -> None:
        super().__init__(api.SONAME, api.SIGNATURES, remedy=INSTALL, status=c_uint32, results=api.RESULTS)

    def call(self, name: str, *args: object) -> None:
        if status := getattr(self, name)(*args):
            raise failure(name, status)

    def attempt(self, name: str, *args: object) -> bool:
        """Call a function that this loader or driver may be too old to have; return whether it ran."""
        if not self.has(name):
            return False
        status = getattr(self, name)(*args)
        if status and status not in _MISSING:
            raise failure(name, status)
        return not status

    def ask(self, result_type: Any, name: str, *args: object) -> int | None:
        """`attempt` a function whose last argument receives a number. Return that, or else `None`."""
        result = result_type()
        return (result.value or 0) if self.attempt(name, *args, byref(result)) else None

    def create(self, name: str, *args: object) -> int:
        """Call a function whose last argument receives a handle or an address, and return that."""
        handle = c_void_p()
        self.call(name, *args, byref(handle))
        return handle.value or 0

    def release(self, name: str, *args: object) -> None:
        """Call a function that releases something. It succeeds if the device is lost or the driver gone."""
        check_release(name, getattr(self, name)(*args))

    def release_all(self, name: str, handles: list[int], *args: object) -> None:
        """`release` each handle, which follows `args`. One that is refused stays in the list."""
        while handles:
            self.release(name, *args, handles[-1])
            handles.pop()

    def describe(self, name: str, handle: int, properties: api.Tagged) -> Any:
        """Have a `Get...Properties` function fill in `properties`, and return them."""
        self.call(name, handle, byref(properties))
        return properties

    def gather(
        self, name: str, *args: object, item: Any = c_void_p, last: tuple[object, ...] = ()
    ) -> list[Any]:
        """Call a function that takes a count and an array: once for the count, and once for the items."""
        count = c_uint32()
        self.call(name, *args, byref(count), None, *last)
        if not count.value:
            return []
        items = (item * count.value)(*(item() for _ in range(count.value)))
        self.call(name, *args, byref(count), items, *last)
        return list(items[: count.value])


class Watchdog:
    """Notices a hung device. Intel's driver looks for one only in a single wait of half a second."""

    def __init__(self, ze: Loader, device: int) -> None:
        self._ze = ze
        self._device = device
        self._due = 0.0

    def check(self) -> None:
        """Raise `DeviceLostError` if the device has hung. Call it whenever a wait times out."""
        now = time.monotonic()
        if now >= self._due:
            if (status := self._ze.zeDeviceGetStatus(self._device)) in _LOST:
                raise failure("zeDeviceGetStatus", status)
            self._due = now + _HANG_CHECK_SECONDS


def check_release(call: str, status: int) -> None:
    if status and status not in _GONE:
        raise failure(call, status)
