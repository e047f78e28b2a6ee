"""Pinning the user's host memory in place."""

from __future__ import annotations

import mmap

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.memory import Range, registrations
from dnnl_mem.drivers.ascend.runtime import AscendContext
from dnnl_mem.drivers.base import Kind
from dnnl_mem.drivers.groups import HostRegistration
from dnnl_mem.drivers.host_memory import map_anonymous


class AscendHostRegistration(HostRegistration):
    """Pins host memory with `aclrtHostRegisterV2`; the first version serves only kernels, not copies."""

    # The runtime refuses a range that any device has registered.
    domain = "ascend"
    granularity = mmap.PAGESIZE

    def __init__(self, context: AscendContext) -> None:
        self._context = context

    def works(self) -> bool:
        """Register a page for a moment, which raises if the device or the driver cannot."""
        page, address = map_anonymous(mmap.PAGESIZE)
        # The table keeps the page mapped if the runtime refuses to unregister it.
        self.register(address, len(page), False, page)
        self.unregister(address)
        return True

    def register(self, address: int, nbytes: int, read_only: bool, backing: object = None) -> None:
        # The runtime's read-only flag is reserved. With PINNED alone, older drivers never get the range.
        flags = bindings.HOST_REG_MAPPED | bindings.HOST_REG_PINNED
        self._context.call("aclrtHostRegisterV2", address, nbytes, flags)
        entry = Range(Kind.HOST, address, nbytes, None)
        entry.backing = backing
        registrations.add(entry)

    def unregister(self, address: int) -> None:
        entry = registrations.find(address)
        assert entry is not None
        self._context.release("aclrtHostUnregister", address)
        registrations.remove(entry)
