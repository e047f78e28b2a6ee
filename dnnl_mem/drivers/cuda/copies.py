"""Copies of evenly spaced runs, and copies that leave a host registration.

Both are tried whole. Only when CUDA refuses one do we ask it where the registrations end, and cut there.
"""

from __future__ import annotations

from ctypes import byref

from dnnl_mem.drivers.base import Direction
from dnnl_mem.drivers.cuda.bindings import CU_MEMORYTYPE_UNIFIED, CUDA_MEMCPY2D, DeviceAttribute, Status
from dnnl_mem.drivers.cuda.context import CudaContext
from dnnl_mem.drivers.cuda.devices import read_attribute
from dnnl_mem.drivers.cuda.pointers import pinned_bytes
from dnnl_mem.drivers.cuda.status import error_for
from dnnl_mem.drivers.groups import Copy2d


def copy_in_pieces(context: CudaContext, status: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    """Queue a copy that CUDA has refused with `status`, or raise if no registration was the cause."""
    memcpy, end = context.cuda.cuMemcpyAsync, dst + nbytes
    if status != Status.INVALID_VALUE or _piece(context, dst, src, nbytes) == nbytes:
        raise error_for(memcpy, status)
    while dst < end:
        piece = _piece(context, dst, src, end - dst)
        context.call(memcpy, dst, src, piece, stream)
        dst, src = dst + piece, src + piece


def _piece(context: CudaContext, dst: int, src: int, nbytes: int) -> int:
    return min(pinned_bytes(context, dst, nbytes), pinned_bytes(context, src, nbytes))


class CudaCopy2d(Copy2d):
    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._max_pitch = read_attribute(context.device, DeviceAttribute.MAX_PITCH)

    def takes(self, run: int, dst_pitch: int, src_pitch: int, direction: Direction) -> bool:
        return max(dst_pitch, src_pitch) <= self._max_pitch

    def copy(
        self,
        stream: int,
        dst: int,
        dst_pitch: int,
        src: int,
        src_pitch: int,
        run: int,
        count: int,
        direction: Direction,
    ) -> None:
        memcpy = self._context.cuda.cuMemcpy2DAsync_v2
        batch = count
        while count:
            request = CUDA_MEMCPY2D(
                srcMemoryType=CU_MEMORYTYPE_UNIFIED,
                srcDevice=src,
                srcPitch=src_pitch,
                dstMemoryType=CU_MEMORYTYPE_UNIFIED,
                dstDevice=dst,
                dstPitch=dst_pitch,
                WidthInBytes=run,
                Height=batch,
            )
            if not batch:
                # The first run itself leaves the registration.
                copy_in_pieces(self._context, Status.INVALID_VALUE, stream, dst, src, run)
                batch = 1
            elif status := self._context.attempt(memcpy, byref(request), stream):
                inside = min(
                    self._inside(dst, dst_pitch, run, batch), self._inside(src, src_pitch, run, batch)
                )
                if status != Status.INVALID_VALUE or inside == batch:
                    raise error_for(memcpy, status)
                batch = inside
                continue
            dst, src = dst + batch * dst_pitch, src + batch * src_pitch
            batch = count = count - batch

    def _inside(self, address: int, pitch: int, run: int, count: int) -> int:
        """How many of the runs end within the host registration that the first starts in, if there is one."""
        return (pinned_bytes(self._context, address, (count - 1) * pitch + run) - run) // pitch + 1
