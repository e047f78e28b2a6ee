"""Mapping memory into NumPy arrays, and keeping track of the maps that are open.

    Mapping  ->  array  ->  _Map (the array's base)  ->  lease, staging

Invariants:

- A `_Map` never refers strongly to its array. Arrays are invisible to the cycle collector, so such a cycle
  would never be freed; and the array's death is how we learn that a map was dropped while open.
- An array cannot be revoked. So its `_Map` keeps the memory under it for as long as any slice lives: stale
  after unmap, never dangling.
- A map is open exactly while its claim is. The claim is released only after the edits have arrived, or once
  the memory's owner has moved it, so that they never can.
- A map that is dropped while open is ended at once, unless that would interrupt a call of ours. Then it stays
  open until the next call that could tell. A forked child leaves its edits to the parent, whose memory it
  may share.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any
from weakref import ref

import numpy as np

from dnnl_mem._caller import is_within
from dnnl_mem.core.bypass import bypass
from dnnl_mem.core.handles import EventHandle, queue_after, queue_of
from dnnl_mem.core.state import Core, check_writable, core_of
from dnnl_mem.drivers.base import Direction, Unique
from dnnl_mem.errors import DeviceLostError, Error, InvalidArgumentError, MapError, UnmappedWarning
from dnnl_mem.layout import host
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import new_array
from dnnl_mem.runtime import claims, cleanup, ordering, reach
from dnnl_mem.runtime.claims import Claim, Footprint
from dnnl_mem.runtime.context import Context, release
from dnnl_mem.runtime.lease import Lease, Span, check_awake
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer.staging import note_readers

__all__ = ["MapManager", "Mapping"]

_UP, _DOWN = Direction.HOST_TO_DEVICE, Direction.DEVICE_TO_HOST
_WRITES = {"read": False, "read_write": True, "discard": True}


def writes(access: object) -> bool:
    """Whether an access mode writes; raises if it is not one."""
    if not isinstance(access, str):
        raise TypeError(f"access must be a string, not {type(access).__name__}")
    if access == "write":
        raise InvalidArgumentError(
            "access='write' is ambiguous: use 'read_write' to keep the bytes that you do not assign, "
            "or 'discard' if you will assign them all"
        )
    if access not in _WRITES:
        raise InvalidArgumentError(f"access must be 'read', 'read_write' or 'discard', not {access[:80]!r}")
    return _WRITES[access]


class _Map(Claim):
    """The state of one map, and the base of its array."""

    __slots__ = (
        "__array_interface__",
        "__weakref__",
        "access",
        "handle",
        "image",
        "lease",
        "lock",
        "queue",
        "readers",
        "region",
        "role",
        "span",
        "vouched",
        "watch",
    )

    __array_interface__: dict[str, Any]
    access: str
    lease: Lease | None
    role: str
    span: Span | None
    """The binding of the storage that was mapped, which may not be rebound meanwhile."""
    region: Region | None
    """What is mapped, unless it is simply the bytes of the claim."""
    image: Lease | Array | None
    """What stands in for the memory: pinned staging, a pageable array, or `None` for a direct map."""
    queue: Queue | None
    readers: tuple[Queue, ...]
    """The frameworks' queues that were current when it opened."""
    vouched: bool
    """It was opened with `after`, so the caller has vouched for all other work."""
    lock: threading.RLock
    handle: ref[Mapping]
    watch: ref[Array] | None

    # Maps are built field by field, while their copy is in flight.
    __init__ = object.__init__

    def close(self, write_back: bool, is_passed_on: bool = False) -> bool:
        """End the map if it is open. Return `False` if it had edits for bytes that have been moved.

        `is_passed_on` says that someone besides the caller may have the array.
        """
        with self.lock:
            lease, image, queue = self.lease, self.image, self.queue
            if self.watch is None or lease is None or queue is None:
                return True
            core, wanted = core_of(lease), write_back and self.writing
            arrived = not (wanted and lease.origin.has_moved())
            if wanted and arrived and image is not None:
                self._write_back(core, lease, queue, image)
            else:
                self._note_readers(core, lease, queue, is_passed_on)
            core.claims.remove(self)
            self.watch = self.span = self.region = self.queue = self.detail = None
            self.readers = ()
            return arrived

    def finish(self) -> None:
        """End a map whose arrays have all died."""
        try:
            self.close(self not in claims.table.inherited)
        except DeviceLostError:
            self.close(False)
        self.lease = self.image = None

    def _note_readers(self, core: Core, lease: Lease, queue: Queue, is_passed_on: bool = False) -> None:
        """A framework may have begun to read the array on a queue that was current at either end."""
        if (readers := core.frameworks.current()) is not self.readers:
            readers += self.readers
        if type(image := self.image) is Lease:
            note_readers(image, lease, queue, readers)
        elif image is None and self.start != self.end:
            ordering.end_direct_map(core.frameworks, lease, queue, readers, self if is_passed_on else None)

    def _write_back(self, core: Core, lease: Lease, queue: Queue, image: Lease | Array) -> None:
        region = self.region
        if queue.backlog.handed_back:
            queue = core.service
        if queue.is_captured():
            queue.refuse_capture("copy a map's edits back on it")
        if not self.vouched:
            # A framework may have queued more while the map was open.
            reach.wait(lease, True, (queue,))
        try:
            if not isinstance(image, Lease):
                assert region is not None
                core.mover.upload(queue, region, image)
            elif region is None:
                core.driver.copy(queue.handle, self.start, image.block.address, self.end - self.start, _UP)
            else:
                core.mover.queue_staged(queue, region, image.block.address, _UP)
            # The copy takes microseconds even when tiny, so this costs nothing here.
            self._note_readers(core, lease, queue)
            queue.wait()
        except DeviceLostError:
            raise
        except BaseException:
            queue.keep((image, lease))
            raise


class Mapping(Unique):
    """An open map of memory into a NumPy array; as a context manager it yields the array and unmaps.

    Made by `MemoryStorage.map`, `TensorView.map` and `TensorView.map_rows`. It keeps the memory alive.
    If it and its arrays are dropped while open, the edits are written back, with an `UnmappedWarning`.
    """

    __slots__ = ("__weakref__", "_array", "_manager", "_map")

    _array: Array | None
    _manager: MapManager
    _map: _Map | None

    def __init__(self) -> None:
        raise TypeError("a Mapping is made by storage.map() or view.map()")

    @property
    def array(self) -> Array:
        """The mapped array. After unmap it is read-only and may be stale, but it never dangles."""
        if self._array is None:
            raise MapError("this mapping has been unmapped; map the storage again")
        return self._array

    def unmap(self) -> None:
        """End the map. Edits are copied back on the map's stream, and this blocks until they arrive.

        A second call does nothing. If the copy fails or is interrupted the map stays open, with its
        edits, for another try; our errors carry it as `.mapping`. If the memory is a torch tensor's, which
        has moved its bytes meanwhile, a writing map ends and raises `InvalidArgumentError`.
        """
        self._manager._close(self, True, 0)

    def __enter__(self) -> Array:
        return self.array if self._array is None else self._array

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._manager._close(
            self, kind is None or (self._map is not None and self._map.access != "discard"), 1
        )

    def __repr__(self) -> str:
        state, array = self._map, self._array
        if state is None or array is None:
            return "<Mapping, unmapped>"
        how = "direct" if state.image is None else "staged"
        return f"<Mapping {state.access} {array.dtype} {array.shape} at {state.start:#x}, {how}>"


class MapManager(Unique):
    """The open maps of one engine, as `engine.map_manager`."""

    __slots__ = ("_context", "_device", "_failed")

    _context: ref[Context]
    _device: str
    _failed: dict[Mapping, None]

    def __init__(self, *_: object) -> None:
        raise TypeError("a MapManager is not made by hand; use engine.map_manager")

    def mappings(self) -> list[Mapping]:
        """The open mappings, oldest first."""
        return [mapping for state in self._open() if (mapping := self._handle(state)) is not None]

    def unmap(self, array: Array) -> None:
        """End the mapping that gave `array`, as `Mapping.unmap` does; raise `MapError` if none is open."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"unmap takes the mapped array, not {type(array).__name__}")
        state: object = array
        while isinstance(state, np.ndarray):
            state = state.base
        ours = isinstance(state, _Map) and state in claims.table.open and state.context is self._context()
        mapping = self._handle(state) if ours and isinstance(state, _Map) else None
        if mapping is None:
            raise MapError("this array does not come from a map that is open on this engine")
        if array.nbytes != mapping.array.nbytes or host.address_of(array) != host.address_of(mapping.array):
            raise MapError("this is only a part of a mapped array; pass the whole array that map() gave")
        mapping.unmap()

    def __repr__(self) -> str:
        return f"<MapManager of {self._device}, {len(self._open())} open>"

    @classmethod
    def _of(cls, core: Core) -> MapManager:
        manager = object.__new__(cls)
        # Held weakly: only open maps should keep the driver from closing.
        manager._context, manager._device, manager._failed = ref(core.context), core.driver.info.name, {}
        return manager

    def _open(self) -> list[_Map]:
        context = self._context()
        return [
            each for each in claims.table.open.copy() if isinstance(each, _Map) and each.context is context
        ]

    def _is_mapped(self, span: Span) -> bool:
        _, start, nbytes, _ = span
        near = claims.table.near(Footprint(start, start + nbytes), True) if nbytes else self._open()
        return any(isinstance(state, _Map) and state.span is span for state in near)

    def _note_growth(self, span: Span, grown: Span) -> None:
        """A storage that has grown is still mapped."""
        if self._is_mapped(span):
            for state in self._open():
                state.span = grown if state.span is span else state.span

    def _map(
        self,
        span: Span,
        dtype: DType,
        shape: tuple[int, ...],
        access: str,
        stream: object,
        after: EventHandle | None,
        region: Region | None = None,
    ) -> Mapping:
        """Map the bytes of `span`; or `region`, which is then not dense and lies within them."""
        lease, address, nbytes, read_only = span
        origin = lease.origin
        core = core_of(lease)
        if after is None:
            queue = core.queue_for(lease) if stream is None else queue_of(core, stream)
        else:
            queue = queue_after(core, stream, after)
        state = _Map()
        state.writing = writing = access == "read_write" or writes(access)
        if core.context.forked or lease.block.watch() is not lease or origin.suspect:
            core.check_usable(lease, nbytes, "map")
        if writing and (read_only or region is not None):
            check_writable(region or Region.of_bytes(span), f"map for {access}")
        if queue.is_captured():
            queue.refuse_capture("map on it")
        if region is None:
            state.start, state.end, state.detail = address, address + nbytes, None
        else:
            footprint, nbytes = region.footprint(), region.nbytes
            state.start, state.end, state.detail = footprint.start, footprint.end, footprint.detail
        state.lease, state.span, state.role, state.context = lease, span, "map", core.context
        state.watch = state.image = None
        strides, downloading, copied_on = None, False, None if access == "discard" else queue
        idle: list[Queue] = []
        try:
            core.claims.finish_dropped()
            with core.claims.lock:
                core.claims.add(state)
                check_awake(lease)
            if after is not None:
                after.wait()
                lease = bypass(lease, queue)
                region = region and region.under(lease)
            if not nbytes:
                pass
            elif origin.maps_directly and (region is None or region.rows is None):
                ordering.wait_for_users(lease, queue, writing)
                if region is not None:
                    address, strides = region.address, region.strides
                if (checker := core.driver.checker) is not None:
                    run, axes = (nbytes, ()) if region is None else (dtype.itemsize, shape)
                    checker.touch([address], run, axes, strides or (), writing)
            elif region is None and (staging := core.mover.staging.take(nbytes, copied_on, idle)) is not None:
                state.image = staging
                ordering.wait_for_others(lease, queue, writing, idle)
                source, address = address, staging.block.address
                if copied_on is not None:
                    downloading = True
                    core.driver.copy(queue.handle, address, source, nbytes, _DOWN)
            else:
                region = region or Region(lease, address, read_only, dtype, shape)
                address, downloading = self._stage(state, region, queue, access != "discard")
            # The download takes microseconds even when tiny, so the rest is built while it runs.
            state.access, state.region, state.queue, state.lock = access, region, queue, threading.RLock()
            state.__array_interface__ = host.interface(address, dtype, shape, strides, not writing)
            array = np.asarray(state)
            mapping = self._new_handle(state, array)
            state.readers, state.vouched = core.frameworks.current(), after is not None
            state.watch = ref(array, partial(_dropped, state))
            if downloading:
                queue.wait()
            return mapping
        except BaseException:
            if state.image is not None:
                queue.keep((state.image, lease))
            state.watch = state.image = None
            core.claims.remove(state)
            raise

    def _stage(self, state: _Map, region: Region, queue: Queue, download: bool) -> tuple[int, bool]:
        """Give a map of any region an image; return its address, and whether a download is in flight."""
        mover = core_of(region.lease).mover
        pinned = not (region.dense or region.lease.origin.maps_directly) and mover.stages_whole(region)
        staging = mover.staging.take(region.nbytes, queue if download else None) if pinned else None
        ordering.wait_for_others(region.lease, queue, state.writing)
        if staging is not None:
            state.image = staging
            if download:
                mover.queue_staged(queue, region, staging.block.address, _DOWN)
            return staging.block.address, download
        state.image = image = new_array(region.shape, region.dtype)
        if download:
            mover.download(queue, image, region)
        return host.address_of(image), False

    def _close(self, mapping: Mapping, write_back: bool, names: int) -> None:
        """`names` is how many references the caller is known to have to the array, as `with` makes one."""
        state, array = mapping._map, mapping._array
        if state is None or array is None or (lease := state.lease) is None:
            return
        try:
            if state.context.forked:
                state.context.check_process()
            # Besides the mapping's reference, this call has as many to the array as to a new object.
            new = object()
            arrived = state.close(write_back, sys.getrefcount(array) - sys.getrefcount(new) - 1 > names)
        except BaseException as error:
            if state in claims.table.open:
                self._failed[mapping] = None
                if isinstance(error, Error):
                    error.mapping = mapping
            raise
        mapping._map = mapping._array = None
        array.setflags(write=False)
        if self._failed:
            self._failed.pop(mapping, None)
        if state.image is None:
            state.role = "mapped array"
            core_of(lease).holders.add(state)
        else:
            state.lease = None
        if not arrived:
            raise InvalidArgumentError(
                f"the map of {state} has ended, but the tensor moved its bytes while it was open; the edits "
                "are still in the mapped array, so copy that into the tensor"
            )

    def _handle(self, state: _Map) -> Mapping | None:
        """The map's `Mapping`: a new one if the user kept only the array. `None` while it opens or ends."""
        watch = getattr(state, "watch", None)
        array = None if watch is None else watch()
        return None if array is None else state.handle() or self._new_handle(state, array)

    def _new_handle(self, state: _Map, array: Array) -> Mapping:
        mapping = object.__new__(Mapping)
        mapping._manager, mapping._map, mapping._array = self, state, array
        state.handle = ref(mapping)
        return mapping


def _dropped(state: _Map, _: object, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """The last array of an open map has died."""
    if finalizing() or state.watch is None:
        return
    if state in claims.table.inherited:
        claims.table.remove(state)
        return
    what, context, lease = str(state), state.context, state.lease
    is_lost = lease is not None and lease.origin.has_moved()
    try:
        if state.image is None or not state.writing or not is_within("dnnl_mem", skip=1):
            release(state.finish)
    finally:
        if state.watch is not None:
            claims.table.dropped[state] = None
            cleanup.retry_later(context, state.finish)
    if state.writing:
        fate = (
            "are lost, because the tensor has moved its bytes" if is_lost else "were written back only then"
        )
        warnings.warn(
            f"a {state.access} map of {what} was dropped without being unmapped, so its edits {fate}; use "
            "'with storage.map(...) as array' or call unmap()",
            UnmappedWarning,
            stacklevel=2,
        )
