"""A range of memory on an engine: oneDNN's memory storage.

A storage is only a binding: `_span`, one immutable tuple. Each operation reads it once, so a `close` or a
rebind on another thread cannot pull the memory away half-way.
"""

from __future__ import annotations

from functools import partial
from typing import NoReturn, Self

import numpy as np

import dnnl_mem as dm
from dnnl_mem import _checks, _os
from dnnl_mem._checks import ShapeLike
from dnnl_mem.core import copying, growing
from dnnl_mem.core.handles import queue_of
from dnnl_mem.core.state import core_of
from dnnl_mem.drivers.base import Kind
from dnnl_mem.errors import InvalidArgumentError, MapError
from dnnl_mem.exchange import frameworks, handover
from dnnl_mem.exchange.protocols import Exchangeable
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.dtypes import DTypeLike
from dnnl_mem.layout.region import Region
from dnnl_mem.map_manager import Mapping
from dnnl_mem.runtime import access as gate
from dnnl_mem.runtime.lease import Lease, Ranges, Span
from dnnl_mem.view import TensorView, view_of

__all__ = ["MemoryStorage"]


class MemoryStorage(Exchangeable):
    """One reference to a range of memory, which lives until the last reference of any sort is gone.

    Made by `Engine.allocate`, `wrap`, `pin` and `open_ipc`. Frameworks take it as bytes; for a dtype and a
    shape, take a `view`.
    """

    __slots__ = ("__weakref__", "_closed_as", "_engine", "_span")

    _engine: dm.Engine
    _span: Span | None
    """`None` once closed."""
    _closed_as: tuple[int, Kind]
    """The size and kind that a closed storage had."""
    _typed = False

    def __init__(self) -> None:
        raise TypeError("a MemoryStorage is made by engine.allocate(), engine.wrap() or engine.pin()")

    @property
    def engine(self) -> dm.Engine:
        """The engine that made it."""
        return self._engine

    @property
    def nbytes(self) -> int:
        """The size that was asked for, by `allocate` or by `grow`."""
        span = self._span
        return self._closed_as[0] if span is None else span[2]

    @property
    def kind(self) -> Kind:
        """Where the memory lives."""
        span = self._span
        return self._closed_as[1] if span is None else span[0].origin.kind

    @property
    def data_handle(self) -> int:
        """The address, or 0 if the storage is null. An address keeps nothing alive."""
        return self._bound()[1]

    @property
    def is_null(self) -> bool:
        """Whether it has no address, and so no bytes."""
        return self._bound()[1] == 0

    @property
    def is_host_accessible(self) -> bool:
        """Whether the host may touch the memory, as `np.asarray` does."""
        return self._bound()[0].origin.host_accessible

    @property
    def read_only(self) -> bool:
        """Whether writing is refused, as it is for a read-only buffer or an array of JAX's."""
        return self._bound()[3]

    def sub_storage(self, offset: int, nbytes: int) -> MemoryStorage:
        """A storage over `nbytes` of the same memory from `offset` on, which it keeps alive. Does not block.

        Examples:
            >>> whole = engine.upload(np.arange(8, dtype=np.uint8)).storage
            >>> whole.sub_storage(6, 2).view(np.uint8).download().tolist()
            [6, 7]
        """
        lease, address, size, read_only = self._bound()
        offset, nbytes = _checks.size(offset, "offset"), _checks.size(nbytes, "nbytes")
        if offset + nbytes > size:
            raise InvalidArgumentError(
                f"{nbytes} bytes at offset {offset} do not fit in a storage of {size}; "
                "their sum may be at most that"
            )
        return self._sibling((lease, address + offset, nbytes, read_only))

    def clone(self) -> MemoryStorage:
        """Another reference to the same bytes, as in oneDNN. For new memory, use `copy`."""
        return self.sub_storage(0, self.nbytes)

    def copy(self) -> MemoryStorage:
        """New, writable memory of the same kind and pool, with equal bytes.

        The copy is queued on this storage's stream, after the work on it so far, and does not block.
        """
        return self._sibling(copying.duplicate(self._engine._open_core(), self._region).span())

    def grow(self, nbytes: int) -> None:
        """Grow to `nbytes` in all, up to the `max_nbytes` that it was allocated with. It never shrinks.

        The address and contents stay, maps may be open, and aliases made earlier keep their size. The new
        bytes are undefined, or zeroed on the storage's stream if its pool has `zero_init`. Blocks only to
        reclaim memory; an `OutOfMemoryError` changes nothing. An alias may grow only if it covers the whole
        allocation, so after `Engine.empty` keep `view.storage` and grow that.
        """
        nbytes = _checks.size(nbytes, "nbytes")
        lease = self._bound()[0]
        growing.heap_of(lease).pool.exclusively(partial(self._grow, lease, nbytes))

    def set_data_handle(self, address: int, nbytes: int | None = None, *, owner: object = None) -> None:
        """Rebind this storage alone to borrowed memory, as `Engine.wrap` would; refused while it is mapped.

        The size stays unless `nbytes` is given; address 0 makes the storage null. An address inside the
        memory that is bound now keeps that memory alive. Views made earlier are not rebound.
        """
        span = self._span or self._refuse()
        lease, _, size, read_only = span
        core = core_of(lease)
        address = _checks.handle(address, "address")
        if nbytes is None and address and span[1] == 0:
            raise InvalidArgumentError("a null storage has no size to keep; give nbytes with the address")
        nbytes = (size if address else 0) if nbytes is None else _checks.size(nbytes, "nbytes")
        core.context.check_process()
        if self._engine._map_manager._is_mapped(span):
            raise MapError("cannot set the data handle of a storage while it is mapped; unmap it first")
        origin, immutable = lease.origin, frameworks.is_immutable(owner)
        read_only = read_only or immutable
        moved = origin.has_moved()
        if not moved:
            lease.check_alive()
        if moved or not (address and lease.block.contains(address, max(nbytes, 1))):
            self._span = core.addresses.wrap(address, nbytes, owner, False, immutable, tensor=owner)
        elif owner is not None and not origin.pooled:
            # The first loan keeps the memory valid. Of the owners given since, only this one is kept.
            first = origin.base if origin.base is not None and core_of(origin.base) is core else lease
            self._span = core.addresses.borrow(
                address,
                nbytes,
                origin.kind,
                owner,
                vouched=origin.host_accessible,
                read_only=read_only,
                base=first,
            )
        else:
            self._span = (lease, address, nbytes, read_only)

    def map(
        self,
        dtype: DTypeLike = np.uint8,
        shape: ShapeLike | None = None,
        *,
        access: str = "read_write",
        stream: dm.Stream | None = None,
        after: dm.Event | None = None,
    ) -> Mapping:
        """Map the storage into a NumPy array, until the caller unmaps the `Mapping`.

        `access` is `"read"`, `"read_write"`, or `"discard"` for an array whose contents are undefined and
        will all be assigned. Host-accessible memory is mapped in place; device memory is copied on `stream`.
        Blocks until all work on the memory has ended. `shape` must cover the storage and may hold one -1.

        With `after` it waits for that event alone, and an omitted `stream` is an idle one. The caller vouches
        that later work leaves these bytes alone.

        Examples:
            >>> storage = engine.allocate(16)
            >>> with storage.map(np.float32, (2, 2), access="discard") as array:
            ...     array[:] = 1.5
            >>> with storage.map(np.float32, access="read") as array:
            ...     float(array.sum())
            6.0
        """
        span = self._span
        if span is None:
            self._refuse()
        resolved = dtypes.resolve(dtype)
        extents = _checks.shape(shape, resolved.itemsize, span[2])
        return self._engine._map_manager._map(
            Region.of_bytes(span), span, resolved, extents, access, stream, after
        )

    def view(
        self,
        dtype: DTypeLike,
        shape: ShapeLike | None = None,
        *,
        strides: ShapeLike | None = None,
        offset: int | None = None,
    ) -> TensorView:
        """A typed view of the same memory, which it keeps alive. Does not block.

        Alone, `shape` is as for `map`. With `strides` or the `offset` of element 0, both in bytes, the shape
        is required and need not cover the storage. An element outside it raises `InvalidArgumentError`.

        Examples:
            >>> storage = engine.upload(np.arange(6, dtype=np.int32)).storage
            >>> storage.view(np.int32, (3,), strides=(8,), offset=4).download().tolist()
            [1, 3, 5]
        """
        lease, address, nbytes, read_only = span = self._bound()
        resolved = dtypes.resolve(dtype)
        if strides is None and offset is None:
            extents = _checks.shape(shape, resolved.itemsize, nbytes)
            return view_of(self._engine, Region(lease, address, read_only, resolved, extents), self, span)
        if shape is None:
            raise TypeError("a view with strides or an offset needs its shape")
        extents = _checks.extents(shape, resolved.itemsize)
        offset = _checks.optional_size(offset, "offset") or 0
        steps = None if strides is None else _checks.strides(strides, len(extents))
        region = Region(lease, address + offset, read_only, resolved, extents, steps)
        start, end = region.extent()
        if start < address or end > address + nbytes:
            raise InvalidArgumentError(
                f"shape {extents} with strides {region.strides} at offset {offset} reaches from byte "
                f"{start - address} to {end - address}, outside the storage's {nbytes}"
            )
        return view_of(self._engine, region)

    def use_on(self, stream: dm.Stream) -> None:
        """Declare that foreign kernels on `stream` use this memory; call it before launching them.

        From then on maps and downloads wait for that stream, and the memory is not reused before the
        stream has finished with it. Does not block.
        """
        lease = self._bound()[0]
        gate.declare(queue_of(core_of(lease), stream), lease)

    def give_to_allocator(self) -> None:
        """Declare that a framework's allocator divides this allocation, and uses its parts on any stream.

        Blocks until the work on the memory has ended. The caller keeps the storage for as long as the
        allocator has it, and after its drop the memory is reused only once the whole device has been idle.
        From now on, wrapping or importing a part also keeps the tensor that lies there.
        """
        lease = self._allocation("give_to_allocator")
        handover.to_framework_pool(core_of(lease), lease)
        lease.block.mark_noted()
        lease.block.suballocated = True

    def keep_during_sleep(self, ranges: Ranges) -> None:
        """Have even `Pool.sleep(keep=False)` save some of this allocation's bytes. Does not block.

        Each such sleep calls `ranges`, and those of earlier calls, for pairs of a start and an end address.
        Addresses outside the allocation are ignored, so that many allocations can share one function.
        """
        if not callable(ranges):
            raise TypeError(f"ranges must be callable, not {type(ranges).__name__}")
        lease = self._allocation("keep_during_sleep")
        lease.always_kept = (*getattr(lease, "always_kept", ()), ranges)

    def export_ipc(self) -> dm.IpcHandle:
        """A picklable handle that `Engine.open_ipc` opens in another process of the same user.

        The memory must come from `allocate(shareable=True)`. The handle keeps nothing alive: hold the
        storage until it has been opened. Blocks until all work on the memory has ended.
        """
        with _os.import_lock:
            from dnnl_mem.ipc.exporting import export

        return export(self._bound())

    def close(self) -> None:
        """Drop this reference. Views, maps, other aliases and queued work keep the memory alive."""
        self._closed_as = (self.nbytes, self.kind)
        self._span = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if (span := self._span) is None:
            state = "closed"
        else:
            lease, address, _, read_only = span
            tag = "" if lease.block.tag is None else f", tag {lease.block.tag!r}"
            state = (f"at {address:#x}" if address else "null") + (", read-only" if read_only else "") + tag
        return f"<MemoryStorage of {self.nbytes} {self.kind} bytes on {self._engine.info.name}, {state}>"

    def _grow(self, lease: Lease, nbytes: int) -> None:
        span = self._bound()
        if span[0] is lease and growing.prepare(span, nbytes):
            grown = (lease, span[1], nbytes, False)
            # No call between these, so Ctrl-C cannot part them. Another thread may have closed or rebound it.
            lease.block.nbytes = nbytes
            self._span = grown if self._span is span else self._span
            self._engine._map_manager._note_growth(span, grown)
            growing.announce(lease, span[2])

    def _allocation(self, call: str) -> Lease:
        lease, _, nbytes, _ = self._bound()
        if nbytes and not lease.origin.pooled:
            raise InvalidArgumentError(f"{call} needs memory that this engine has allocated, not borrowed")
        return lease

    def _bound(self) -> Span:
        span = self._span
        if span is None:
            self._refuse()
        span[0].check_alive()
        return span

    def _refuse(self) -> NoReturn:
        raise InvalidArgumentError("this storage is closed; keep it open, or keep a clone()")

    @property
    def _region(self) -> Region:
        return Region.of_bytes(self._span or self._refuse())

    def _sibling(self, span: Span) -> MemoryStorage:
        return bind(self._engine, span)


def bind(engine: dm.Engine, span: Span) -> MemoryStorage:
    storage = object.__new__(MemoryStorage)
    storage._engine = engine
    storage._span = span
    return storage
