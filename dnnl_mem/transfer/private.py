"""The commonest copies by the shortest way: between two views, or a view and a small array of its type.

A small copy takes as long to pass through the router as to reach the device. So each function here does what
the router would, and returns `False`, with nothing done, if the copy is not of that plain kind. Memory is
*private* if no other queue and no framework has had it; the gate then has only that to check.
"""

from __future__ import annotations

from dnnl_mem.drivers.base import Driver, Walk
from dnnl_mem.layout import host, walks
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.address_map import heap_at
from dnnl_mem.runtime import access
from dnnl_mem.runtime.ordering import loans_in_use
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer import router as routes
from dnnl_mem.transfer.ends import host_array
from dnnl_mem.transfer.router import Router
from dnnl_mem.transfer.staging import Staging
from dnnl_mem.transfer.strided import DIRECTIONS, DOWN, UP


def copy(queue: Queue, dst: Region, src: Region) -> bool:
    to, source, driver = dst.lease, src.lease, queue.context.driver
    if dst.dtype is not src.dtype or dst.shape != src.shape or to is source or not to.block.reusable_for:
        return False
    if dst.read_only or not (dst.dense and dst.nbytes):
        return False
    if src.dense:
        direction = DIRECTIONS[to.origin.on_device + 2 * source.origin.on_device]
        return access.submit_if_private(
            queue, (to, source), driver.copy, dst.address, src.address, dst.nbytes, direction
        )
    plan = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, src.strides)
    return access.submit_if_private(queue, (to, source), _by_kernel, driver, dst.address, src.address, plan)


def move(queue: Queue, router: Router, region: Region, array: Array, up: bool) -> bool:
    """Memory that is not private at least skips the search for a route."""
    lease, dtype, flags, address = region.lease, region.dtype, array.flags, host.address_of(array)
    if array.dtype is not dtype or array.shape != region.shape or dtype.names is not None:
        return False
    if not (region.dense and flags.c_contiguous and 0 < region.nbytes <= routes.STAGED_BYTES):
        return False
    if region.read_only if up else not flags.writeable:
        return False
    if lease.origin.host_accessible or lease.origin.context is not queue.context:
        return False
    if lease.block.reusable_for and not loans_in_use and heap_at(address) is None:
        work = _upload if up else _download
        if access.submit_if_private(queue, (lease,), work, queue, router.staging, region, address):
            return True
    access.check(region, up, "copy into" if up else "copy from")
    return router.move_staged(queue, region, host_array(array), up, None)


def _by_kernel(stream: int, driver: Driver, dst: int, src: int, plan: tuple[Walk, int, int]) -> bool:
    walk, dst_shift, src_shift = plan
    if (kernel := driver.strided_kernel) is None or not (walk.shape and kernel.is_ready()):
        return False
    kernel.copy(stream, dst + dst_shift, src + src_shift, walk)
    return True


def _upload(stream: int, queue: Queue, staging: Staging, dst: Region, address: int) -> bool:
    if (staged := staging.take(nbytes := dst.nbytes)) is not None:
        host.move(image := staged.block.address, address, nbytes)
        access.keeping(
            queue, staged, nbytes, queue.context.driver.copy, stream, dst.address, image, nbytes, UP
        )
    return staged is not None


def _download(stream: int, queue: Queue, staging: Staging, src: Region, address: int) -> bool:
    if (staged := staging.take(src.nbytes)) is not None:
        try:
            queue.context.driver.copy(stream, staged.block.address, src.address, src.nbytes, DOWN)
            queue.wait()
        except BaseException:
            access.leave_on(queue, (src,), staged)
            raise
        host.move(address, staged.block.address, src.nbytes)
    return staged is not None
