"""One map: its claim on the memory, the image that may stand in for that, and its end.

    Mapping  ->  array  ->  OpenMap (the array's base)  ->  lease, staging

Invariants:

- An `OpenMap` never refers strongly to its array. Arrays are invisible to the cycle collector, so such a
  cycle would never be freed; and the array's death is how we learn that a map was dropped while open.
- An array cannot be revoked. So its `OpenMap` keeps the memory under it for as long as any slice lives: stale
  after unmap, never dangling.
- A map is open exactly while its claim is. The claim is released only after the edits have arrived, or once
  the memory's owner has moved it, so that they never can.
- A map that is dropped while open is ended at once, unless that would interrupt a call of ours. Then it stays
  open until the next call that could tell. A forked child leaves its edits to the parent, whose memory it
  may share.
- If the map's queue serves no finalizer, the map waits for it as it opens, and if dropped, ends on another.
"""

from __future__ import annotations

import sys
from _thread import RLock
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import ref

import numpy as np

from dnnl_mem._caller import finalizer, is_within, warn
from dnnl_mem.core.handles import EventHandle
from dnnl_mem.core.state import core_of
from dnnl_mem.errors import DeviceLostError, InvalidArgumentError, UnmappedWarning
from dnnl_mem.layout import host
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.pool.pools import new_array
from dnnl_mem.runtime import access, claims, cleanup
from dnnl_mem.runtime.claims import Claim
from dnnl_mem.runtime.context import release
from dnnl_mem.runtime.lease import Lease, Span
from dnnl_mem.runtime.queue import Queue

T = TypeVar("T")

_WRITES = {"read": False, "read_write": True, "discard": True}


class OpenMap(Claim):
    """The state of one map, and the base of its array."""

    __slots__ = (
        "__array_interface__",
        "__weakref__",
        "_after",
        "_lock",
        "_queue",
        "_readers",
        "_region",
        "handle",
        "image",
        "lease",
        "mode",
        "role",
        "span",
        "watch",
    )

    __array_interface__: dict[str, Any]
    lease: Lease | None
    role: str
    span: Span | None
    """The binding of the storage that was mapped, which may not be rebound meanwhile."""
    image: Lease | Array | None
    """What stands in for the memory: pinned staging, a pageable array, or `None` for a direct map."""
    handle: Callable[[], object]
    """Gives the user's `Mapping`, while there is one."""
    watch: ref[Array] | None
    _readers: tuple[Queue, ...]
    """The frameworks' queues that were current when it opened."""
    _after: access.After | None
    _region: Region | None
    _queue: Queue | None

    # `open` sets the fields, some of them while the copy is in flight.
    __init__ = object.__init__

    def open(
        self,
        region: Region,
        dtype: DType,
        shape: Shape,
        mode: str,
        queue: Queue,
        after: EventHandle | None,
        wrap: Callable[[OpenMap, Array], T],
    ) -> T:
        """Claim the region and wait for it. Return what `wrap` makes of the array."""
        self.writing = writing = mode == "read_write" or _writes(mode)
        self.lease = lease = region.lease
        if region.dense:
            self.start, self.end, self.detail = region.address, region.address + region.nbytes, None
        else:
            claimed = region.byte_set()
            self.start, self.end, self.detail = claimed.start, claimed.end, claimed.detail
        origin = lease.origin
        self.mode, self.role, self.context, self.handle = mode, "map", origin.context, bool
        self.watch = self.image = None
        core, image, strides, is_copying = core_of(lease), None, None, False
        try:
            access.open_map(self, region, queue, mode)
            if not region.nbytes or (origin.maps_directly and region.rows is None):
                access.wait_in_place(region, writing, queue, after)
                address, strides = region.address, None if region.dense else region.strides
            else:
                idle: set[object] = {queue}
                if region.dense or (not origin.maps_directly and core.router.packs(region)):
                    image = core.router.staging.take(
                        region.nbytes, None if mode == "discard" else queue, idle
                    )
                access.wait(region, writing, idle, after)
                if not queue.serves_finalizers:
                    queue.wait()
                if image is None:
                    address = self._load_pageable(region, queue, after)
                else:
                    self.image, address, is_copying = image, image.block.address, mode != "discard"
                    if is_copying:
                        core.router.queue_packed(queue, region, address, False)
            # The download takes microseconds even when tiny, so the rest is built while it runs.
            self._region, self._queue, self._after, self._lock = (
                region,
                queue,
                after and access.PASSED,
                RLock(),
            )
            self.__array_interface__ = host.interface(address, dtype, shape, strides, not writing)
            array, self._readers = np.asarray(self), core.frameworks.current()
            self.watch = ref(array, partial(_dropped, self))
            handle = wrap(self, array)
            if is_copying:
                queue.wait()
            return handle
        except BaseException:
            if is_copying:
                access.leave_on(queue, (region,), image)
            self.watch = self.image = None
            claims.table.remove(self)
            raise

    def close(self, write_back: bool, is_passed_on: bool = False, via: Queue | None = None) -> bool:
        """End the map if it is open. Return `False` if it had edits for bytes that have been moved.

        `is_passed_on` says that someone besides the caller may have the array. The edits go back `via` a
        queue, or else on the map's.
        """
        with self._lock:
            region, image, queue = self._region, self.image, self._queue
            if self.watch is None or region is None or queue is None:
                return True
            origin, wanted = region.lease.origin, write_back and self.writing
            arrived = not (wanted and origin.movable is not None and origin.has_moved())
            if wanted and arrived and image is not None:
                if via is None:
                    via = core_of(region.lease).service if queue.backlog.handed_back else queue
                elif self.mode == "discard" and queue.serves_finalizers:
                    # No download has waited for the work that was on the map's queue.
                    via.wait_for(queue)
                self._write_back(region, via)
            else:
                self._note_readers(region, queue, is_passed_on)
            claims.table.remove(self)
            self.watch = self.span = self._region = self._queue = self._after = self.detail = None
            self._readers = ()
            return arrived

    def finish(self) -> None:
        """End a map whose arrays have all died."""
        via = None
        if self.lease is not None and self._queue is not None and not self._queue.serves_finalizers:
            via, self._after = core_of(self.lease).side_queue, access.PASSED
        try:
            self.close(self not in claims.table.inherited, via=via)
        except DeviceLostError:
            self.close(False)
        self.lease = self.image = None

    def _load_pageable(self, region: Region, queue: Queue, after: EventHandle | None) -> int:
        self.image = image = new_array(region.shape, region.dtype)
        if self.mode != "discard":
            core_of(region.lease).router.move(queue, region, image, False, after)
        return host.address_of(image)

    def _write_back(self, region: Region, queue: Queue) -> None:
        router, image = core_of(region.lease).router, self.image
        access.wait_to_write_back(region, queue, self._after)
        if isinstance(image, Lease):
            try:
                router.queue_packed(queue, region, image.block.address, True)
                # The copy takes microseconds even when tiny, so this costs nothing here.
                self._note_readers(region, queue)
                queue.wait()
            except BaseException:
                access.leave_on(queue, (region,), image)
                raise
        elif image is not None:
            router.move(queue, region, image, True, self._after)
            queue.wait()

    def _note_readers(self, region: Region, queue: Queue, is_passed_on: bool = False) -> None:
        """A framework may have begun to read the array on a queue that was current at either end."""
        if (readers := core_of(region.lease).frameworks.current()) is not self._readers:
            readers += self._readers
        if type(image := self.image) is Lease:
            access.end_staged_map(region.lease, queue, readers, image)
        elif image is None and region.nbytes:
            access.end_direct_map(region.lease, queue, readers, self if is_passed_on else None)


def _writes(mode: object) -> bool:
    """Whether an access mode writes; raises if it is not one."""
    if not isinstance(mode, str):
        raise TypeError(f"access must be a string, not {type(mode).__name__}")
    if mode == "write":
        raise InvalidArgumentError(
            "access='write' is ambiguous: use 'read_write' to keep the bytes that you do not assign, "
            "or 'discard' if you will assign them all"
        )
    if mode not in _WRITES:
        raise InvalidArgumentError(f"access must be 'read', 'read_write' or 'discard', not {mode[:80]!r}")
    return _WRITES[mode]


@finalizer
def _dropped(state: OpenMap, _: object, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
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
        warn(
            f"a {state.mode} map of {what} was dropped without being unmapped, so its edits {fate}; use "
            "'with storage.map(...) as array' or call unmap()",
            UnmappedWarning,
        )
