"""Choosing how bytes travel between regions and host arrays. Arguments have been checked by now.

Invariants:

- A host array is finished with when a call returns. Small uploads are snapshots in staging and stay
  asynchronous; everything else that involves a host array blocks.
- Host memory that queued work may still touch is kept by the queue, even if the call is interrupted.
- A download waits for all users of the memory. An upload is ordered on its queue only, unless it has to
  leave that queue; then it waits for all users too, which also covers the block's previous lease.
- A layout stays a shape and strides down to the driver. Where that has no kernel and would need a call for
  each of many runs, the elements go through the host instead, which blocks.
- A host array may overlap its region. Two regions may not.
- Only `copy` and `fill` can be captured, and only where they do not block. Callers refuse the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from threading import get_ident

import numpy as np

from dnnl_mem.drivers.base import Direction, Driver, Kind, Walk
from dnnl_mem.drivers.ghosts import share_bytes
from dnnl_mem.layout import dtypes, host, walks
from dnnl_mem.layout.geometry import Shape, in_memory_order, opaque, packed_strides
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.indices import Rows
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.pool.pools import new_array, reclaiming
from dnnl_mem.runtime import ordering, visits
from dnnl_mem.runtime.lease import Lease, check_awake
from dnnl_mem.runtime.queue import Queue, Queues
from dnnl_mem.transfer import chunks, pipeline, rows, strided
from dnnl_mem.transfer.fills import Fill
from dnnl_mem.transfer.rows import Side
from dnnl_mem.transfer.staging import Staging

# Up to the first size a staging block is the shortest way. Up to the second, waking threads costs more than
# they save, and the driver's own pageable copy wins.
_STAGED_BYTES = MIB
PIPELINE_ABOVE = 8 * MIB
_BOUNCE_BYTES = 64 * MIB
# Up to this many driver calls are better than blocking.
_FEW_CALLS = 32

_UP, _DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
_DEVICE_KINDS = (Kind.DEVICE, Kind.SHARED)
_DIRECTIONS = tuple(Direction)


class Mover:
    """One engine's ways of moving bytes: staging, the pipeline, and the driver's copies and kernels."""

    def __init__(self, queues: Queues, staging: Staging) -> None:
        self.staging = staging
        self.pipeline = pipeline.Pipeline(queues, staging)
        self._driver = queues.context.driver

    def copy(self, queue: Queue, dst: Region, src: Region) -> None:
        """Copy between regions of this engine, of equal shapes or both dense."""
        if not dst.nbytes:
            return
        driver, leases = self._driver, (dst.lease, src.lease)
        if queue.is_captured():
            _give_to_graph(queue, leases)
        direction = _DIRECTIONS[
            (dst.lease.origin.kind in _DEVICE_KINDS) + 2 * (src.lease.origin.kind in _DEVICE_KINDS)
        ]
        if dst.dense and src.dense:
            ordering.submit(queue, leases, driver.copy, dst.address, src.address, dst.nbytes, direction)
            return
        reachable = _is_reachable(dst.lease) and _is_reachable(src.lease)
        if dst.rows is not None or src.rows is not None:
            row, _, _ = walks.plan(dst.shape[1:], dst.dtype.itemsize, dst.strides[1:], src.strides[1:])
            if strided.kernel_of(driver, reachable) or _has_few_calls(driver, dst.shape[0], row, direction):
                self._queue_rows(queue, leases, dst, _side(dst), _side(src), direction, reachable)
            else:
                copy_through_host(self, queue, dst, self, queue, src)
            return
        walk, dst_shift, src_shift = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, src.strides)
        to, source = dst.address + dst_shift, src.address + src_shift
        if walk.shape and (kernel := strided.kernel_of(driver, reachable)) is not None:
            ordering.submit(queue, leases, kernel.copy, to, source, walk)
        elif self._is_better_through_host(dst, src, walk, direction):
            copy_through_host(self, queue, dst, self, queue, src)
        else:
            ordering.submit(queue, leases, strided.copy, driver, to, source, walk, direction, False)

    def fill(self, queue: Queue, dst: Region, pattern: bytes) -> None:
        """Fill with a pattern whose length divides each of the region's runs."""
        if not dst.nbytes:
            return
        if queue.is_captured():
            _give_to_graph(queue, (dst.lease,))
        origin, driver = dst.lease.origin, self._driver
        reachable = _is_reachable(dst.lease)
        walk, shift, _ = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, dst.strides)
        if (
            origin.maps_directly
            and math.prod(walk.shape) > _FEW_CALLS
            and not strided.kernel_of(driver, reachable)
        ):
            item = np.frombuffer(pattern, opaque(len(pattern)))
            _touch(queue, dst, True, lambda table: np.copyto(table.view(item.dtype), item.reshape(())))
        else:
            fill = Fill(queue, self.staging, pattern, origin.kind in _DEVICE_KINDS, reachable)
            ordering.submit(queue, (dst.lease,), fill.queue, dst.address + shift, walk)

    def upload(self, queue: Queue, dst: Region, array: Array) -> None:
        """Copy an array of the region's shape, and of its dtype but for byte order, into it."""
        if not dst.nbytes:
            return
        origin = dst.lease.origin
        if origin.maps_directly:
            _touch(queue, dst, True, _scatter, dst.rows, array)
        elif origin.host_accessible and share_bytes(dst.ghost(), array):
            self.upload(queue, dst, reclaiming(array.copy))
        elif not self._travels_packed(dst, array):
            self._move_in_parts(queue, dst, array, _UP)
        else:
            self.upload_packed(queue, dst, reclaiming(partial(np.ascontiguousarray, array, dst.dtype)))

    def download(self, queue: Queue, array: Array, src: Region) -> None:
        """Fill an array of the region's shape, and of its dtype but for byte order."""
        if not src.nbytes:
            return
        origin = src.lease.origin
        if origin.maps_directly:
            _touch(queue, src, False, _gather, src.rows, array)
        elif origin.host_accessible and share_bytes(src.ghost(), array):
            apart = new_array(array.shape, array.dtype)
            self.download(queue, apart, src)
            array[...] = apart
        elif not self._travels_packed(src, array):
            self._move_in_parts(queue, src, array, _DOWN)
        elif _is_image(array, src):
            self.download_packed(queue, array, src)
        else:
            packed = new_array(src.shape, src.dtype)
            self.download_packed(queue, packed, src)
            array[...] = packed

    def stages_whole(self, region: Region) -> bool:
        """Whether `queue_staged` is a good way to move a region that is not dense."""
        if strided.kernel_of(self._driver) is not None:
            return True
        return region.rows is not None and not _row_walk(region).shape

    def queue_staged(
        self, queue: Queue, region: Region, address: int, direction: Direction, pinned: bool = True
    ) -> None:
        """Queue the copy between a region and its packed image on the host. The caller awaits a download."""
        driver, leases, itemsize = self._driver, (region.lease,), region.dtype.itemsize
        awaited = direction is _DOWN
        if region.dense:
            ends = (region.address, address) if direction is _UP else (address, region.address)
            ordering.submit(queue, leases, driver.copy, *ends, region.nbytes, direction, awaited=awaited)
            return
        image = Side(address, packed_strides(region.shape, itemsize), None)
        dst, src = (_side(region), image) if direction is _UP else (image, _side(region))
        if region.rows is not None:
            self._queue_rows(queue, leases, region, dst, src, direction, pinned)
        else:
            walk, dst_shift, src_shift = walks.plan(region.shape, itemsize, dst.strides, src.strides)
            to, source = dst.address + dst_shift, src.address + src_shift
            ordering.submit(
                queue, leases, strided.copy, driver, to, source, walk, direction, pinned, awaited=awaited
            )

    def upload_packed(self, queue: Queue, dst: Region, array: Array) -> None:
        """Upload a contiguous array's bytes into a dense region or rows."""
        nbytes, address = dst.nbytes, host.address_of(array)
        snapshot = self.staging.take(nbytes) if nbytes <= _STAGED_BYTES or not dst.dense else None
        if snapshot is not None:
            staged = snapshot.block.address
            host.move(staged, address, nbytes)
            try:
                if dst.dense:
                    ordering.submit(queue, (dst.lease,), self._driver.copy, dst.address, staged, nbytes, _UP)
                else:
                    self.queue_staged(queue, dst, staged, _UP)
                queue.keep(snapshot, nbytes)
            except BaseException:
                queue.keep(snapshot)
                raise
        elif dst.dense and nbytes > PIPELINE_ABOVE:
            self.pipeline.copy(queue, dst, array, address, _UP)
        else:
            self._copy_unstaged(queue, dst, array, _UP)

    def download_packed(self, queue: Queue, array: Array, src: Region) -> None:
        """Download a dense region or rows into a contiguous array's bytes."""
        nbytes = src.nbytes
        ordering.wait_for_others(src.lease, queue)
        staged = self.staging.take(nbytes) if nbytes <= _STAGED_BYTES or not src.dense else None
        if staged is not None:
            try:
                self.queue_staged(queue, src, staged.block.address, _DOWN)
                address = host.address_of(array)
                queue.wait()
            except BaseException:
                queue.keep(staged)
                raise
            host.move(address, staged.block.address, nbytes)
        elif src.dense and nbytes > PIPELINE_ABOVE:
            self.pipeline.copy(queue, src, array, host.address_of(array), _DOWN)
        else:
            self._copy_unstaged(queue, src, array, _DOWN)

    def _travels_packed(self, region: Region, array: Array) -> bool:
        """Whether the array's elements move as one packed image in C order."""
        if region.rows is not None:
            return self.stages_whole(region)
        return region.dense and (_is_image(array, region) or array.size == 1)

    def _move_in_parts(self, queue: Queue, region: Region, array: Array, direction: Direction) -> None:
        if region.rows is not None:
            self._move_strided_rows(queue, region, region.rows, array, direction)
            return
        if region.dtype.itemsize > pipeline.SMALLEST_BUFFER:
            # A chunk holds whole elements.
            for at in range(len(array)):
                self._move(queue, region.index(at), array[at, ...], direction)
            return
        move = partial(self._move_in_chunks, queue, region, array, direction)
        move() if direction is _UP else self._read_with_gaps(region, move)

    def _read_with_gaps(self, region: Region, download: Callable[[], object]) -> None:
        """Make a download that may read more than the region. A checker counts only the region."""
        if (checker := self._driver.checker) is None:
            download()
        else:
            checker.narrow(*_runs_of(region), download)

    def _move_in_chunks(self, queue: Queue, region: Region, array: Array, direction: Direction) -> None:
        cutter = partial(chunks.cut, self._driver, region, array, direction)
        if region.nbytes > _STAGED_BYTES or not self._move_staged(queue, region, cutter, direction):
            ordering.wait_to_transfer(region.lease, queue, direction is _UP)
            self.pipeline.run_chunks(cutter, region.nbytes, direction, (region.lease, array))

    def _move_strided_rows(
        self, queue: Queue, region: Region, picked: Rows, array: Array, direction: Direction
    ) -> None:
        """Rows that are not one run each, with no kernel."""
        ghost, array = in_memory_order(region.ghost(), array, fixed=1)
        table = region.like(ghost)
        if not _row_walk(table).shape:
            self._move(queue, table.select(picked), array, direction)
        elif (
            direction is _DOWN
            and table.span()[2] <= min(_BOUNCE_BYTES, len(picked) * strided.CALL_BYTES) >= table.nbytes
        ):
            whole = new_array(table.shape, table.dtype)
            self._read_with_gaps(region, partial(self.download, queue, whole, table))
            array[...] = whole[picked]
        else:
            for at, row in enumerate(picked.tolist()):
                self._move(queue, table.index(row), array[at, ...], direction)

    def _move(self, queue: Queue, region: Region, array: Array, direction: Direction) -> None:
        if direction is _UP:
            self.upload(queue, region, array)
        else:
            self.download(queue, array, region)

    def _move_staged(
        self, queue: Queue, region: Region, cutter: pipeline.Cutter, direction: Direction
    ) -> bool:
        """Move a small region through one staging block, if there is one and it is enough."""
        parts = cutter(PIPELINE_ABOVE // 2, True)
        chunk = next(parts)
        staged = self.staging.take(chunk.nbytes) if next(parts, None) is None else None
        if staged is None:
            return False
        if direction is _UP:
            chunk.on_host(staged.block.address)
        else:
            ordering.wait_for_others(region.lease, queue)
        try:
            ordering.submit(queue, (region.lease,), chunk.on_device, staged.block.address)
            queue.keep(staged, chunk.nbytes) if direction is _UP else queue.wait()
        except BaseException:
            queue.keep(staged)
            raise
        if direction is _DOWN:
            chunk.on_host(staged.block.address)
        return True

    def _copy_unstaged(self, queue: Queue, region: Region, array: Array, direction: Direction) -> None:
        # With pageable memory the driver may block, out of Ctrl-C's reach, so let it find the queue idle.
        ordering.wait_to_transfer(region.lease, queue, direction is _UP)
        try:
            self.queue_staged(queue, region, host.address_of(array), direction, pinned=False)
            queue.wait()
        except BaseException:
            queue.keep(array)
            raise

    def _queue_rows(
        self,
        queue: Queue,
        leases: tuple[Lease, ...],
        like: Region,
        dst: Side,
        src: Side,
        direction: Direction,
        reachable: bool,
    ) -> None:
        shape, itemsize = like.shape, like.dtype.itemsize
        ordering.submit(
            queue, leases, rows.copy, queue, self.staging, dst, src, shape, itemsize, direction, reachable
        )

    def _is_better_through_host(self, dst: Region, src: Region, walk: Walk, direction: Direction) -> bool:
        """For a copy that no kernel can do."""
        calls = strided.count_calls(self._driver, walk, direction)
        if calls <= max(_FEW_CALLS, dst.nbytes // strided.CALL_BYTES):
            return False
        if dst.lease.origin.maps_directly:
            return True
        written, _, _ = walks.plan(
            walk.shape, walk.run, walk.dst_strides, packed_strides(walk.shape, walk.run)
        )
        return strided.count_calls(self._driver, written, _UP) < calls


def copy_through_host(
    to: Mover, dst_queue: Queue, dst: Region, source: Mover, src_queue: Queue, src: Region
) -> None:
    """Copy what the device cannot: between two engines, two byte orders, or scattered runs. Blocks."""
    for queue in (dst_queue, src_queue):
        queue.refuse_capture("make a copy that has to pass through the host")
    if src.lease.origin.maps_directly and src.rows is None:
        _touch(src_queue, src, False, partial(to.upload, dst_queue, dst))
    elif dst.lease.origin.maps_directly and dst.rows is None:
        _touch(dst_queue, dst, True, partial(source.download, src_queue), src)
    elif dst.rows is None and src.rows is None:
        written, read = in_memory_order(dst.ghost(), src.ghost())
        shape, itemsize = read.shape, read.itemsize
        bounce = new_array((min(read.size, max(1, _BOUNCE_BYTES // itemsize)),), src.dtype)
        for key in walks.boxes(shape, packed_strides(shape, itemsize), itemsize, _BOUNCE_BYTES):
            part = bounce[: read[key].size].reshape(read[key].shape)
            source.download(src_queue, part, src.like(read[key]))
            to.upload(dst_queue, dst.like(written[key]), part)
    else:
        bounce = new_array(src.shape, src.dtype)
        source.download(src_queue, bounce, src)
        to.upload(dst_queue, dst, bounce)
    dst_queue.wait()


def apart_from(dst: Array, src: Array) -> Array:
    """The source, or a copy if the two overlap. NumPy itself gets `a[::2] = a[:5]` wrong."""
    return reclaiming(src.copy) if share_bytes(dst, src) else src


def _touch(queue: Queue, region: Region, writing: bool, use: Callable[..., object], *args: object) -> None:
    """Give `use` the region's host array once that is idle. No queue knows of it, so a sleep must be told."""
    call = (get_ident(), (region.lease,))
    try:
        visits.under_way.append(call)
        check_awake(region.lease)
        ordering.wait_for_users(region.lease, queue, writing)
        if (checker := queue.context.driver.checker) is not None:
            checker.touch(*_runs_of(region), writing)
        use(region.host_array(), *args)
    finally:
        visits.under_way.remove(call)


def _runs_of(region: Region) -> tuple[list[int], int, Shape, Shape]:
    """A region's bytes as a checker takes them: where each row starts, and what lies from each start."""
    if region.rows is None:
        return [region.address], region.dtype.itemsize, region.shape, region.strides
    starts = [region.address + row * region.strides[0] for row in region.rows.tolist()]
    return starts, region.dtype.itemsize, region.shape[1:], region.strides[1:]


def _scatter(table: Array, picked: Rows | None, array: Array) -> None:
    table[... if picked is None else picked] = apart_from(table, array)


def _gather(table: Array, picked: Rows | None, array: Array) -> None:
    array[...] = (
        apart_from(array, table) if picked is None else reclaiming(partial(table.__getitem__, picked))
    )


def _give_to_graph(queue: Queue, leases: tuple[Lease, ...]) -> None:
    if any(lease.origin.kind is Kind.UNKNOWN for lease in leases):
        queue.refuse_capture("use host memory that is not pinned")
    for lease in leases:
        ordering.declare(queue, lease)


def _side(region: Region) -> Side:
    return Side(region.address, region.strides, region.rows)


def _row_walk(region: Region) -> Walk:
    """The walk between one row and its packed image."""
    shape, itemsize = region.shape[1:], region.dtype.itemsize
    return walks.plan(shape, itemsize, packed_strides(shape, itemsize), region.strides[1:])[0]


def _has_few_calls(driver: Driver, count: int, row: Walk, direction: Direction) -> bool:
    """Whether rows take, with no kernel, one call each or few in all."""
    calls = strided.count_calls(driver, row, direction)
    return calls == 1 or count * calls <= _FEW_CALLS


def _is_image(array: Array, region: Region) -> bool:
    """Whether the array's bytes are just those of the region's elements, packed."""
    return array.flags.c_contiguous and array.dtype == region.dtype and not dtypes.has_holes(array.dtype)


def _is_reachable(lease: Lease) -> bool:
    """Whether the driver's fills and kernels can touch the memory."""
    origin = lease.origin
    return origin.pooled or origin.kind in _DEVICE_KINDS or origin.context.driver.traits.host_only
