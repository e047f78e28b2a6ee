"""Pinning the user's host memory in place.

CUDA has one table of registrations for the process, so this module has one too. CUDA refuses a copy or fill
that leaves the registration it starts in, and the table tells the driver where to cut those.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort

from dnnl_mem.drivers.base import HostRegistration
from dnnl_mem.drivers.cuda import bindings
from dnnl_mem.drivers.cuda.context import Context

_FLAGS = bindings.CU_MEMHOSTREGISTER_PORTABLE | bindings.CU_MEMHOSTREGISTER_DEVICEMAP

# The first and the one-past-last address of each registration, sorted; where two touch, an address is there
# twice. Each change is one call into C, and readers search a copy, so threads and finalizers need no lock.
_edges: list[int] = []

# A registration dies with the context that made it, so each keeps a reference to that context.
_registered: dict[int, tuple[int, Context]] = {}


def cuts(address: int, nbytes: int) -> list[int]:
    """The offsets, strictly inside a range, at which a registration starts or ends."""
    if not _edges:
        return []
    edges = _edges.copy()
    inside = edges[bisect_right(edges, address) : bisect_left(edges, address + nbytes)]
    return [edge - address for edge in inside]


class CudaHostRegistration(HostRegistration):
    domain = "cuda"
    granularity = 1

    def __init__(self, context: Context) -> None:
        self._context = context

    def register(self, address: int, nbytes: int, read_only: bool) -> None:
        owner = self._context.share()
        register = owner.cuda.cuMemHostRegister_v2
        try:
            # Writable is tried first even for a read-only buffer, which may have a writable alias.
            if not read_only:
                owner.call(register, address, nbytes, _FLAGS)
            elif owner.attempt(register, address, nbytes, _FLAGS):
                owner.call(register, address, nbytes, _FLAGS | bindings.CU_MEMHOSTREGISTER_READ_ONLY)
        except BaseException:
            owner.close()
            raise
        _registered[address] = nbytes, owner
        insort(_edges, address)
        insort(_edges, address + nbytes)

    def unregister(self, address: int) -> None:
        nbytes, owner = _registered[address]
        owner.release(owner.cuda.cuMemHostUnregister, address)
        del _registered[address]
        _edges.remove(address)
        _edges.remove(address + nbytes)
        owner.close()
