"""Pinned host memory: the user's, pinned in place, and ours, made in the quickest way available.

`cuMemHostAlloc` maps shared anonymous memory and pins it, 4 KiB at a time. Mapping the same kind of memory
in huge pages and registering it takes less than half as long. It must be shared: Linux copies private pinned
pages at every fork, or before 5.12 lets the parent lose them.
"""

from __future__ import annotations

from contextlib import suppress
from ctypes import c_uint64
from typing import ClassVar

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.groups import HostRegistration
from dnnl_mem.errors import Error

_ALLOCATE_FLAGS = bindings.CU_MEMHOSTALLOC_PORTABLE | bindings.CU_MEMHOSTALLOC_DEVICEMAP
_REGISTER_FLAGS = bindings.CU_MEMHOSTREGISTER_PORTABLE | bindings.CU_MEMHOSTREGISTER_DEVICEMAP

# CUDA has one table of registrations for the process, so we have one too. A registration dies with the
# context that made it, so each keeps a reference to that context.
_registered: dict[int, CudaContext] = {}


def has_registration_in(address: int, nbytes: int) -> bool:
    """Whether a registration of the user's memory starts in a range."""
    return any(address <= start < address + nbytes for start in _registered.copy())


class CudaHostRegistration(HostRegistration):
    domain = "cuda"
    granularity = 1

    def __init__(self, context: CudaContext) -> None:
        self._context = context

    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        context = self._context.share()
        register = context.cuda.cuMemHostRegister_v2
        try:
            # Writable is tried first even for a read-only buffer, which may have a writable alias.
            if not read_only:
                context.call(register, address, nbytes, _REGISTER_FLAGS)
            elif context.attempt(register, address, nbytes, _REGISTER_FLAGS):
                flags = _REGISTER_FLAGS | bindings.CU_MEMHOSTREGISTER_READ_ONLY
                context.call(register, address, nbytes, flags)
        except BaseException:
            context.close()
            raise
        _registered[address] = context

    def unregister(self, address: int) -> None:
        context = _registered[address]
        context.release(context.cuda.cuMemHostUnregister, address)
        del _registered[address]
        # The registration is gone, so an error now would ask the caller to repeat what cannot be repeated.
        with suppress(Error):
            context.close()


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
        if (mapped := host_memory.map_huge_pages(nbytes)) is None:
            return None
        mapping, address = mapped
        self._mappings[address] = mapping
        if self._context.attempt(self._context.cuda.cuMemHostRegister_v2, address, nbytes, _REGISTER_FLAGS):
            del self._mappings[address]
            return None
        return address
