"""Finding the Level Zero handles under a SYCL queue, and SYCL's object for a Level Zero device."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from ctypes import byref, c_int32
from typing import NamedTuple

from dnnl_mem.drivers.level_zero import sycl_library
from dnnl_mem.drivers.level_zero.sycl_library import ALL_DEVICES, LEVEL_ZERO, NEXT_PARTITIONABLE, Object, Sycl
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError

_DEVICE = r"(?:cpu|gpu|(?:\*|[0-9]{1,9})(?:\.(?:\*|[0-9]{1,9})){0,2})"
_TERM = rf"!?(?:\*|level_zero|opencl|cuda|hip|native_cpu):{_DEVICE}(?:,{_DEVICE})*,?"
_SELECTOR = re.compile(rf"{_TERM}(?:;{_TERM})*;?", re.IGNORECASE | re.ASCII)


class NativeQueue(NamedTuple):
    """The Level Zero handles under a `sycl::queue`, which keeps owning them."""

    context: int
    device: int
    commands: int | None
    """The immediate list that takes all of the queue's work, in order; `None` if there is no such list."""


def native_queue(address: int) -> NativeQueue:
    """The handles under the `sycl::queue` at `address`."""
    if not address:
        raise InvalidArgumentError("0 is no SYCL queue; pass the address of a sycl::queue")
    if (sycl := sycl_library.loaded()) is None:
        raise UnsupportedError("no SYCL library is loaded in this process, so it can have no SYCL queue")
    device = byref(sycl.queue_device(address))
    platform = ctypes.string_at(sycl.platform_name(byref(sycl.device_platform(device))).words[0]).decode()
    if sycl.device_backend(device) != LEVEL_ZERO:
        raise UnsupportedError(
            f"this SYCL queue is on {platform}, not Level Zero; check ONEAPI_DEVICE_SELECTOR, and that "
            "Level Zero's GPU driver is installed"
        )
    commands = None
    # Unified Runtime's first adapter spreads a queue over several lists, by thread and by kind of work.
    if platform.endswith(" V2") and sycl.queue_is_in_order(address):
        # For a queue that batches its work, SYCL does not write this flag.
        immediate = c_int32(0)
        handle = sycl.queue_handle(address, immediate)
        commands = handle if immediate.value else None
    context = sycl.context_handle(byref(sycl.queue_context(address)))
    return NativeQueue(context, sycl.device_handle(device), commands)


class SyclDevice:
    """One of our devices as SYCL has it. `index` is its place in SYCL's list, or that of its parent."""

    def __init__(self, sycl: Sycl, index: int, device: Object) -> None:
        self.index = index
        self._sycl = sycl
        self._device = device

    @classmethod
    def find(cls, sycl: Sycl, handle: int, root: int) -> SyclDevice | None:
        """`root` is the handle of the whole GPU. `None` if SYCL hides the device. This starts SYCL."""
        listed = _listed(sycl)
        for index, (native, device) in enumerate(listed):
            if native == handle:
                return cls(sycl, index, device)
        for index, (native, device) in enumerate(listed):
            if native == root:
                # Until SYCL has divided a device, it cannot tell which sub-device some memory is on.
                if sycl.device_part_count(byref(device)) > 1:
                    parts = _unpack(sycl, sycl.device_parts(byref(device), NEXT_PARTITIONABLE))
                    return cls(sycl, index, dict(parts).get(handle, device))
                return cls(sycl, index, device)
        return None

    def default_context(self, handle: int) -> Object | None:
        """SYCL's default context, if it lies over the Level Zero context with this handle."""
        if os.environ.get("SYCL_ENABLE_DEFAULT_CONTEXTS", "1") != "1":
            return None
        sycl = self._sycl
        context: Object = sycl.platform_context(byref(sycl.device_platform(byref(self._device))))
        return context if sycl.context_handle(byref(context)) == handle else None

    def borrow_context(self, handle: int) -> Object:
        """A new `sycl::context` over a Level Zero context, which it will not destroy."""
        begin = ctypes.addressof(self._device)
        end = begin + self._sycl.device_size
        no_handler, devices = Object(), Object((begin, end, end))
        context: Object = self._sycl.make_context(handle, byref(no_handler), LEVEL_ZERO, True, byref(devices))
        return context

    def create_queue(self, context: Object) -> Object:
        queue, no_properties = Object(), Object()
        self._sycl.construct_queue(byref(queue), byref(context), byref(self._device), byref(no_properties))
        return queue


def device_count(sycl: Sycl) -> int:
    return len(_listed(sycl))


@functools.cache
def _listed(sycl: Sycl) -> list[tuple[int, Object]]:
    # SYCL throws if it cannot parse either of these variables.
    selector = os.environ.get("ONEAPI_DEVICE_SELECTOR")
    if selector is not None and not _SELECTOR.fullmatch(selector):
        raise UnsupportedError(
            f"ONEAPI_DEVICE_SELECTOR is {selector!r}, which SYCL may refuse; write it like 'level_zero:0,1'"
        )
    if "SYCL_DEVICE_ALLOWLIST" in os.environ:
        raise UnsupportedError("SYCL_DEVICE_ALLOWLIST cannot be checked; use ONEAPI_DEVICE_SELECTOR instead")
    return _unpack(sycl, sycl.get_devices(ALL_DEVICES))


def _unpack(sycl: Sycl, vector: Object) -> list[tuple[int, Object]]:
    """The handle, or 0 on another backend, and the object of each device in a `std::vector`."""
    begin, end = vector.words[:2]
    return [
        (
            sycl.device_handle(device) if sycl.device_backend(device) == LEVEL_ZERO else 0,
            Object.from_address(device),
        )
        for device in range(begin, end, sycl.device_size)
    ]
