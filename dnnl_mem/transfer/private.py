"""The commonest copies by the shortest way: between views, or a view and a small array, of private memory.

Each function does just what the router would, and returns `False`, with nothing done, if the copy is not of
that plain kind. A small copy takes as long to pass through the router as to reach the device.
"""

from __future__ import annotations

from dnnl_mem._os import move_keeping_gil
from dnnl_mem.drivers.base import Direction, Driver
from dnnl_mem.layout import host, walks
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.address_map import heap_at
from dnnl_mem.runtime import access
from dnnl_mem.runtime.ordering import loans_in_use
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer.staging import Staging

_UP, _DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
_DIRECTIONS = tuple(Direction)
# Above this, the time is the bytes'.
_SMALL_BYTES = 64 << 10


def copy(queue: Queue, dst: Region, src: Region) -> bool:
    to, source, driver = dst.lease, src.lease, queue.context.driver
    if dst.dtype is not src.dtype or dst.shape != src.shape or to is source:
        return False
    if dst.read_only or not (dst.dense and dst.nbytes):
        return False
    if src.dense:
        direction = _DIRECTIONS[to.origin.on_device + 2 * source.origin.on_device]
        return access.submit_if_private(
            queue, (to, source), driver.copy, dst.address, src.address, dst.nbytes, direction
        )
    return access.submit_if_private(queue, (to, source), _by_kernel, driver, dst, src)


def move(queue: Queue, staging: Staging, region: Region, array: Array, up: bool) -> bool:
    dtype, flags, address = region.dtype, array.flags, host.address_of(array)
    if array.dtype is not dtype or array.shape != region.shape or dtype.names is not None:
        return False
    if not (region.dense and flags.c_contiguous and 0 < region.nbytes <= _SMALL_BYTES):
        return False
    if region.read_only if up else not flags.writeable:
        return False
    if region.lease.origin.host_accessible or loans_in_use or heap_at(address) is not None:
        return False
    work = _upload if up else _download
    return access.submit_if_private(queue, (region.lease,), work, queue, staging, region, address)


def _by_kernel(stream: int, driver: Driver, dst: Region, src: Region) -> bool:
    walk, dst_shift, src_shift = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, src.strides)
    if (kernel := driver.strided_kernel) is None or not (walk.shape and kernel.is_ready()):
        return False
    kernel.copy(stream, dst.address + dst_shift, src.address + src_shift, walk)
    return True


def _upload(stream: int, queue: Queue, staging: Staging, dst: Region, address: int) -> bool:
    if (staged := staging.take(nbytes := dst.nbytes)) is not None:
        move_keeping_gil(image := staged.block.address, address, nbytes)
        access.keeping(
            queue, staged, nbytes, queue.context.driver.copy, stream, dst.address, image, nbytes, _UP
        )
    return staged is not None


def _download(stream: int, queue: Queue, staging: Staging, src: Region, address: int) -> bool:
    if (staged := staging.take(src.nbytes)) is not None:
        try:
            queue.context.driver.copy(stream, staged.block.address, src.address, src.nbytes, _DOWN)
            queue.wait()
        except BaseException:
            access.leave_on(queue, (src,), staged)
            raise
        move_keeping_gil(address, staged.block.address, src.nbytes)
    return staged is not None
