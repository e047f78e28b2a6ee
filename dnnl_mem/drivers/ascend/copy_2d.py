"""Copies of evenly spaced runs, by `aclrtMemcpy2dAsync`.

- The symbol exists on runtimes, drivers and chips that refuse some directions or all. So a direction is used
  only after a trial on a private stream has given the right bytes. Each direction is tried once.
- It has no rule on alignment, unlike `aclrtMemcpyAsync`, so it also queues unaligned contiguous copies.
- Only pinned host memory is queued. For pageable memory we wait, and call `aclrtMemcpy2d`.
- The runtime has no two-dimensional path for managed memory. For that we wait, and the host moves the runs.
- Between PCIe peers it queues a task with an empty descriptor, and no call tells how two devices are joined.
  So it never gets another device's memory. For that we wait too, and the runs go by way of the host.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnl_mem.drivers.ascend import bindings
from dnnl_mem.drivers.ascend.bindings import Status
from dnnl_mem.drivers.ascend.memory import Memory
from dnnl_mem.drivers.ascend.options import Options
from dnnl_mem.drivers.ascend.runtime import AscendContext, expecting_refusals, passes
from dnnl_mem.drivers.ascend.waiting import Waiter
from dnnl_mem.drivers.base import Direction, Kind
from dnnl_mem.drivers.groups import Copy2d
from dnnl_mem.drivers.host_walks import MEMORY
from dnnl_mem.errors import DeviceLostError, Error, OutOfMemoryError

UP, DOWN, ACROSS = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST, Direction.DEVICE_TO_DEVICE
COPY_KINDS = {
    UP: bindings.MEMCPY_HOST_TO_DEVICE,
    DOWN: bindings.MEMCPY_DEVICE_TO_HOST,
    ACROSS: bindings.MEMCPY_DEVICE_TO_DEVICE,
}
BUFFER_BYTES = 4 << 20

_MAX_WIDTH = 5_000_000
_MAX_HEIGHT = 5 << 20
_TRIAL_BYTES = 64


class Rectangle(NamedTuple):
    """`height` runs of `width` bytes. The fields are the runtime's arguments, in its order."""

    dst: int
    dst_pitch: int
    src: int
    src_pitch: int
    width: int
    height: int

    def tiles(self, max_width: int = _MAX_WIDTH, max_height: int = _MAX_HEIGHT) -> Iterator[Rectangle]:
        dst, dst_pitch, src, src_pitch, width, height = self
        for row in range(0, height, max_height):
            for column in range(0, width, max_width):
                to, source = dst + row * dst_pitch + column, src + row * src_pitch + column
                size = min(max_width, width - column), min(max_height, height - row)
                yield Rectangle(to, dst_pitch, source, src_pitch, *size)

    def host_range(self, direction: Direction) -> tuple[int, int]:
        """The address and size of the host side, gaps included."""
        address, pitch = (self.src, self.src_pitch) if direction is UP else (self.dst, self.dst_pitch)
        return address, (self.height - 1) * pitch + self.width


class AscendCopy2d(Copy2d):
    """The two-dimensional copies of one context, in those of `directions` that pass their trial."""

    def __init__(
        self, context: AscendContext, memory: Memory, waiter: Waiter, directions: Iterable[Direction]
    ) -> None:
        self._context = context
        self._memory = memory
        self._waiter = waiter
        # `None` until the trial has run.
        self._verdicts: dict[Direction, bool | None] = dict.fromkeys(directions)

    def works(self) -> bool:
        """Run the trials, and return whether any direction has passed or is still untried."""
        self._run_trials()
        return any(verdict is not False for verdict in self._verdicts.values())

    def takes(self, run: int, dst_pitch: int, src_pitch: int, direction: Direction) -> bool:
        if self._verdicts.get(direction, False) is None:
            self._run_trials()
        return bool(self._verdicts.get(direction))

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
        rectangle = Rectangle(dst, dst_pitch, src, src_pitch, run, count)
        dst_managed, src_managed = self._memory.is_managed(dst), self._memory.is_managed(src)
        elsewhere = self._memory.other_devices(dst, src, direction)
        if dst_managed or src_managed or (elsewhere and direction is ACROSS):
            self._waiter.wait_for_stream(stream, None)
            self._copy_through_buffer(
                rectangle, dst_managed or direction is DOWN, src_managed or direction is UP
            )
            return
        queueable = not elsewhere and (
            direction is ACROSS or self._memory.is_pinned(*rectangle.host_range(direction))
        )
        for tile in rectangle.tiles():
            if not (queueable and self._queue(stream, tile, direction)):
                self._waiter.wait_for_stream(stream, None)
                self._copy_now(tile, direction)

    def copy_contiguous(self, stream: int, dst: int, src: int, nbytes: int, direction: Direction) -> bool:
        """Copy contiguous bytes at any alignment; or return false, having done nothing."""
        if not self.takes(nbytes, nbytes, nbytes, direction) or any(map(self._memory.is_managed, (dst, src))):
            return False
        count, rest = divmod(nbytes, _MAX_WIDTH)
        if count:
            self.copy(stream, dst, _MAX_WIDTH, src, _MAX_WIDTH, _MAX_WIDTH, count, direction)
        if rest:
            self.copy(stream, dst + nbytes - rest, rest, src + nbytes - rest, rest, rest, 1, direction)
        return True

    def _queue(self, stream: int, tile: Rectangle, direction: Direction) -> bool:
        status = self._context.status("aclrtMemcpy2dAsync", *tile, COPY_KINDS[direction], stream)
        # Before CANN 9.0 this call, unlike the others, refuses the default stream.
        if status == Status.RT_PARAM_INVALID and not stream and direction is not ACROSS:
            return False
        if status:
            raise self._context.error("aclrtMemcpy2dAsync", status)
        return True

    def _copy_now(self, tile: Rectangle, direction: Direction) -> None:
        self._context.call("aclrtMemcpy2d", *tile, COPY_KINDS[direction])

    def _copy_through_buffer(self, rectangle: Rectangle, host_writes: bool, host_reads: bool) -> None:
        """Copy at once through a packed buffer. The flags say which sides the host can touch itself."""
        for tile in rectangle.tiles(BUFFER_BYTES, max(1, BUFFER_BYTES // rectangle.width)):
            packed = np.empty((tile.height, tile.width), np.uint8)
            if host_reads:
                packed[...] = _runs(tile.src, tile.src_pitch, tile)
            else:
                self._copy_now(tile._replace(dst=packed.ctypes.data, dst_pitch=tile.width), DOWN)
            if host_writes:
                _runs(tile.dst, tile.dst_pitch, tile)[...] = packed
            else:
                self._copy_now(tile._replace(src=packed.ctypes.data, src_pitch=tile.width), UP)

    def _run_trials(self) -> None:
        """Try each untried direction. If no memory or stream can be had, they all stay untried."""
        context, memory = self._context, self._memory
        with expecting_refusals(), contextlib.ExitStack() as undo:
            try:
                host = memory.allocate(Kind.HOST, _TRIAL_BYTES, Options())
                undo.callback(memory.free, host)
                device = memory.allocate(Kind.DEVICE, 2 * _TRIAL_BYTES, Options())
                undo.callback(memory.free, device)
                stream = context.create("aclrtCreateStream")
            except DeviceLostError:
                raise
            except Error:
                return
            undo.callback(context.release, "aclrtDestroyStream", stream)
            undo.callback(context.attempt, "aclrtSynchronizeStream", stream)
            sides = {UP: (device, host), DOWN: (host, device), ACROSS: (device, device + _TRIAL_BYTES)}
            for direction in [direction for direction, verdict in self._verdicts.items() if verdict is None]:
                with contextlib.suppress(OutOfMemoryError):
                    trial = partial(self._is_exact, stream, *sides[direction], direction)
                    self._verdicts[direction] = passes(trial)

    def _is_exact(self, stream: int, dst: int, src: int, direction: Direction) -> bool:
        """Whether each call that we use in this direction copies unaligned runs and leaves the gaps."""
        tile = Rectangle(dst + 1, 7, src + 2, 5, 3, 4)
        source, blank = np.arange(_TRIAL_BYTES, dtype=np.uint8), np.full(_TRIAL_BYTES, 0xFF, np.uint8)
        expected, result = blank.copy(), blank.copy()
        _runs(expected.ctypes.data + 1, 7, tile)[...] = _runs(source.ctypes.data + 2, 5, tile)
        self._move(src, source.ctypes.data, UP, direction is not UP)
        for queued in (True,) if direction is ACROSS else (True, False):
            self._move(dst, blank.ctypes.data, UP, direction is not DOWN)
            if queued:
                self._queue(stream, tile, direction)
                self._context.call("aclrtSynchronizeStream", stream)
            else:
                self._copy_now(tile, direction)
            self._move(result.ctypes.data, dst, DOWN, direction is not DOWN)
            if not np.array_equal(result, expected):
                return False
        return True

    def _move(self, dst: int, src: int, direction: Direction, on_device: bool) -> None:
        """Write or read one of the trial's buffers."""
        if on_device:
            self._context.call("aclrtMemcpy", dst, _TRIAL_BYTES, src, _TRIAL_BYTES, COPY_KINDS[direction])
        else:
            ctypes.memmove(dst, src, _TRIAL_BYTES)


def _runs(address: int, pitch: int, tile: Rectangle) -> NDArray[np.uint8]:
    """One side of a tile, in memory that the host can touch."""
    return np.ndarray((tile.height, tile.width), np.uint8, MEMORY, address - 1, (pitch, 1))
