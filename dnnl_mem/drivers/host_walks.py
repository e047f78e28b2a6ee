"""Strided copies and fills of host memory by NumPy, for the CPU driver and the simulated device."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnl_mem.drivers.base import Walk

_Array = NDArray[Any]

# The address space from 1 on. NumPy treats a buffer at address 0 as missing.
MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(1))
# Where the bounds of the two sides overlap, NumPy copies the source first.
_TEMPORARY_BYTES = 512 << 10
_LARGEST_ITEM = 1 << 20
_LONGEST_PATTERN = 8 << 10


def copy(dst: int, src: int, walk: Walk) -> None:
    run, shape, dst_strides, src_strides = walk
    if run > _LARGEST_ITEM:
        run, shape, dst_strides, src_strides = 1, (*shape, run), (*dst_strides, 1), (*src_strides, 1)
    item = _item(run)
    _assign(
        np.ndarray(shape, item, MEMORY, dst - 1, dst_strides),
        np.ndarray(shape, item, MEMORY, src - 1, src_strides),
    )


def fill(dst: int, pattern: bytes, walk: Walk) -> None:
    for offset, shape, strides, value in _fill_steps(pattern, walk):
        np.ndarray(shape, value.dtype, MEMORY, dst + offset - 1, strides)[...] = value


@lru_cache(256)
def _fill_steps(pattern: bytes, walk: Walk) -> list[tuple[int, tuple[int, ...], tuple[int, ...], _Array]]:
    """NumPy copies a long item faster than it repeats a short one. The rest of each run is a second step."""
    width = min(walk.run, _LONGEST_PATTERN)
    count, rest = divmod(walk.run, width)
    repeated = pattern * (width // len(pattern))
    steps = [(0, (*walk.shape, count), (*walk.dst_strides, width), np.frombuffer(repeated, _item(width)))]
    if rest:
        last = np.frombuffer(repeated, _item(rest), 1)
        steps.append((count * width, (*walk.shape, 1), (*walk.dst_strides, rest), last))
    return steps


@lru_cache(64)
def _item(nbytes: int) -> np.dtype[Any]:
    return np.dtype(f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}")


def _assign(dst: _Array, src: _Array) -> None:
    if dst.nbytes <= _TEMPORARY_BYTES or dst.size == 1 or not np.may_share_memory(dst, src):
        dst[...] = src
    elif len(dst) == 1:
        _assign(dst[0], src[0])
    else:
        half = len(dst) // 2
        _assign(dst[:half], src[:half])
        _assign(dst[half:], src[half:])


def copy_rows(dst: int, dst_table: int, src: int, src_table: int, count: int, nbytes: int) -> None:
    """Do what `RowKernel.copy` describes."""
    if nbytes > _TEMPORARY_BYTES // 16:
        for to, source in zip(
            _offsets(dst_table, count, nbytes).tolist(),
            _offsets(src_table, count, nbytes).tolist(),
            strict=True,
        ):
            ctypes.memmove(dst + to, src + source, nbytes)
        return
    (written, to), (read, source) = _runs(dst, dst_table, count, nbytes), _runs(src, src_table, count, nbytes)
    step = _TEMPORARY_BYTES // nbytes
    for part in (slice(first, first + step) for first in range(0, count, step)):
        written[part if to is None else to[part]] = read[part if source is None else source[part]]


def _offsets(table: int, count: int, nbytes: int) -> _Array:
    return np.ndarray(count, np.int64, MEMORY, table - 1) if table else np.arange(count) * nbytes


def _runs(address: int, table: int, count: int, nbytes: int) -> tuple[_Array, _Array | None]:
    """An array of runs and the table's indices into it. With a table, a run starts at every byte."""
    if not table:
        return np.ndarray(count, _item(nbytes), MEMORY, address - 1), None
    offsets = _offsets(table, count, nbytes)
    low, high = int(offsets.min()), int(offsets.max())
    return np.ndarray(high - low + 1, _item(nbytes), MEMORY, address + low - 1, (1,)), offsets - low
