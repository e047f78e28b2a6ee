"""Queueing copies of listed rows. Host work and tables grow with the rows, never with the runs in them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from dnnl_mem.drivers.base import Direction, Driver
from dnnl_mem.layout import host, walks
from dnnl_mem.layout.geometry import Shape, offsets
from dnnl_mem.layout.indices import Rows, last_places
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import access
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer import strided
from dnnl_mem.transfer.staging import Staging

# Up to this many copies cost less than a launch and its table.
_FEW_RUNS = 3
# A table this short is quicker than a launch for each row, or for each run of a row.
_SHORT_TABLE = 1 << 14
_WIDEST_UNIT = 16


class Table(NamedTuple):
    """Where the elements of one side lie. With `rows`, they index its first axis."""

    address: int
    strides: Shape
    rows: Rows | None

    @classmethod
    def of(cls, region: Region) -> Table:
        return cls(region.address, region.strides, region.rows)


class _Runs(NamedTuple):
    """Runs at `offsets` from `address`, or end to end if that is `None`."""

    address: int
    offsets: Rows | None

    def listed(self, count: int, run: int) -> Rows:
        return np.arange(count, dtype=np.int64) * run if self.offsets is None else self.offsets


def copy(
    stream: int,
    queue: Queue,
    staging: Staging,
    dst: Table,
    src: Table,
    like: Region,
    direction: Direction,
    reachable: bool,
) -> None:
    """Queue the copy of as many elements as `like` has. `reachable` says that a kernel could touch them."""
    shape, itemsize = like.shape, like.dtype.itemsize
    driver, count = queue.context.driver, shape[0]
    if dst.rows is not None and (last := last_places(dst.rows)) is not None:
        # A kernel writes its rows in no order, so it gets only the copy of each that wins.
        dst = dst._replace(rows=dst.rows[last])
        src, count = src._replace(rows=last if src.rows is None else src.rows[last]), len(last)
    walk, dst_shift, src_shift = walks.plan(shape[1:], itemsize, dst.strides[1:], src.strides[1:])
    run, per_row = walk.run, math.prod(walk.shape)
    to, source = _first_runs(dst, dst_shift, count, run), _first_runs(src, src_shift, count, run)
    kernel = driver.row_kernel if reachable and count * per_row > _FEW_RUNS else None
    kernel = kernel if kernel is not None and kernel.is_ready() else None
    shifts: Iterable[tuple[int, int]] = [(0, 0)]
    if walk.shape:
        if kernel is not None and count * per_row <= _SHORT_TABLE:
            to = _Runs(to.address, offsets(walk.shape, walk.dst_strides, to.listed(count, run)))
            source = _Runs(source.address, offsets(walk.shape, walk.src_strides, source.listed(count, run)))
            count *= per_row
        elif kernel is not None and per_row < count:
            shifts = walks.offsets(walk.shape, walk.dst_strides, walk.src_strides)
        else:
            for at, origin in zip(
                to.listed(count, run).tolist(), source.listed(count, run).tolist(), strict=True
            ):
                strided.copy(
                    stream, driver, to.address + at, source.address + origin, walk, direction, reachable
                )
            return
    tables = [side.offsets for side in (to, source) if side.offsets is not None]
    lease = staging.take(8 * count * len(tables)) if kernel is not None else None
    if lease is None or kernel is None:
        for dst_shift, src_shift in shifts:
            _copy_merged(stream, driver, to, dst_shift, source, src_shift, count, run, direction)
        return
    for number, table in enumerate(tables):
        ctypes.memmove(lease.block.address + 8 * count * number, host.address_of(table), 8 * count)
    dst_table = 0 if to.offsets is None else lease.block.address
    src_table = 0 if source.offsets is None else lease.block.address + 8 * count * (len(tables) - 1)
    steps = (dst.strides[0], src.strides[0], *walk.dst_strides, *walk.src_strides)
    bits = reduce(or_, steps, to.address | source.address | run | _WIDEST_UNIT)

    def launch() -> None:
        for dst_shift, src_shift in shifts:
            at, origin = to.address + dst_shift, source.address + src_shift
            kernel.copy(stream, at, dst_table, origin, src_table, count, run, bits & -bits)

    access.keeping(queue, lease, lease.block.nbytes, launch)


def _first_runs(side: Table, shift: int, count: int, run: int) -> _Runs:
    """The first run of each row."""
    step = side.strides[0]
    if side.rows is not None:
        return _Runs(side.address + shift, side.rows * step)
    return _Runs(side.address + shift, None if step == run else np.arange(count, dtype=np.int64) * step)


def _copy_merged(
    stream: int,
    driver: Driver,
    dst: _Runs,
    dst_shift: int,
    src: _Runs,
    src_shift: int,
    count: int,
    run: int,
    direction: Direction,
) -> None:
    """Queue one copy for each stretch of runs that are neighbours on both sides."""
    to, source = dst.listed(count, run), src.listed(count, run)
    breaks = (np.diff(to) != run) | (np.diff(source) != run)
    firsts = np.concatenate(([0], np.flatnonzero(breaks) + 1))
    lengths = np.diff(firsts, append=count) * run
    for at, origin, length in zip(
        to[firsts].tolist(), source[firsts].tolist(), lengths.tolist(), strict=True
    ):
        driver.copy(stream, dst.address + dst_shift + at, src.address + src_shift + origin, length, direction)
