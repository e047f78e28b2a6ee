"""Reading strided elements of a file into strided host memory, in few calls.

The file leads a walk, so its strides are the `dst_strides`: positive and descending. A *piece* is the runs
that no wide gap parts, and is read through its gaps. Long runs go straight to their places, in vectored
reads that drop the gaps in a sink. Short ones are read with their gaps into scratch memory, and gathered.
"""

from __future__ import annotations

import itertools
import math
import os
from functools import lru_cache

import numpy as np

from dnnl_mem.checkpoint.reader import Reader
from dnnl_mem.drivers.base import Walk
from dnnl_mem.layout import host, walks
from dnnl_mem.layout.geometry import offsets, opaque, reach
from dnnl_mem.layout.host import Array

# Reading through a gap of this size takes about as long as another call and its hand-over of the GIL.
_WIDE_GAP = 128 << 10
_LONG_RUN = 1 << 10
# A run and the gap after it take a vector each.
_RUNS_IN_A_CALL = os.sysconf("SC_IOV_MAX") // 2


def read(reader: Reader, offset: int, address: int, walk: Walk, scratch: int, room: int) -> None:
    """Read the walk that starts at `offset` and `address`. `scratch` has `room` bytes, at least a sector."""
    outer, piece = _split(walk)
    for skipped, shift in walks.offsets(outer.shape, outer.dst_strides, outer.src_strides):
        if not piece.shape:
            reader.read_to(address + shift, offset + skipped, piece.run)
        elif needs_scratch(piece):
            _read_and_gather(reader, offset + skipped, address + shift, piece, scratch, room)
        else:
            _scatter(reader, offset + skipped, address + shift, piece)


def needs_scratch(walk: Walk) -> bool:
    return bool(walk.shape) and walk.run < _LONG_RUN


def cost(walk: Walk) -> int:
    """The time that `read` takes, as the bytes that one plain read would move in it."""
    outer, _ = _split(walk)
    return math.prod(outer.shape) * (outer.run + _WIDE_GAP) - _WIDE_GAP


def gather(source: int, address: int, walk: Walk) -> None:
    """Copy a walk whose bytes of the file are in memory, at `source`."""
    run, shape, file_strides, strides = walk
    item = opaque(run)
    stored = host.elements_at(source, item, shape, file_strides)
    np.copyto(host.elements_at(address, item, shape, strides), stored)


def _split(walk: Walk) -> tuple[Walk, Walk]:
    """Split a walk into one over whole pieces, and one over the runs within a piece."""
    run, shape, file_strides, strides = walk
    axis, spanned = len(shape), run
    while axis and file_strides[axis - 1] - spanned < _WIDE_GAP:
        axis -= 1
        spanned += (shape[axis] - 1) * file_strides[axis]
    return (
        Walk(spanned, shape[:axis], file_strides[:axis], strides[:axis]),
        Walk(run, shape[axis:], file_strides[axis:], strides[axis:]),
    )


def _read_and_gather(reader: Reader, offset: int, address: int, piece: Walk, scratch: int, room: int) -> None:
    run, shape, file_strides, strides = piece
    stored = host.array_at(offset, opaque(run), shape, file_strides)
    target = host.elements_at(address, opaque(run), shape, strides)
    for key in walks.boxes(shape, file_strides, run, room):
        part = target[key]
        steps = file_strides[-part.ndim :]
        reader.read_to(scratch, host.address_of(stored[key]), reach(part.shape, steps, run)[1])
        np.copyto(part, host.elements_at(scratch, part.dtype, part.shape, steps))


def _scatter(reader: Reader, offset: int, address: int, piece: Walk) -> None:
    template, bounds, widest = _vectors(piece)
    sink = np.empty(widest, np.uint8)
    vectors = (template + np.array([address, 0, host.address_of(sink), 0])).reshape(-1, 2)
    for call, (start, end) in enumerate(itertools.pairwise(bounds)):
        first = 2 * _RUNS_IN_A_CALL * call
        reader.scatter(vectors[first : first + 2 * _RUNS_IN_A_CALL], offset + start, end - start)


@lru_cache(8)
def _vectors(piece: Walk) -> tuple[Array, list[int], int]:
    """Return the vectors, the offsets at which the calls begin and end, and the size of the widest gap.

    Each row is two vectors: a run's offset in memory and its size, then 0 and the size of the gap after it.
    """
    starts = offsets(piece.shape, piece.dst_strides)
    template = np.zeros((len(starts), 4), np.int64)
    template[:, 0], template[:, 1] = offsets(piece.shape, piece.src_strides), piece.run
    template[:-1, 3] = np.diff(starts) - piece.run
    bounds = [*starts[::_RUNS_IN_A_CALL].tolist(), int(starts[-1]) + piece.run]
    return template, bounds, int(template[:, 3].max())
