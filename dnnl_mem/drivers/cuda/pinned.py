"""Pinned host memory, by the quickest way that this machine offers.

`cuMemHostAlloc` maps shared anonymous memory and pins it, 4 KiB at a time. Mapping the same kind of memory
in huge pages and registering it takes less than half as long. It must be shared: Linux copies private pinned
pages at every fork, or before 5.12 lets the parent lose them.
"""

from __future__ import annotations

from ctypes import c_uint64
from typing import ClassVar

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.registration import REGISTER_FLAGS

_ALLOCATE_FLAGS = bindings.CU_MEMHOSTALLOC_PORTABLE | bindings.CU_MEMHOSTALLOC_DEVICEMAP


class PinnedMemory:
    """Allocates and frees one driver's host memory, which every context can use at the host's address."""

    # Pages must stay mapped for as long as CUDA knows them, even if their driver is dropped.
    _mappings: ClassVar[dict[int, object]] = {}

    def __init__(self, context: CudaContext, can_register: bool) -> None:
        self._context = context
        self._can_register = can_register

    def allocate(self, nbytes: int) -> int:
        if self._can_register and (address := self._register(nbytes)):
            return address
        return self._context.ask(c_uint64, self._context.cuda.cuMemHostAlloc, nbytes, _ALLOCATE_FLAGS)

    def free(self, address: int) -> None:
        context = self._context
        if address in self._mappings:
            context.release(context.cuda.cuMemHostUnregister, address)
            del self._mappings[address]
        else:
            context.release(context.cuda.cuMemFreeHost, address)

    def _register(self, nbytes: int) -> int | None:
        if (mapping := host_memory.map_huge_pages(nbytes)) is None:
            return None
        owner, address = mapping
        self._mappings[address] = owner
        if self._context.attempt(self._context.cuda.cuMemHostRegister_v2, address, nbytes, REGISTER_FLAGS):
            del self._mappings[address]
            return None
        return address
