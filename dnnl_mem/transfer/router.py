"""Choosing how bytes travel between two sides, each a region or a host array. Both have been checked.

Invariants:

- Every route goes through the gate, and touches memory only within it.
- A host array is finished with when a call returns. Small uploads are snapshots in staging and stay
  asynchronous; everything else that involves a host array blocks.
- A layout stays a shape and strides down to the driver. Where that has no kernel and would need a call for
  each of many runs, the elements go through the host instead, which blocks.
- A host array may overlap the other side. Two regions may not.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Protocol

import numpy as np

from dnnl_mem.drivers import peers
from dnnl_mem.drivers.base import Direction, Driver, Kind, Walk
from dnnl_mem.drivers.ghosts import share_bytes
from dnnl_mem.layout import dtypes, host, walks
from dnnl_mem.layout.geometry import in_memory_order, opaque, packed_strides
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.policy import MIB
from dnnl_mem.pool.pools import new_array, reclaiming
from dnnl_mem.runtime import access
from dnnl_mem.runtime.access import After, HostArray, Step
from dnnl_mem.runtime.lease import Lease
from dnnl_mem.runtime.queue import Queue, Queues
from dnnl_mem.transfer import contention, rows, strided
from dnnl_mem.transfer.cutter import cut
from dnnl_mem.transfer.ends import HostEnd, end_of, host_array
from dnnl_mem.transfer.fills import Fill
from dnnl_mem.transfer.rows import Table
from dnnl_mem.transfer.scheduler import SMALLEST_BUFFER, Cutter, Scheduler
from dnnl_mem.transfer.staging import Staging
from dnnl_mem.transfer.strided import DIRECTIONS, DOWN, UP

Side = Region | HostArray

# Up to the first size a staging block is the shortest way. Up to the second, waking threads costs more than
# they save, and the driver's own pageable copy wins.
STAGED_BYTES = MIB
_SCHEDULED_ABOVE = 8 * MIB
# NumPy packs an array of up to this size in less time than cutting it takes.
_PACKED_BYTES = 16 << 10
_BOUNCE_BYTES = 64 * MIB
# Up to this many driver calls are better than blocking.
_FEW_CALLS = 32
_ACROSS = Direction.DEVICE_TO_DEVICE


class _Engine(Protocol):
    router: Router

    def queue_for(self, lease: Lease) -> Queue: ...


_engine_of: Callable[[Lease], _Engine] = attrgetter("origin.core")


class Router:
    """One engine's ways of moving bytes: the driver's copies and kernels, staging, and the scheduler."""

    def __init__(self, queues: Queues, staging: Staging) -> None:
        self.staging = staging
        self.scheduler = Scheduler(queues, staging)
        self._driver = queues.context.driver

    def copy(self, queue: Queue, dst: Region, src: Region) -> None:
        """Copy between regions of one shape and dtype, byte order aside. One may be another engine's."""
        leases, driver = (dst.lease, src.lease), self._driver
        to, source = dst.lease.origin, src.lease.origin
        direction = DIRECTIONS[to.on_device + 2 * source.on_device]
        reachable = to.kernels_reach and source.kernels_reach
        if not dst.nbytes:
            pass
        elif to.context is not source.context or (dst.dtype is not src.dtype and dst.dtype != src.dtype):
            self._copy_blocking(queue, dst, src)
        elif dst.dense and src.dense:
            access.submit(queue, leases, driver.copy, dst.address, src.address, dst.nbytes, direction)
        elif dst.rows is not None or src.rows is not None:
            row, _, _ = walks.plan(dst.shape[1:], dst.dtype.itemsize, dst.strides[1:], src.strides[1:])
            if strided.kernel_of(driver, reachable) or _has_few_calls(driver, dst.shape[0], row, direction):
                tables = Table.of(dst), Table.of(src)
                access.submit(
                    queue, leases, rows.copy, queue, self.staging, *tables, dst, direction, reachable
                )
            else:
                self._copy_blocking(queue, dst, src)
        else:
            walk, dst_shift, src_shift = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, src.strides)
            ends = dst.address + dst_shift, src.address + src_shift
            if walk.shape and (kernel := strided.kernel_of(driver, reachable)):
                access.submit(queue, leases, kernel.copy, *ends, walk)
            elif _is_better_through_host(driver, dst, walk, direction):
                self._copy_blocking(queue, dst, src)
            else:
                access.submit(queue, leases, strided.copy, driver, *ends, walk, direction, False)

    def fill(self, queue: Queue, dst: Region, pattern: bytes) -> None:
        """Fill with a pattern whose length divides each of the region's runs."""
        if not dst.nbytes:
            return
        origin, driver, width = dst.lease.origin, self._driver, (pattern + pattern).find(pattern, 1)
        period = pattern[:width]
        if (
            dst.dense
            and origin.kernels_reach
            and width in driver.traits.fill_widths
            and not dst.address % width
        ):
            access.submit(queue, (dst.lease,), driver.fill, dst.address, period, dst.nbytes)
            return
        walk, shift, _ = walks.plan(dst.shape, dst.dtype.itemsize, dst.strides, dst.strides)
        many = math.prod(walk.shape) > _FEW_CALLS
        if many and origin.maps_directly and not strided.kernel_of(driver, origin.kernels_reach):
            item = np.frombuffer(pattern, opaque(len(pattern)))
            access.on_host(queue, (dst,), 1, None, np.copyto, dst.host_array().view(item.dtype), item[0, ...])
        else:
            fill = Fill(queue, self.staging, period, origin.on_device, origin.kernels_reach)
            access.submit(queue, (dst.lease,), fill.queue, dst.address + shift, walk)

    def packs(self, region: Region) -> bool:
        """Whether `queue_packed` is a good way to move a region."""
        if region.dense or strided.kernel_of(self._driver) is not None:
            return True
        return region.rows is not None and not _row_walk(region).shape

    def queue_packed(self, queue: Queue, region: Region, image: int, up: bool, pinned: bool = True) -> None:
        """Within the gate, queue the copy between a region and its packed image at a host address."""
        driver, stream, direction = self._driver, queue.handle, UP if up else DOWN
        if region.dense:
            to, source = (region.address, image) if up else (image, region.address)
            driver.copy(stream, to, source, region.nbytes, direction)
            return
        packed = Table(image, packed_strides(region.shape, region.dtype.itemsize), None)
        dst, src = (Table.of(region), packed) if up else (packed, Table.of(region))
        if region.rows is not None:
            rows.copy(stream, queue, self.staging, dst, src, region, direction, pinned)
        else:
            walk, to, source = walks.plan(region.shape, region.dtype.itemsize, dst.strides, src.strides)
            strided.copy(stream, driver, dst.address + to, src.address + source, walk, direction, pinned)

    def move(self, queue: Queue, region: Region, array: Array, up: bool, after: After | None = None) -> None:
        """Upload or download an array of the region's shape, and of its dtype but for byte order."""
        side, origin, nbytes = host_array(array), region.lease.origin, region.nbytes
        dst, src = (region, side) if up else (side, region)
        overlaps = origin.host_accessible and not origin.maps_directly and share_bytes(region.ghost(), array)
        whole = region.dense or (region.rows is not None and self.packs(region))
        if not nbytes and after is None:
            access.check_can_wait(queue, "copy to or from a host array")
        elif not nbytes:
            access.submit_and_wait(queue, dst, src, after)
        elif origin.maps_directly:
            access.on_host(queue, (dst, src), 1, after, _assign, dst, src)
        elif whole and not overlaps and _is_image(array, region):
            if (nbytes <= STAGED_BYTES or not region.dense) and self.move_staged(
                queue, region, side, up, after
            ):
                pass
            elif nbytes > _SCHEDULED_ABOVE and region.dense:
                access.submit_and_wait(
                    queue, dst, src, after, partial(self._schedule, queue, region, array, up)
                )
            else:
                # With pageable memory the driver may block, out of Ctrl-C's reach, so the queue ends first.
                pageable = partial(self.queue_packed, queue, region, side.address, up, False)
                access.submit_and_wait(queue, dst, src, after, first=queue.wait, copy=pageable)
        elif overlaps or (whole and (region.rows is not None or array.size == 1 or nbytes <= _PACKED_BYTES)):
            self._move_through_image(queue, region, array, up, after)
        elif region.rows is not None:
            self._move_strided_rows(queue, region, array, up, after)
        elif region.dtype.itemsize > SMALLEST_BUFFER:
            # A chunk holds whole elements.
            for at in range(len(array)):
                self.move(queue, region.index(at), array[at, ...], up, after)
        elif nbytes <= STAGED_BYTES and (steps := self._one_chunk(queue, region, array, up)) is not None:
            access.submit_staged(queue, dst, src, after, *steps)
        else:
            access.submit_and_wait(queue, dst, src, after, partial(self._schedule, queue, region, array, up))

    def move_staged(
        self, queue: Queue, region: Region, side: HostArray, up: bool, after: After | None
    ) -> bool:
        """`move` through a staging block, if there is one, for an array that is the region's image."""
        if (staged := self.staging.take(region.nbytes)) is not None:
            image, nbytes = staged.block.address, region.nbytes
            by_device = partial(self.queue_packed, queue, region, image, up)
            if up:
                by_host = partial(host.move, image, side.address, nbytes)
                access.submit_staged(queue, region, side, after, staged, by_host, by_device)
            else:
                by_host = partial(host.move, side.address, image, nbytes)
                access.submit_and_wait(queue, side, region, after, None, by_device, by_host, staged)
        return staged is not None

    def _one_chunk(
        self, queue: Queue, region: Region, array: Array, up: bool
    ) -> tuple[Lease, Step, Step] | None:
        """A staging block and the host's and the device's steps through it, if one block is enough."""
        chunks = _cutter(region, array, up)(_SCHEDULED_ABOVE // 2, True)
        chunk = next(chunks)
        if next(chunks, None) is not None or (staged := self.staging.take(chunk.size)) is None:
            return None
        assert chunk.on_device is not None
        image = staged.block.address
        return staged, partial(chunk.on_host, image), partial(chunk.on_device, queue.handle, image)

    def _move_through_image(
        self, queue: Queue, region: Region, array: Array, up: bool, after: After | None
    ) -> None:
        access.check_can_wait(queue, "copy to or from a host array")
        image = new_array(region.shape, region.dtype)
        if up:
            assign(image, array)
        # Whole elements travel, since the bytes between a record's fields are ours here.
        item = opaque(image.itemsize)
        self.move(queue, region.as_type(item), image.view(item), up, after)
        if not up:
            assign(array, image)

    def _move_strided_rows(
        self, queue: Queue, region: Region, array: Array, up: bool, after: After | None
    ) -> None:
        """Rows that are not one run each, with no kernel."""
        ghost, array = in_memory_order(region.ghost(), array, fixed=1)
        table, picked = region.like(ghost), region.rows
        assert picked is not None
        worth_reading = min(_BOUNCE_BYTES, len(picked) * strided.CALL_BYTES)
        if not _row_walk(table).shape:
            self.move(queue, table.select(picked), array, up, after)
        elif not up and max(table.span()[2], table.nbytes) <= worth_reading:
            whole = new_array(table.shape, table.dtype)

            def download_all() -> None:
                self.move(queue, table, whole, False, after)
                array[...] = whole[picked]

            access.submit_and_wait(queue, host_array(array), region, after, download_all)
        else:
            for at, row in enumerate(picked.tolist()):
                self.move(queue, table.index(row), array[at, ...], up, after)

    def _schedule(self, queue: Queue, region: Region, array: Array, up: bool) -> None:
        direction = UP if up else DOWN
        driver, shift = self._driver, region.address - host.address_of(array)
        driver.keep_gil(queue.wait) if contention.is_high else queue.wait()

        def direct(stream: int, address: int, nbytes: int) -> None:
            ends = (address + shift, address) if up else (address, address + shift)
            driver.copy(stream, *ends, nbytes, direction)

        is_plain = region.dense and _is_image(array, region)
        cutter = _cutter(region, array, up)
        self.scheduler.run(
            cutter, region.nbytes, direction, (region, array), direct=direct if is_plain else None
        )

    def _copy_blocking(self, queue: Queue, dst: Region, src: Region) -> None:
        """Copy what the device cannot queue: between two engines, two byte orders, or scattered runs."""
        (to, dst_queue), (source, src_queue) = self._route_of(queue, dst), self._route_of(queue, src)

        def through_host() -> None:
            if src.lease.origin.maps_directly and src.rows is None:
                access.on_host(
                    src_queue, (src,), 0, None, lambda: to.move(dst_queue, dst, src.host_array(), True)
                )
            elif dst.lease.origin.maps_directly and dst.rows is None:
                access.on_host(
                    dst_queue, (dst,), 1, None, lambda: source.move(src_queue, src, dst.host_array(), False)
                )
            else:
                for written, bounce, read in _bounces(dst, src):
                    source.move(src_queue, read, bounce, False)
                    to.move(dst_queue, written, bounce, True)
            dst_queue.wait()

        if to is source:
            access.check_can_wait(queue, "make a copy that has to pass through the host")
            through_host()
        elif not _copy_directly(queue, dst, src, [(dst_queue, src), (src_queue, dst)]):
            # The caller cannot order a queue of the other engine, so all work on both sides ends first.
            access.on_host(None, (dst, src), 1, None, through_host)

    def _route_of(self, queue: Queue, region: Region) -> tuple[Router, Queue]:
        """The caller's queue serves its own engine's memory. Another's goes on its home queue."""
        engine = _engine_of(region.lease)
        return engine.router, queue if engine.router is self else engine.queue_for(region.lease)


def assign(dst: Array, src: Array) -> None:
    sides = host_array(dst), host_array(src)
    access.on_host(None, sides, 1, None, _assign, *sides)


def _assign(dst: Side, src: Side) -> None:
    table, picked = (dst.array, None) if isinstance(dst, HostArray) else (dst.host_array(), dst.rows)
    values = src.array if isinstance(src, HostArray) else src.host_array()
    if isinstance(src, Region) and src.rows is not None:
        values = reclaiming(partial(values.__getitem__, src.rows))
    elif share_bytes(table, values):
        # NumPy itself gets `a[::2] = a[:5]` wrong.
        values = reclaiming(values.copy)
    table[... if picked is None else picked] = values


def _copy_directly(queue: Queue, dst: Region, src: Region, ways: list[tuple[Queue, Region]]) -> bool:
    """Copy between engines if one of the `ways` allows it. Each is a queue, and the other engine's side."""
    plain = all(side.dense and side.lease.origin.kind is Kind.DEVICE for side in (dst, src))
    for carrier, far in ways if ways[0][0] is queue else ways[::-1]:
        access.check_can_wait(carrier, "copy between engines")
        driver, owner = carrier.context.driver, far.lease.origin.context.driver
        if plain and dst.dtype == src.dtype and peers.may_touch(driver, owner, far.address):
            copy = partial(driver.copy, carrier.handle, dst.address, src.address, dst.nbytes, _ACROSS)
            access.submit_and_wait(carrier, dst, src, None, None if carrier is queue else queue.wait, copy)
            return True
    return False


def _bounces(dst: Region, src: Region) -> Iterator[tuple[Region, Array, Region]]:
    """The parts of a copy through ordinary memory, each with its buffer."""
    if dst.rows is not None or src.rows is not None:
        yield dst, new_array(src.shape, src.dtype), src
        return
    written, read = in_memory_order(dst.ghost(), src.ghost())
    shape, itemsize = read.shape, read.itemsize
    bounce = new_array((min(read.size, max(1, _BOUNCE_BYTES // itemsize)),), src.dtype)
    for key in walks.boxes(shape, packed_strides(shape, itemsize), itemsize, _BOUNCE_BYTES):
        part = bounce[: read[key].size].reshape(read[key].shape)
        yield dst.like(written[key]), part, src.like(read[key])


def _cutter(region: Region, array: Array, up: bool) -> Cutter:
    ends = end_of(region), HostEnd.of(array)
    return partial(cut, [ends if up else ends[::-1]])


def _row_walk(region: Region) -> Walk:
    """The walk between one row and its packed image."""
    shape, itemsize = region.shape[1:], region.dtype.itemsize
    return walks.plan(shape, itemsize, packed_strides(shape, itemsize), region.strides[1:])[0]


def _has_few_calls(driver: Driver, count: int, row: Walk, direction: Direction) -> bool:
    """Whether rows take, with no kernel, one call each or few in all."""
    calls = strided.count_calls(driver, row, direction)
    return calls == 1 or count * calls <= _FEW_CALLS


def _is_better_through_host(driver: Driver, dst: Region, walk: Walk, direction: Direction) -> bool:
    """For a copy that no kernel can do."""
    calls = strided.count_calls(driver, walk, direction)
    if calls <= max(_FEW_CALLS, dst.nbytes // strided.CALL_BYTES):
        return False
    if dst.lease.origin.maps_directly:
        return True
    written, _, _ = walks.plan(walk.shape, walk.run, walk.dst_strides, packed_strides(walk.shape, walk.run))
    return strided.count_calls(driver, written, UP) < calls


def _is_image(array: Array, region: Region) -> bool:
    """Whether the array's bytes are just those of the region's elements, packed."""
    dtype = array.dtype
    same = dtype is region.dtype or dtype == region.dtype
    return same and array.flags.c_contiguous and (dtype.names is None or not dtypes.has_holes(dtype))
