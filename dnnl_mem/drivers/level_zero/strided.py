"""The optional groups that move many runs at once: our two kernels, and the driver's region copy."""

from __future__ import annotations

from collections.abc import Callable

from dnnl_mem.drivers.base import Direction, Walk
from dnnl_mem.drivers.groups import Copy2d, Kernel, RowKernel, StridedKernel
from dnnl_mem.drivers.level_zero import boundaries, launches
from dnnl_mem.drivers.level_zero.copies import FROM_HOST, TO_HOST, Copies
from dnnl_mem.drivers.level_zero.lists import CommandList

# A copy engine takes no more, and before release 26.18 Intel's driver then aborts the process.
_LARGEST_PITCH = 256 << 10
# Intel's driver multiplies pitch by height in 32 bits.
_LARGEST_AREA = 1 << 30
# On a compute engine the group size must divide the height, so a prime height would get groups of one row.
_HEIGHT_MULTIPLE = 256


class _SpirvKernel(Kernel):
    def __init__(self, build: Callable[[], bool], launch: Callable[[int, launches.Launch], None]) -> None:
        self._build = build
        self._launch = launch

    def is_ready(self) -> bool:
        return self._build()


class SpirvStridedKernel(_SpirvKernel, StridedKernel):
    def copy(self, stream: int, dst: int, src: int, walk: Walk) -> None:
        for launch in launches.copy(dst, src, walk):
            self._launch(stream, launch)

    def fill(self, stream: int, dst: int, pattern: bytes, walk: Walk) -> None:
        for launch in launches.fill(dst, pattern, walk):
            self._launch(stream, launch)


class SpirvRowKernel(_SpirvKernel, RowKernel):
    def copy(
        self,
        stream: int,
        dst: int,
        dst_table: int,
        src: int,
        src_table: int,
        count: int,
        nbytes: int,
        unit: int,
    ) -> None:
        self._launch(stream, launches.rows(dst, dst_table, src, src_table, count, nbytes, unit))


class RegionCopy(Copy2d):
    """`zeCommandListAppendMemoryCopyRegion`, in as many calls as its limits need; beyond them, run by run."""

    def __init__(self, run: Callable[..., None], copies: Copies, offset: Callable[[int], int]) -> None:
        self._run = run
        self._copies = copies
        self._offset = offset

    def takes(self, run: int, dst_pitch: int, src_pitch: int, direction: Direction) -> bool:
        # Before release 26.01, Intel's driver pins only width times height bytes of the user's host memory.
        gaps_on_host = (direction in TO_HOST and dst_pitch > run) or (
            direction in FROM_HOST and src_pitch > run
        )
        return not gaps_on_host and max(dst_pitch, src_pitch) <= _LARGEST_PITCH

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
        tallest = _LARGEST_AREA // max(dst_pitch, src_pitch)
        while count:
            height = min(count, tallest)
            if height > _HEIGHT_MULTIPLE:
                height -= height % _HEIGHT_MULTIPLE
            end = max(self._offset(dst) + height * dst_pitch, self._offset(src) + height * src_pitch)
            # The driver cuts a region's offset in its allocation to 32 bits, and then copies other bytes.
            if height > 1 and end <= boundaries.MAX_OFFSET:
                self._run(stream, CommandList.copy_region, dst, dst_pitch, src, src_pitch, run, height)
            else:
                for row in range(height):
                    ends = dst + row * dst_pitch, src + row * src_pitch
                    self._run(stream, self._copies.copy, *ends, run, direction)
            dst, src, count = dst + height * dst_pitch, src + height * src_pitch, count - height
