"""Launching the kernels of `rows.cuh` and `strided.cuh`. `blocks` counts thread blocks."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import lru_cache

from dnnl_mem.drivers.base import Walk
from dnnl_mem.drivers.cuda.kernels.module import Module
from dnnl_mem.drivers.cuda.kernels.tiling import THREADS, Plan, plan_copy, plan_fill
from dnnl_mem.drivers.groups import Kernel, RowKernel, StridedKernel

# This is small because a thread block's set-up serves all the tiles that it takes.
_THREAD_BLOCKS_PER_MULTIPROCESSOR = 4
_MAX_ROW_THREAD_BLOCKS = 65535
_UNITS_PER_TILE = 1024
_ROW_START_BYTES = 16

_row_job = struct.Struct("=9Q2I").pack
_copy_head = struct.Struct("=2Q").pack
_fill_head = struct.Struct("=Q16s").pack


class _CudaKernel(Kernel):
    def __init__(self, module: Module) -> None:
        self._module = module

    def is_ready(self) -> bool:
        return self._module.is_ready()


class CudaRowKernel(_CudaKernel, RowKernel):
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
        tile_bytes = _UNITS_PER_TILE * unit
        tile_rows = min(tile_bytes // nbytes, THREADS) or 1
        stretches = -(-nbytes // tile_bytes)
        tiles = -(-count // tile_rows) * stretches
        job = _row_job(
            dst, dst_table, src, src_table, count, nbytes, tile_bytes, stretches, tiles, tile_rows, unit
        )
        blocks = min(tiles, _MAX_ROW_THREAD_BLOCKS)
        self._module.launch(b"copy_rows", blocks, THREADS, tile_rows * _ROW_START_BYTES, stream, job)


class CudaStridedKernel(_CudaKernel, StridedKernel):
    def __init__(self, module: Module, multiprocessors: int) -> None:
        super().__init__(module)
        self._max_blocks = _THREAD_BLOCKS_PER_MULTIPROCESSOR * multiprocessors

    def copy(self, stream: int, dst: int, src: int, walk: Walk) -> None:
        kernel, blocks, shared_bytes, fields = _launch_of(
            plan_copy, walk, dst % 16, src % 16, self._max_blocks
        )
        self._module.launch(kernel, blocks, THREADS, shared_bytes, stream, _copy_head(dst, src) + fields)

    def fill(self, stream: int, dst: int, pattern: bytes, walk: Walk) -> None:
        kernel, blocks, shared_bytes, fields = _launch_of(
            plan_fill, walk, dst % 16, len(pattern), self._max_blocks
        )
        head = _fill_head(dst, pattern * (16 // len(pattern)))
        self._module.launch(kernel, blocks, THREADS, shared_bytes, stream, head + fields)


@lru_cache(2048)
def _launch_of(
    plan: Callable[[Walk, int, int], Plan], walk: Walk, first: int, second: int, max_blocks: int
) -> tuple[bytes, int, int, bytes]:
    kernel, tiles, shared_bytes, fields = plan(walk, first, second)
    # No thread block may have more tiles than threads.
    blocks = tiles if tiles <= max_blocks else max(max_blocks, -(-tiles // THREADS))
    return kernel, blocks, shared_bytes, fields
