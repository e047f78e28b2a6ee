"""Mapping memory into NumPy arrays, and finding the maps that are open. `core/maps.py` has their rules."""

from __future__ import annotations

import sys
from types import TracebackType
from weakref import ref

import numpy as np

import dnnl_mem as dm
from dnnl_mem.core.handles import EventHandle, queue_after, queue_of
from dnnl_mem.core.maps import OpenMap
from dnnl_mem.core.state import Core, core_of
from dnnl_mem.drivers.base import Unique
from dnnl_mem.errors import Error, InvalidArgumentError, MapError, UnsupportedError
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.host import Array
from dnnl_mem.layout.region import Region
from dnnl_mem.runtime import claims
from dnnl_mem.runtime.claims import ByteSet
from dnnl_mem.runtime.context import Context
from dnnl_mem.runtime.lease import Span

__all__ = ["MapManager", "Mapping"]


class Mapping(Unique):
    """An open map of memory into a NumPy array; as a context manager it yields the array and unmaps.

    Made by `MemoryStorage.map`, `TensorView.map` and `TensorView.map_rows`. It keeps the memory alive. When a
    `with` body raises, a `read_write` map still writes back, and a `discard` map leaves the bytes undefined.

    If it and its arrays are dropped while open, the edits are written back, with an `UnmappedWarning`, and
    the drop blocks until they arrive. If that falls within a call of ours, as a garbage collection may, the
    next map, copy, fill, export or `trim` does it first.

    Examples:
        >>> view = engine.upload(np.arange(3))
        >>> mapping = view.map()
        >>> mapping.array[0] = 9
        >>> mapping.unmap()
        >>> view.download()
        array([9, 1, 2])
    """

    __slots__ = ("__weakref__", "_array", "_manager", "_map")

    _array: Array | None
    _manager: MapManager
    _map: OpenMap | None

    def __init__(self) -> None:
        raise TypeError("a Mapping is made by storage.map() or view.map()")

    @property
    def array(self) -> Array:
        """The mapped array. After unmap it is read-only and may be stale, but it never dangles."""
        if self._array is None:
            raise MapError("this mapping has been unmapped; map the storage again")
        return self._array

    def unmap(self, *, stream: dm.Stream | None = None) -> None:
        """End the map. Edits are copied back on `stream`, or else the map's; this blocks until they arrive.

        A second call does nothing. If the copy fails or is interrupted the map stays open, with its
        edits, for another try; our errors carry it as `.mapping`. If the memory is a torch tensor's, which
        has moved its bytes meanwhile, a writing map ends and raises `InvalidArgumentError`.
        """
        self._manager._close(self, True, 0, stream)

    def __enter__(self) -> Array:
        return self.array if self._array is None else self._array

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._manager._close(self, kind is None or (self._map is not None and self._map.mode != "discard"), 1)

    def __repr__(self) -> str:
        state, array = self._map, self._array
        if state is None or array is None:
            return "<Mapping, unmapped>"
        how = "direct" if state.image is None else "staged"
        return f"<Mapping {state.mode} {array.dtype} {array.shape} at {state.start:#x}, {how}>"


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

    def unmap(self, array: Array | None, *, stream: dm.Stream | None = None) -> None:
        """End the mapping that gave `array`, as `Mapping.unmap` does; raise `MapError` if none is open.

        Unmapping `None` does nothing.
        """
        if array is None:
            return
        if not isinstance(array, np.ndarray):
            raise TypeError(f"unmap takes the mapped array, not {type(array).__name__}")
        state: object = array
        while isinstance(state, np.ndarray):
            state = state.base
        ours = isinstance(state, OpenMap) and state in claims.table.open and state.context is self._context()
        mapping = self._handle(state) if ours and isinstance(state, OpenMap) else None
        if mapping is None:
            raise MapError("this array does not come from a map that is open on this engine")
        if array.nbytes != mapping.array.nbytes or host.address_of(array) != host.address_of(mapping.array):
            raise MapError("this is only a part of a mapped array; pass the whole array that map() gave")
        mapping.unmap(stream=stream)

    def __repr__(self) -> str:
        return f"<MapManager of {self._device}, {len(self._open())} open>"

    @classmethod
    def _of(cls, core: Core) -> MapManager:
        manager = object.__new__(cls)
        # Held weakly: only open maps should keep the driver from closing.
        manager._context, manager._device, manager._failed = ref(core.context), core.driver.info.name, {}
        return manager

    def _open(self) -> list[OpenMap]:
        context = self._context()
        return [
            each for each in claims.table.open.copy() if isinstance(each, OpenMap) and each.context is context
        ]

    def _is_mapped(self, span: Span) -> bool:
        _, start, nbytes, _ = span
        near = claims.table.near(ByteSet(start, start + nbytes), True) if nbytes else self._open()
        return any(isinstance(state, OpenMap) and state.span is span for state in near)

    def _note_growth(self, span: Span, grown: Span) -> None:
        """A storage that has grown is still mapped."""
        if self._is_mapped(span):
            for state in self._open():
                state.span = grown if state.span is span else state.span

    def _map(
        self,
        region: Region,
        span: Span,
        dtype: DType,
        shape: tuple[int, ...],
        mode: str,
        stream: object,
        after: EventHandle | None,
    ) -> Mapping:
        """Map a region, which lies within the storage that is bound to `span`, as an array of this type."""
        if dtype.metadata and mode != "read" and dtypes.is_stand_in(dtype):
            raise UnsupportedError(
                f"NumPy has no {dtypes.name_of(dtype)}, so it would compute on the bits as integers; "
                f"run `pip install ml_dtypes`, or to edit the bits, map the memory as {dtype.name!r}"
            )
        core = core_of(region.lease)
        if after is None:
            queue = core.queue_for(region.lease) if stream is None else queue_of(core, stream)
        else:
            queue = queue_after(core, stream, after)
        state: OpenMap = OpenMap()
        state.span = span
        return state.open(region, dtype, shape, mode, queue, after, self._new_handle)

    def _close(self, mapping: Mapping, write_back: bool, names: int, stream: object = None) -> None:
        """`names` is how many references the caller is known to have to the array, as `with` makes one."""
        state, array = mapping._map, mapping._array
        if state is None or array is None or (lease := state.lease) is None:
            return
        queue = None if stream is None else queue_of(core_of(lease), stream)
        try:
            if state.context.forked:
                state.context.check_process()
            # Besides the mapping's reference, this call has as many to the array as to a new object.
            new = object()
            is_passed_on = state.image is None and sys.getrefcount(array) - sys.getrefcount(new) - 1 > names
            arrived = state.close(write_back, is_passed_on, queue)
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

    def _handle(self, state: OpenMap) -> Mapping | None:
        """The map's `Mapping`: a new one if the user kept only the array. `None` while it opens or ends."""
        array = None if state.watch is None else state.watch()
        if array is None:
            return None
        mapping = state.handle()
        return mapping if isinstance(mapping, Mapping) else self._new_handle(state, array)

    def _new_handle(self, state: OpenMap, array: Array) -> Mapping:
        mapping = object.__new__(Mapping)
        mapping._manager, mapping._map, mapping._array = self, state, array
        state.handle = ref(mapping)
        return mapping
