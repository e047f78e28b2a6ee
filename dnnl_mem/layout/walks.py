"""Reducing a strided copy to its fewest axes and longest runs, and cutting one into parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dnnl_mem.drivers.base import Walk
from dnnl_mem.layout.geometry import Shape

Key = tuple[Any, ...]


@lru_cache(1024)
def plan(shape: Shape, itemsize: int, dst_strides: Shape, src_strides: Shape) -> tuple[Walk, int, int]:
    """The walk that copies these elements, and how far it starts from element 0 on each side."""
    axes, dst_shift, src_shift = [], 0, 0
    for extent, dst, src in zip(shape, dst_strides, src_strides, strict=True):
        if extent > 1:
            if dst < 0:
                dst_shift, src_shift = dst_shift + (extent - 1) * dst, src_shift + (extent - 1) * src
                dst, src = -dst, -src
            axes.append((dst, src, extent))
    # The bytes of an element are one more axis, and whatever merges into it is the run.
    merged = [(1, 1, itemsize)]
    for dst, src, extent in sorted(axes):
        inner_dst, inner_src, inner = merged[-1]
        if (dst, src) == (inner * inner_dst, inner * inner_src):
            merged[-1] = (inner_dst, inner_src, inner * extent)
        else:
            merged.append((dst, src, extent))
    dsts, srcs, extents = zip(*reversed(merged), strict=True)
    return Walk(extents[-1], extents[:-1], dsts[:-1], srcs[:-1]), dst_shift, src_shift


def offsets(shape: Shape, dst_strides: Shape, src_strides: Shape) -> Iterator[tuple[int, int]]:
    """The offset of each index on the two sides, one at a time."""
    if not shape:
        yield 0, 0
        return
    for dst, src in offsets(shape[:-1], dst_strides[:-1], src_strides[:-1]):
        for index in range(shape[-1]):
            yield dst + index * dst_strides[-1], src + index * src_strides[-1]


def boxes(shape: Shape, strides: Shape, itemsize: int, limit: int) -> Iterator[Key]:
    """Index keys that cut the elements, in C order, into parts that each span at most `limit` bytes.

    A part has at least one element. The strides must not be negative.
    """
    inner = itemsize
    for axis in reversed(range(len(shape))):
        whole = inner + (shape[axis] - 1) * strides[axis]
        if whole > limit and shape[axis] > 1:
            step = 1 + max(0, limit - inner) // (strides[axis] or limit)
            for outer in itertools.product(*map(range, shape[:axis])):
                for first in range(0, shape[axis], step):
                    yield (*outer, slice(first, first + step), ...)
            return
        inner = whole
    yield (...,)
