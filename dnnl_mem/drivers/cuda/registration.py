"""Pinning the user's host memory in place.

CUDA has one table of registrations for the process, so this module has one too.
"""

from __future__ import annotations

from contextlib import suppress

from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.groups import HostRegistration
from dnnl_mem.errors import Error

REGISTER_FLAGS = bindings.CU_MEMHOSTREGISTER_PORTABLE | bindings.CU_MEMHOSTREGISTER_DEVICEMAP

# A registration dies with the context that made it, so each keeps a reference to that context.
_registered: dict[int, CudaContext] = {}


def has_registration_in(address: int, nbytes: int) -> bool:
    """Whether one of ours starts in a range."""
    return any(address <= start < address + nbytes for start in _registered.copy())


class CudaHostRegistration(HostRegistration):
    domain = "cuda"
    granularity = 1

    def __init__(self, context: CudaContext) -> None:
        self._context = context

    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        owner = self._context.share()
        register = owner.cuda.cuMemHostRegister_v2
        try:
            # Writable is tried first even for a read-only buffer, which may have a writable alias.
            if not read_only:
                owner.call(register, address, nbytes, REGISTER_FLAGS)
            elif owner.attempt(register, address, nbytes, REGISTER_FLAGS):
                owner.call(register, address, nbytes, REGISTER_FLAGS | bindings.CU_MEMHOSTREGISTER_READ_ONLY)
        except BaseException:
            owner.close()
            raise
        _registered[address] = owner

    def unregister(self, address: int) -> None:
        owner = _registered[address]
        owner.release(owner.cuda.cuMemHostUnregister, address)
        del _registered[address]
        # The registration is gone, so an error now would ask the caller to repeat what cannot be repeated.
        with suppress(Error):
            owner.close()
