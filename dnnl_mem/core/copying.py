"""The rules of `copy`, `copy_rows` and `fill`: which sides go together. The router then moves the bytes.

Invariants:

- Each side is resolved and checked once, here, to a region or a host array.
- The source is read as it was before the call, even where it overlaps the destination.
- `copy_rows` is NumPy's assignment without its casts, and so broadcasts. `copy` takes equal shapes, because
  a batch of one row that silently filled a whole slot would be a wrong result.
- Every refusal comes before the destination changes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from dnnl_mem.core.handles import EventHandle, Operand, require_same_engine
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes, host, patterns
from dnnl_mem.layout.geometry import Shape, broadcast, broadcasts, packed_like, packed_strides, reach
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.indices import Rows, check_rows
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import new_array, reclaiming
from dnnl_mem.pool.state import pool_of
from dnnl_mem.runtime import access
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer.ends import host_array
from dnnl_mem.transfer.router import assign

_Side = Region | Array


def copy(
    core: Core, queue: Queue, dst: object, src: object, name: str = "dst", after: EventHandle | None = None
) -> None:
    """Copy between any two storages, views or host arrays. Only a download has `after`."""
    to, dst_typed = (dst._region, dst._typed) if isinstance(dst, Operand) else _writable_array(dst, name)
    source, src_typed = (src._region, src._typed) if isinstance(src, Operand) else host.as_array(src, "src")
    _check_sides(core, to, source)
    if to.dtype is source.dtype and to.shape == source.shape:
        pass
    elif dst_typed and src_typed:
        _require_same_type(to, source)
    elif to.nbytes != source.nbytes:
        raise InvalidArgumentError(
            f"cannot copy {source.nbytes} bytes into {to.nbytes}; the sizes must be equal, so take a "
            "sub_storage or a slice"
        )
    elif not (dst_typed or isinstance(to, Region)) and _is_plain_array(source):
        source = _as_bytes_of(source, to)
    elif not dst_typed and _is_contiguous(to):
        to = _as_bytes_of(to, source)
    elif not src_typed:
        source = _as_bytes_of(source if _is_contiguous(source) else _packed(source), to)
    else:
        # A buffer with strides, which takes the source's bytes in C order.
        packed = new_array(to.shape, to.dtype)
        _move(core, queue, _as_bytes_of(packed, source), source, after)
        source = packed
    _move(core, queue, to, source, after)


def fill(core: Core, queue: Queue, dst: object, value: object) -> None:
    if not isinstance(dst, Operand):
        raise TypeError(f"dst must be a MemoryStorage or a TensorView, not {type(dst).__name__}")
    region = dst._region
    if region.lease.origin.core is not core:
        require_same_engine(core, core_of(region.lease))
    if dst._typed:
        pattern = patterns.view_pattern(value, region.dtype)
    else:
        pattern = patterns.storage_pattern(value, region.nbytes)
    access.check(region, True, "fill")
    core.router.fill(queue, region, pattern)


def copy_rows(core: Core, queue: Queue, dst: object, src: object, dst_rows: object, src_rows: object) -> None:
    if any(isinstance(side, Operand) and not side._typed for side in (dst, src)):
        raise TypeError("a storage has no rows; give copy_rows a storage.view(dtype, shape)")
    table = dst._region if isinstance(dst, Operand) else _writable_array(dst, "dst")[0]
    source = src._region if isinstance(src, Operand) else host.as_array(src, "src")[0]
    written, shape = _rows_of(table, dst_rows, "dst_rows")
    read, src_shape = _rows_of(source, src_rows, "src_rows")
    dtypes.require_same(table.dtype, source.dtype)
    if not broadcasts(src_shape, shape):
        raise InvalidArgumentError(
            f"cannot broadcast shape {src_shape} to shape {shape}; reshape or slice one side"
        )
    target = table.select(written) if written is not None and isinstance(table, Region) else table
    if read is not None and isinstance(source, Region):
        source = source.select(read)
    _check_sides(core, target, source)
    if read is not None and not isinstance(source, Region):
        source = _read(source, partial(source.__getitem__, read))
    if written is not None and not isinstance(table, Region):
        target = new_array((len(written), *table.shape[1:]), table.dtype)
    if src_shape != shape or source.shape != target.shape:
        source = _spread(core, queue, target, shape, source, src_shape)
    _move(core, queue, target, source)
    if written is not None and not isinstance(table, Region):
        access.on_host(None, (host_array(table),), 1, None, table.__setitem__, written, target)


def duplicate(core: Core, source: Region) -> Region:
    """New memory of the same kind and pool, with the elements packed, copied on the source's own queue."""
    access.check(source, False, "copy")
    origin, queue = source.lease.origin, core.queue_for(source.lease)
    pool = pool_of(origin)
    return core.duplicate(
        source,
        Kind.HOST if origin.kind is Kind.UNKNOWN else origin.kind,
        core.default_pool if pool is None or pool.closed else pool,
        core.service if queue.closed else queue,
    )


def _check_sides(core: Core, dst: _Side, src: _Side) -> None:
    """The regions may be used now, and one of them is this engine's."""
    if isinstance(dst, Region):
        if dst.lease.origin.core is not core and not (isinstance(src, Region) and core_of(src.lease) is core):
            require_same_engine(core, core_of(dst.lease))
        access.check(dst, True, "copy into")
    if isinstance(src, Region):
        if src.lease.origin.core is not core and not isinstance(dst, Region):
            require_same_engine(core, core_of(src.lease))
        access.check(src, False, "copy from")


def _move(core: Core, queue: Queue, dst: _Side, src: _Side, after: EventHandle | None = None) -> None:
    if isinstance(src, Region):
        if not isinstance(dst, Region):
            core.router.move(queue, src, dst, False, after)
            return
        if dst.overlaps(src):
            # In the source's own order, so that neither half takes more driver calls than a plain copy would.
            strides = packed_like(src.shape, src.strides, src.dtype.itemsize, src.rows is not None)
            src = _to_scratch(core, queue, dst, src, strides)
        core.router.copy(queue, dst, src)
    elif isinstance(dst, Region):
        core.router.move(queue, dst, src, True)
    else:
        access.check_can_wait(queue, "copy between host arrays")
        assign(dst, src)


def _rows_of(side: _Side, indices: object, name: str) -> tuple[Rows | None, Shape]:
    """The rows as one list, and the shape that NumPy gives `side[indices]`."""
    if indices is None:
        return None, side.shape
    rows = check_rows(indices, side.shape, name)
    return rows.ravel(), rows.shape + side.shape[1:]


def _spread(core: Core, queue: Queue, dst: _Side, shape: Shape, src: _Side, src_shape: Shape) -> _Side:
    """Take the source as `src_shape`, broadcast that to `shape`, and list its rows as `dst` does."""
    if not isinstance(src, Region):
        return _read(src, partial(broadcast(src.reshape(src_shape), shape).reshape, dst.shape))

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
        access.check_can_wait(queue, "make a copy that has to pass through the host")
        queue = queue if owner is core else owner.service
        access.order_after_users(queue, src.lease)
    # The source's own pool is the second choice, because a limit that fits its blocks leaves no room.
    pool = owner.default_pool
    if pool.sleep.asleep:
        pool = pool_of(origin) or pool
    kind = Kind.HOST if origin.kind in (Kind.HOST, Kind.UNKNOWN) else Kind.DEVICE
    try:
        lease, address, _, _ = owner.allocate(src.nbytes, kind, pool, queue)
    finally:
        if pool.closed or owner.context.engine_closed:
            pool.retire()
    low, _ = reach(src.shape, strides, src.dtype.itemsize)
    scratch = Region(lease, address - low, False, src.dtype, src.shape, strides)
    owner.router.copy(queue, scratch, src)
    return scratch


def _read(array: Array, compute: Callable[[], Array]) -> Array:
    """What NumPy computes from an array, once our work on that has ended."""
    return access.on_host(None, (host_array(array),), 0, None, reclaiming, compute)


def _packed(array: _Side) -> Array:
    assert not isinstance(array, Region)
    return _read(array, array.copy)


def _is_plain_array(side: _Side) -> bool:
    return (
        not isinstance(side, Region) and side.flags.c_contiguous and dtypes.native(side.dtype) is side.dtype
    )


def _is_contiguous(side: _Side) -> bool:
    return side.dense if isinstance(side, Region) else side.flags.c_contiguous


def _as_bytes_of(side: _Side, other: _Side) -> _Side:
    """Contiguous bytes as the other side's elements. An array's are swapped into native order on the way."""
    dtype = other.dtype if isinstance(other, Region) else dtypes.native(other.dtype)
    if isinstance(side, Region):
        return side.retyped(dtype, other.shape)
    return host.array_at(host.address_of(side), dtype, other.shape, owner=side)


def _writable_array(data: object, name: str) -> tuple[Array, bool]:
    array, typed = host.as_array(data, name)
    if not array.flags.writeable:
        raise InvalidArgumentError(
            f"cannot copy into a read-only {type(data).__name__}; give a writable array"
        )
    return array, typed


def _require_same_type(dst: _Side, src: _Side) -> None:
    dtypes.require_same(dst.dtype, src.dtype)
    if dst.shape != src.shape:
        raise InvalidArgumentError(
            f"cannot copy shape {src.shape} into shape {dst.shape}; reshape or slice one side, or "
            "broadcast with copy_rows"
        )
