"""Queueing a walk by the best means that the driver has: its kernel, a two-dimensional copy, or run by run.

None of them writes a byte between the runs.
"""

from __future__ import annotations

import math

from dnnl_mem.drivers.base import Direction, Driver, Walk
from dnnl_mem.drivers.groups import StridedKernel
from dnnl_mem.layout import walks

UP, DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
DIRECTIONS = tuple(Direction)
"""By whether the destination is on the device, plus twice whether the source is."""

# The cost of a driver call, and of a run in a two-dimensional copy, as the bytes the link moves meanwhile.
CALL_BYTES = 128 << 10
_RUN_BYTES = 512


def kernel_of(driver: Driver, reachable: bool = True) -> StridedKernel | None:
    """The kernel, if there is one and the memory is `reachable` for it."""
    kernel = driver.strided_kernel
    return kernel if reachable and kernel is not None and kernel.is_ready() else None


def copy(
    stream: int, driver: Driver, dst: int, src: int, walk: Walk, direction: Direction, reachable: bool
) -> None:
    run, shape, dst_strides, src_strides = walk
    if not shape:
        driver.copy(stream, dst, src, run, direction)
    elif (kernel := kernel_of(driver, reachable)) is not None:
        kernel.copy(stream, dst, src, walk)
    elif (axis := _pitched_axis(driver, walk, direction)) is None or driver.copy_2d is None:
        for to, source in walks.offsets(shape, dst_strides, src_strides):
            driver.copy(stream, dst + to, src + source, run, direction)
    else:
        dst_pitch, src_pitch, count = dst_strides[axis], src_strides[axis], shape[axis]
        for to, source in walks.offsets((*shape[:axis], 1, *shape[axis + 1 :]), dst_strides, src_strides):
            driver.copy_2d.copy(stream, dst + to, dst_pitch, src + source, src_pitch, run, count, direction)


def count_calls(driver: Driver, walk: Walk, direction: Direction) -> int:
    """How many driver calls `copy` makes without a kernel."""
    axis = _pitched_axis(driver, walk, direction)
    return math.prod(walk.shape) // (1 if axis is None else walk.shape[axis])


def cost(driver: Driver, walk: Walk, direction: Direction) -> int:
    """The time that `copy` takes without a kernel, as the bytes that one plain copy would move in it."""
    return (count_calls(driver, walk, direction) - 1) * CALL_BYTES + math.prod(walk.shape) * (
        walk.run + _RUN_BYTES
    )


def _pitched_axis(driver: Driver, walk: Walk, direction: Direction) -> int | None:
    """The longest axis that the driver's two-dimensional copy takes."""
    if driver.copy_2d is None:
        return None
    axes = [
        axis
        for axis, (dst, src) in enumerate(zip(walk.dst_strides, walk.src_strides, strict=True))
        if src >= walk.run and driver.copy_2d.takes(walk.run, dst, src, direction)
    ]
    return max(axes, key=walk.shape.__getitem__, default=None)
