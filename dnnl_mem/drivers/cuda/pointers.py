"""Asking CUDA what lies at an address."""

from __future__ import annotations

from ctypes import addressof, c_int, c_uint64, c_void_p

from dnnl_mem.drivers.base import Allocation, Kind
from dnnl_mem.drivers.cuda.bindings import CU_MEMORYTYPE_HOST, PointerAttribute
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.devices import device_name
from dnnl_mem.drivers.cuda.status import error_for

_COUNT = len(PointerAttribute)
_ATTRIBUTES = (c_int * _COUNT)(*PointerAttribute)
_UNKNOWN = Allocation(Kind.UNKNOWN)


class _Answers:
    """A 64-bit cell for each attribute. A narrower answer fills the low end, and the rest stays zero."""

    def __init__(self) -> None:
        self.cells = (c_uint64 * _COUNT)()
        self.pointers = (c_void_p * _COUNT)(*(addressof(self.cells) + 8 * i for i in range(_COUNT)))


# Building these costs more than the query, which every import from a framework makes.
_idle: list[_Answers] = []


def locate(context: CudaContext, address: int) -> Allocation:
    """Describe an address as `context` sees it. The range of virtual memory is its whole reservation."""
    try:
        answers = _idle.pop()
    except IndexError:
        answers = _Answers()
    get_attributes = context.cuda.cuPointerGetAttributes
    if status := get_attributes(_COUNT, _ATTRIBUTES, answers.pointers, address):
        raise error_for(get_attributes, status)
    its_context, memory_type, is_managed, device, base, nbytes, pool = answers.cells[:]
    _idle.append(answers)

    if not memory_type:
        return _UNKNOWN
    if is_managed:
        return Allocation(Kind.SHARED, base, nbytes, device_name(device))
    if memory_type == CU_MEMORYTYPE_HOST:
        return Allocation(Kind.HOST, base, nbytes)
    # Virtual memory and CUDA's own pools belong to no context.
    if device == context.device and its_context not in (0, context.handle):
        return _UNKNOWN
    return Allocation(Kind.DEVICE, base, nbytes, device_name(device), paged=not its_context and not pool)


def pinned_bytes(context: CudaContext, address: int, nbytes: int) -> int:
    """`nbytes`, cut to the end of the pinned memory that `address` lies in, if it does, whoever pinned it.

    CUDA judges a range by its first byte, and refuses one that leaves the registration in which it starts.
    """
    kind, base, size, *_ = locate(context, address)
    return min(nbytes, base + size - address) if kind is Kind.HOST and base and size else nbytes
