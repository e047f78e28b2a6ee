"""Launching the kernels of `strided.cuh`."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import lru_cache

from dnnl_mem.drivers.base import Walk
from dnnl_mem.drivers.cuda.kernels.module import Module
from dnnl_mem.drivers.cuda.kernels.tiling import THREADS, Plan, plan_copy, plan_fill
from dnnl_mem.drivers.groups import StridedKernel

# Few, because a block's set-up serves all the tiles that it takes.
_BLOCKS_PER_MULTIPROCESSOR = 4

_copy_head = struct.Struct("=2Q").pack
_fill_head = struct.Struct("=Q16s").pack


class CudaStridedKernel(StridedKernel):
    def __init__(self, module: Module, multiprocessors: int) -> None:
        self._module = module
        self._max_blocks = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors

    def is_ready(self) -> bool:
        return self._module.is_ready()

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
    return (
        kernel,
        tiles if tiles <= max_blocks else max(max_blocks, -(-tiles // THREADS)),
        shared_bytes,
        fields,
    )
