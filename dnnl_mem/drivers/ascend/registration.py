"""Pinning the user's host memory in place."""

from __future__ import annotations

import mmap

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.memory import Range, registrations, scratch_page
from dnnl_mem.drivers.ascend.runtime import Context
from dnnl_mem.drivers.base import HostRegistration, Kind


class AscendHostRegistration(HostRegistration):
    """Only `aclrtHostRegisterV2` will do: the first version maps memory for kernels, not for copies."""

    # The runtime refuses a range that any device has registered.
    domain = "ascend"
    granularity = mmap.PAGESIZE

    def __init__(self, context: Context) -> None:
        self._context = context

    def works(self) -> bool:
        """Register a page for a moment, which raises if the device or the driver cannot."""
        page, address = scratch_page()
        with page:
            self.register(address, len(page), False)
            self.unregister(address)
        return True

    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        # The read-only flag is reserved. With PINNED alone, older drivers never hear of the range.
        flags = bindings.HOST_REG_MAPPED | bindings.HOST_REG_PINNED
        self._context.call("aclrtHostRegisterV2", address, nbytes, flags)
        registrations.add(Range(Kind.HOST, address, nbytes, None))

    def unregister(self, address: int) -> None:
        entry = registrations.find(address)
        assert entry is not None
        self._context.release("aclrtHostUnregister", address)
        registrations.remove(entry)
