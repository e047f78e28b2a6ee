"""The rules of `copy`: which operands go together, and which way they travel.

Invariants:

- The source is read as it was before the call, even where it overlaps the destination.
- `copy_rows` is NumPy's assignment without its casts, and so broadcasts. `copy` takes equal shapes, because
  a batch of one row that silently filled a whole slot would be a wrong result.
- Every refusal comes before the destination changes.
- A plain array is touched only inside `wait_for_array`, because it may lie in a pool that can sleep.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from dnnl_mem.core.bypass import bypass
from dnnl_mem.core.handles import EngineHandle, EventHandle, Operand, require_same_engine
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Direction, Kind
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, broadcast, broadcasts, packed_like, packed_strides, reach
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.indices import Rows, check_rows
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import new_array, reclaiming
from dnnl_mem.pool.state import pool_of
from dnnl_mem.runtime import ordering, visits
from dnnl_mem.runtime.lease import Span, check_awake
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer.mover import apart_from, copy_through_host

_Side = Region | Array


def copy(core: Core, queue: Queue, dst: object, src: object) -> None:
    """Copy between any two operands or host arrays."""
    if isinstance(dst, Operand) and isinstance(src, Operand):
        _between_regions(core, queue, dst._locate(), dst._typed, src._locate(), src._typed)
    elif isinstance(dst, Operand):
        upload(core, queue, _own_region(core, dst), dst._typed, src)
    elif isinstance(src, Operand):
        download(core, queue, dst, _own_region(core, src), src._typed)
    else:
        _between_arrays(core, queue, dst, src)


def copy_rows(core: Core, queue: Queue, dst: object, src: object, dst_rows: object, src_rows: object) -> None:
    if any(isinstance(side, Operand) and not side._typed for side in (dst, src)):
        raise TypeError("a storage has no rows; give copy_rows a storage.view(dtype, shape)")
    table = dst._locate()[1] if isinstance(dst, Operand) else _writable_array(dst)[0]
    source = src._locate()[1] if isinstance(src, Operand) else host.as_array(src, "src")[0]
    written, shape = _rows_of(table, dst_rows, "dst_rows")
    read, src_shape = _rows_of(source, src_rows, "src_rows")
    dtypes.require_same(table.dtype, source.dtype)
    if not broadcasts(src_shape, shape):
        raise InvalidArgumentError(
            f"cannot broadcast shape {src_shape} to shape {shape}; reshape or slice one side"
        )
    owners = [core_of(side.lease) for side in (table, source) if isinstance(side, Region)]
    if owners and core not in owners:
        require_same_engine(core, owners[0])
    if read is None:
        pass
    elif isinstance(source, Region):
        source = source.select(read)
    else:
        source = core.addresses.wait_for_array(source, reclaiming, partial(source.__getitem__, read))
    if written is None:
        target = table
    elif isinstance(table, Region):
        target = table.select(written)
    else:
        target = new_array((len(written), *table.shape[1:]), table.dtype)
    if src_shape != shape or source.shape != target.shape:
        source = _spread(core, queue, target, shape, source, src_shape)
    _between_sides(core, queue, target, source)
    if written is not None and not isinstance(table, Region):
        core.addresses.wait_for_array(table, table.__setitem__, written, target)


def duplicate(engine: EngineHandle, core: Core, source: Region) -> Span:
    """New memory of the same kind and pool, with the elements packed, copied on the source's own queue."""
    core.check_access(source, False, "copy")
    origin, queue = source.lease.origin, core.queue_for(source.lease)
    pool = pool_of(origin)
    return engine._open_core().duplicate(
        source,
        Kind.HOST if origin.kind is Kind.UNKNOWN else origin.kind,
        core.default_pool if pool is None or pool.closed else pool,
        core.service if queue.closed else queue,
    )


def _rows_of(side: _Side, indices: object, name: str) -> tuple[Rows | None, Shape]:
    """The rows as one list, and the shape that NumPy gives `side[indices]`."""
    if indices is None:
        return None, side.shape
    rows = check_rows(indices, side.shape, name)
    return rows.ravel(), rows.shape + side.shape[1:]


def _spread(core: Core, queue: Queue, dst: _Side, shape: Shape, src: _Side, src_shape: Shape) -> _Side:
    """Take the source as `src_shape`, broadcast that to `shape`, and list its rows as `dst` does."""
    if not isinstance(src, Region):
        listing = partial(broadcast(src.reshape(src_shape), shape).reshape, dst.shape)
        listed: Array = core.addresses.wait_for_array(src, reclaiming, listing)
        return listed
    if isinstance(dst, Region):
        core_of(dst.lease).check_access(dst, True, "copy into")
    core_of(src.lease).check_access(src, False, "copy from")

    def reshaped(region: Region, extents: Shape) -> Region:
        if region.rows is None and region.shape == extents:
            return region
        if not region.dense:
            region = _to_scratch(core, queue, dst, region, packed_strides(region.shape, src.dtype.itemsize))
        return region.retyped(src.dtype, extents)

    return reshaped(reshaped(src, src_shape).broadcast(shape), dst.shape)


def _to_scratch(core: Core, queue: Queue, dst: _Side, src: Region, strides: Shape) -> Region:
    """The source's elements, packed with `strides` into new memory of their engine, on their way to `dst`."""
    owner, origin = core_of(src.lease), src.lease.origin
    if not (isinstance(dst, Region) and core_of(dst.lease) is owner and dst.dtype == src.dtype):
        # Such a copy blocks, and sees all work on its source.
        queue.refuse_capture("make a copy that has to pass through the host")
        queue = queue if owner is core else owner.service
        ordering.order_after_users(queue, src.lease)
    # The source's own pool is the second choice, because a limit that fits its blocks leaves no room.
    pool = owner.default_pool
    if pool.door.is_shut:
        pool = pool_of(origin) or pool
    kind = Kind.HOST if origin.kind in (Kind.HOST, Kind.UNKNOWN) else Kind.DEVICE
    try:
        lease, address, _, _ = owner.allocate(src.nbytes, kind, pool, queue)
    finally:
        if pool.closed or owner.context.engine_closed:
            pool.retire()
    low, _ = reach(src.shape, strides, src.dtype.itemsize)
    scratch = Region(lease, address - low, False, src.dtype, src.shape, strides)
    owner.mover.copy(queue, scratch, src)
    return scratch


def _own_region(core: Core, operand: Operand) -> Region:
    owner, region = operand._locate()
    if owner is not core:
        require_same_engine(core, owner)
    return region


def upload(core: Core, queue: Queue, dst: Region, typed: bool, data: object) -> None:
    core.check_access(dst, True, "copy into")
    if queue.is_captured():
        queue.refuse_capture("copy from a host array")
    if type(data) is np.ndarray and _is_clean_match(data, dst, typed):
        send = core.mover.upload if dst.lease.origin.host_accessible else core.mover.upload_packed
        core.addresses.wait_for_array(data, send, queue, dst, data)
        return
    array, array_typed = host.as_array(data, "src")
    _require_match(dst, array, typed and array_typed)
    if not typed:
        dst = dst.retyped(dtypes.native(array.dtype), array.shape)
    elif not array_typed:
        array = core.addresses.wait_for_array(array, _reinterpret, array, dst.dtype, dst.shape)
    core.addresses.wait_for_array(array, core.mover.upload, queue, dst, array)


def download(
    core: Core,
    queue: Queue,
    data: object,
    src: Region,
    typed: bool,
    name: str = "dst",
    after: EventHandle | None = None,
) -> None:
    core.check_access(src, False, "copy from")
    if queue.is_captured():
        queue.refuse_capture("copy into a host array")
    if after is not None:
        array, array_typed = _writable_array(data, name)
        _require_match(array, src, typed and array_typed)
        after.wait()
        _download_past_users(core, queue, data, src, typed, name)
        return
    if type(data) is np.ndarray and _is_clean_match(data, src, typed) and data.flags.writeable:
        fetch = core.mover.download if src.lease.origin.host_accessible else core.mover.download_packed
        core.addresses.wait_for_array(data, fetch, queue, data, src)
        return
    array, array_typed = _writable_array(data, name)
    _require_match(array, src, typed and array_typed)
    if not typed:
        src = src.retyped(dtypes.native(array.dtype), array.shape)
    elif not array_typed:
        core.addresses.wait_for_array(array, _download_bytes, core, queue, array, src)
        return
    core.addresses.wait_for_array(array, core.mover.download, queue, array, src)


def _download_bytes(core: Core, queue: Queue, array: Array, src: Region) -> None:
    target = _reinterpret(array, src.dtype, src.shape)
    core.mover.download(queue, target, src)
    if not array.flags.c_contiguous:
        array[...] = _reinterpret(target, array.dtype, array.shape)


def _download_past_users(core: Core, queue: Queue, data: object, src: Region, typed: bool, name: str) -> None:
    # The queue does not become a guest, so only a visit tells a sleep to wait for it.
    visit = visits.Visit((src.lease,).__iter__)
    try:
        visits.under_way.append(visit)
        check_awake(src.lease)
        download(core, queue, data, src.under(bypass(src.lease, queue)), typed, name)
    except BaseException:
        queue.keep(src.lease)
        raise
    finally:
        visits.under_way.remove(visit)


def _between_sides(core: Core, queue: Queue, dst: _Side, src: _Side) -> None:
    if isinstance(dst, Region) and isinstance(src, Region):
        _between_regions(core, queue, (core_of(dst.lease), dst), True, (core_of(src.lease), src), True)
    elif isinstance(dst, Region):
        upload(core, queue, dst, True, src)
    elif isinstance(src, Region):
        download(core, queue, dst, src, True)
    else:
        _between_arrays(core, queue, dst, src)


def _between_arrays(core: Core, queue: Queue, dst: object, src: object) -> None:
    queue.refuse_capture("copy between host arrays")
    (target, dst_typed), (source, src_typed) = _writable_array(dst), host.as_array(src, "src")
    _require_match(target, source, dst_typed and src_typed)

    def assign() -> None:
        values = source
        if not (dst_typed and src_typed):
            clean = source.astype(dtypes.native(source.dtype), copy=False)
            values = _reinterpret(clean, dtypes.native(target.dtype), target.shape)
        target[...] = apart_from(target, values)

    core.addresses.wait_for_array(target, core.addresses.wait_for_array, source, assign)


def _between_regions(
    core: Core,
    queue: Queue,
    dst: tuple[Core, Region],
    dst_typed: bool,
    src: tuple[Core, Region],
    src_typed: bool,
) -> None:
    (dst_core, to), (src_core, source) = dst, src
    if src_core is not core:
        require_same_engine(core, dst_core)
    dst_core.check_access(to, True, "copy into")
    src_core.check_access(source, False, "copy from")
    if to.dtype is not source.dtype or to.shape != source.shape:
        _require_match(to, source, dst_typed and src_typed)
        if not dst_typed:
            to = to.retyped(source.dtype, source.shape)
        elif not src_typed:
            source = source.retyped(to.dtype, to.shape)
    if not to.nbytes:
        return
    if to.overlaps(source):
        # In the source's own order, so that neither half takes more driver calls than a plain copy would.
        strides = packed_like(source.shape, source.strides, source.dtype.itemsize, source.rows is not None)
        source = _to_scratch(core, queue, to, source, strides)
    same_order = to.dtype is source.dtype or to.dtype == source.dtype
    if same_order and dst_core is src_core:
        core.mover.copy(queue, to, source)
    elif not (same_order and _copy_between_peers(core, queue, to, source)):
        dst_queue, src_queue = _queue_of(core, queue, to), _queue_of(core, queue, source)
        copy_through_host(dst_core.mover, dst_queue, to, src_core.mover, src_queue, source)


def _queue_of(core: Core, queue: Queue, region: Region) -> Queue:
    """The caller's queue for its own engine's memory, and for another's, the one that it was allocated on."""
    owner = core_of(region.lease)
    return queue if owner is core else owner.queue_for(region.lease)


def _copy_between_peers(core: Core, queue: Queue, dst: Region, src: Region) -> bool:
    near, far = (dst, src) if core_of(dst.lease) is core else (src, dst)
    plain = all(side.dense and side.lease.origin.kind is Kind.DEVICE for side in (dst, src))
    if not (plain and core.driver.can_reach(core_of(far.lease).driver)):
        return False
    queue.refuse_capture("copy between engines")
    ordering.wait_for_users(far.lease, _queue_of(core, queue, far), far is dst)
    ordering.wait_for_others(near.lease, queue, near is dst)
    arguments = (dst.address, src.address, dst.nbytes, Direction.DEVICE_TO_DEVICE)
    visit = visits.Visit((far.lease,).__iter__)
    try:
        visits.under_way.append(visit)
        check_awake(far.lease)
        ordering.submit(queue, (near.lease,), core.driver.copy, *arguments, awaited=True)
        queue.wait()
    except BaseException:
        queue.keep(far.lease)
        raise
    finally:
        visits.under_way.remove(visit)
    return True


def _is_clean_match(data: Array, region: Region, typed: bool) -> bool:
    """Whether this is the common case: an array whose bytes can travel as they are."""
    if data.nbytes != region.nbytes or not data.flags.c_contiguous:
        return False
    dtype = data.dtype
    if typed:
        fits = dtype is region.dtype and dtype.names is None and data.shape == region.shape
    else:
        fits = dtype.isbuiltin == 1 and not dtype.hasobject and not region.lease.origin.host_accessible
    return fits and region.dense and region.nbytes > 0


def _writable_array(data: object, name: str = "dst") -> tuple[Array, bool]:
    array, typed = host.as_array(data, name)
    if not array.flags.writeable:
        raise InvalidArgumentError(
            f"cannot copy into a read-only {type(data).__name__}; give a writable array"
        )
    return array, typed


def _require_match(dst: _Side, src: _Side, typed: bool) -> None:
    if typed:
        dtypes.require_same(dst.dtype, src.dtype)
        if dst.shape != src.shape:
            raise InvalidArgumentError(
                f"cannot copy shape {src.shape} into shape {dst.shape}; reshape or slice one side, or "
                "broadcast with copy_rows"
            )
    elif dst.nbytes != src.nbytes:
        raise InvalidArgumentError(
            f"cannot copy {src.nbytes} bytes into {dst.nbytes}; the sizes must be equal, so take a "
            "sub_storage or a slice"
        )


def _reinterpret(array: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The array's bytes, in C order, as another type; a copy unless it is contiguous."""
    packed = np.ascontiguousarray(array)
    return host.array_at(host.address_of(packed), dtype, shape, owner=packed)
