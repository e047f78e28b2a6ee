"""Copies and fills. Their memory is checked when they are queued, and host memory again when they run.

A strided or two-dimensional one counts, and can be made to fail, as a `"copy"` or a `"fill"`.
"""

from __future__ import annotations

import ctypes
import math
import threading

from dnnl_mem.drivers import host_walks
from dnnl_mem.drivers.base import Direction, Kind, Walk
from dnnl_mem.drivers.groups import Copy2d, StridedKernel
from dnnl_mem.drivers.sim.accesses import access
from dnnl_mem.drivers.sim.calls import Part, driver_call
from dnnl_mem.drivers.sim.memory import HOST_BITS
from dnnl_mem.drivers.sim.queues import MisuseError

_ON_DEVICE = (Kind.DEVICE, Kind.SHARED)
_DIRECTIONS = tuple(Direction)
_SHARED, _UNKNOWN, _UP, _DOWN = Kind.SHARED, Kind.UNKNOWN, Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
_Walk = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""A `Walk`, or for a single run a plain tuple, which is quicker to make."""


class SimStridedKernel(Part, StridedKernel):
    @driver_call("copy")
    def copy(self, stream: int, dst: int, src: int, walk: Walk) -> None:
        _check_walk(walk)
        queue_copy(self, stream, dst, src, walk, None)

    @driver_call("fill")
    def fill(self, stream: int, dst: int, pattern: bytes, walk: Walk) -> None:
        _check_walk(walk)
        if len(pattern) not in (1, 2, 4, 8, 16) or walk.run % len(pattern):
            raise MisuseError(f"a pattern of {len(pattern)} bytes cannot fill runs of {walk.run}")
        queue_fill(self, stream, dst, pattern, walk)


class SimCopy2d(Part, Copy2d):
    @driver_call("copy")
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
        if not (0 < run <= min(dst_pitch, src_pitch) and count > 0):
            raise MisuseError(
                f"{count} runs of {run} bytes do not fit pitches of {dst_pitch} and {src_pitch}"
            )
        queue_copy(self, stream, dst, src, Walk(run, (count,), (dst_pitch,), (src_pitch,)), direction)


def queue_copy(part: Part, stream: int, dst: int, src: int, walk: _Walk, direction: Direction | None) -> None:
    """Queue a copy. `direction` is `None` for a kernel, which cannot touch pageable memory."""
    queue, memory, device = part._queue(stream), part._memory, part.device
    run, shape, dst_strides, src_strides = walk
    written, read = (
        access(stream, dst, run, shape, dst_strides),
        access(stream, src, run, shape, src_strides),
    )
    dst_kind, dst_uses = memory.locate(written[0], written[1], True)
    src_kind, src_uses = memory.locate(read[0], read[1], False)
    actual = _DIRECTIONS[2 * (src_kind in _ON_DEVICE) + (dst_kind in _ON_DEVICE)]
    if direction is None:
        if _UNKNOWN in (dst_kind, src_kind):
            raise MisuseError(f"a kernel cannot copy from {src:#x} to {dst:#x}, because one is pageable")
        direction = actual
    # Shared memory may be called host memory, because an array that maps it is passed like any host array.
    either = 2 * (src_kind is _SHARED) + (dst_kind is _SHARED)
    if direction | either != actual:
        raise MisuseError(f"a {actual.name} copy was called {Direction(direction).name}")

    def action() -> None:
        # The user's host memory can vanish under queued work, which must not crash the process.
        if dst <= HOST_BITS:
            memory.locate(written[0], written[1], True)
        if src <= HOST_BITS:
            memory.locate(read[0], read[1], False)
        if shape:
            host_walks.copy(dst & HOST_BITS, src & HOST_BITS, Walk(*walk))
        else:
            ctypes.memmove(dst & HOST_BITS, src & HOST_BITS, run)

    work = queue.submit(action)
    for uses in (*dst_uses, *src_uses):
        uses.add(work)
    if direction == _UP:
        device.bytes_to_device += math.prod(shape) * run
    elif direction == _DOWN:
        device.bytes_to_host += math.prod(shape) * run
    reads, history = [read], part._history
    if history.wanted and (wanted := history.wanted.get(queue.caller or threading.get_ident())):
        reads = [(*each[:4], stream) for each in wanted]
    history.add(work, reads, (written,))


def queue_fill(part: Part, stream: int, address: int, pattern: bytes, walk: _Walk) -> None:
    queue, memory = part._queue(stream), part._memory
    written = access(stream, address, walk[0], walk[1], walk[2])
    kind, touched = memory.locate(written[0], written[1], True)
    if kind is _UNKNOWN:
        raise MisuseError(f"the bytes at {address:#x} are pageable, so the device cannot fill them")

    def action() -> None:
        if address <= HOST_BITS:
            memory.locate(written[0], written[1], True)
        host_walks.fill(address & HOST_BITS, pattern, Walk(*walk))

    work = queue.submit(action)
    for uses in touched:
        uses.add(work)
    part._history.add(work, (), (written,))


def _check_walk(walk: Walk) -> None:
    strides = list(walk.dst_strides)
    if (
        min(walk.shape, default=2) < 2
        or min(strides, default=1) < 1
        or strides != sorted(strides, reverse=True)
    ):
        raise MisuseError(f"{walk} is not in its reduced form")
