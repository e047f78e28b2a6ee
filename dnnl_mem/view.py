"""Typed, shaped views of a storage."""

from __future__ import annotations

import math

import numpy as np

import dnnl_mem as dm
from dnnl_mem._checks import ShapeLike
from dnnl_mem.core import copying
from dnnl_mem.core.handles import queue_after, queue_of
from dnnl_mem.core.state import core_of
from dnnl_mem.exchange.protocols import Exchangeable
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.dtypes import DType, DTypeLike
from dnnl_mem.layout.host import Array, Indices, keeping_packing
from dnnl_mem.layout.indices import Index, check_rows, refuse_repeats
from dnnl_mem.layout.region import Region
from dnnl_mem.map_manager import Mapping
from dnnl_mem.pool.pools import new_array
from dnnl_mem.runtime.lease import Span
from dnnl_mem.transfer import private

__all__ = ["TensorView"]

_new = object.__new__


class TensorView(Exchangeable):
    """A dtype, a shape and strides over memory, which it keeps alive even if its storage is closed.

    Made by `MemoryStorage.view`, and by `Engine.empty`, `upload`, `from_dlpack` and `load_safetensors`. A
    view is never rebound. Indexing, `reshape`, `transpose` and `view` neither copy nor block. A view whose
    elements overlap, as a stride of 0 makes them, can be read but not written.

    Examples:
        >>> matrix = engine.upload(np.arange(6).reshape(2, 3))
        >>> matrix.T[1:].download().tolist()
        [[1, 4], [2, 5]]
    """

    __slots__ = ("__weakref__", "_engine", "_region", "_span", "_storage")

    _engine: dm.Engine
    _region: Region
    # These two are made on first need, which keeps slicing quick.
    _span: Span | None
    _storage: dm.MemoryStorage | None
    _typed = True

    def __init__(self, *_: object) -> None:
        raise TypeError("a TensorView is made by engine.empty(), engine.upload() or storage.view()")

    @property
    def engine(self) -> dm.Engine:
        """The engine that made it."""
        return self._engine

    @property
    def storage(self) -> dm.MemoryStorage:
        """A storage over exactly the bytes that this view spans. Rebinding it leaves the view as it is."""
        storage, span = self._storage, self._spanned()
        if storage is None or storage._span is not span:
            storage = self._storage = self._engine._bind(span)
        return storage

    @property
    def data_handle(self) -> int:
        """The address of element 0. An address keeps nothing alive."""
        self._region.lease.check_alive()
        return self._region.address

    @property
    def dtype(self) -> DType:
        """The element type. Without `ml_dtypes`, bfloat16 and the float8 types show as unsigned integers."""
        return self._region.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._region.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance in bytes between neighbours on each axis."""
        return self._region.strides

    @property
    def nbytes(self) -> int:
        """The size of the elements, without any gaps."""
        return self._region.nbytes

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._region.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._region.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie end to end in C order."""
        return self._region.dense

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a view with no dimensions has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    __contains__ = None

    def __getitem__(self, key: Index | tuple[Index, ...]) -> TensorView:
        """A view of part of the same memory, by NumPy's rules for integers and slices."""
        # Inlined for speed.
        view = _new(TensorView)
        view._region = self._region.index(key)
        view._engine = self._engine
        view._span = view._storage = None
        return view

    def reshape(self, *shape: ShapeLike) -> TensorView:
        """A view of the same elements in another shape, which may hold one -1.

        It never copies: where NumPy's `reshape` would, this raises `InvalidArgumentError`.
        """
        return self._same_bytes(self._region.reshape(shape))

    def transpose(self, *axes: ShapeLike | None) -> TensorView:
        """A view of the same memory with its axes permuted; by default, reversed."""
        return self._same_bytes(self._region.transpose(axes))

    @property
    def T(self) -> TensorView:
        """A view of the same memory with its axes reversed."""
        return self.transpose()

    def view(self, dtype: DTypeLike) -> TensorView:
        """A view of the same bytes as another dtype. For another size, the last axis must be contiguous."""
        return self._same_bytes(self._region.reinterpret(dtypes.resolve(dtype)))

    def copy(self) -> TensorView:
        """A contiguous view of new, writable memory of the same kind and pool, with equal elements.

        The copy is queued on the storage's stream, after the work on it so far. It blocks when
        `Stream.copy` would.
        """
        engine = self._engine
        region = copying.duplicate(engine._open_core(), self._region)
        span = (region.lease, region.address, region.nbytes, False)
        return view_of(engine, region, engine._bind(span), span)

    def use_on(self, stream: dm.Stream) -> None:
        """Declare that foreign kernels on `stream` use this memory, as `MemoryStorage.use_on` does."""
        self.storage.use_on(stream)

    def map(
        self, *, access: str = "read_write", stream: dm.Stream | None = None, after: dm.Event | None = None
    ) -> Mapping:
        """Map the elements, as `MemoryStorage.map` does. The gaps of a strided view do not move."""
        region, span = self._region, self._span or self._spanned()
        return self._engine._map_manager._map(region, span, region.dtype, region.shape, access, stream, after)

    def map_rows(
        self,
        indices: Indices,
        *,
        access: str = "read_write",
        stream: dm.Stream | None = None,
        after: dm.Event | None = None,
    ) -> Mapping:
        """Map `view[indices]` as one packed array, moving only those rows; otherwise like `map`.

        Indices follow NumPy's rules. A `read_write` map refuses a repeated row, because it could lose an
        edit; in a `discard` map the last copy wins.

        Examples:
            >>> table = engine.upload(np.zeros((4, 2), np.int64))
            >>> with table.map_rows([3, 0]) as rows:
            ...     rows[:] = [[1, 2], [3, 4]]
            >>> table.download().tolist()
            [[3, 4], [0, 0], [0, 0], [1, 2]]
        """
        region = self._region
        rows = check_rows(indices, region.shape, "indices")
        if access == "read_write":
            refuse_repeats(rows.ravel())
        picked, shape = region.select(rows.ravel()), rows.shape + region.shape[1:]
        dtype = dtypes.of_part(region.dtype, 0, region.shape[1:], region.strides[1:])
        return self._engine._map_manager._map(picked, self._spanned(), dtype, shape, access, stream, after)

    def download(
        self, out: Array | None = None, *, stream: dm.Stream | None = None, after: dm.Event | None = None
    ) -> Array:
        """Copy the elements into `out`, or into a new array that the caller owns, and return it.

        The copy runs on `stream`. Blocks until all work on the memory has ended and the array is filled.
        `after` is as for `MemoryStorage.map`.

        Examples:
            >>> engine.upload(np.arange(6))[::2].download()
            array([0, 2, 4])
        """
        region = self._region
        core = core_of(region.lease)
        if after is None:
            queue = core.queue_for(region.lease) if stream is None else queue_of(core, stream)
        else:
            queue = queue_after(core, stream, after)
        if out is None:
            out = keeping_packing(new_array(region.shape, dtypes.native(region.dtype)))
        elif isinstance(out, Exchangeable):
            raise TypeError("out must be a NumPy array or a buffer; for a storage or view, use stream.copy()")
        is_plain = after is None and type(out) is np.ndarray
        if not (is_plain and private.move(queue, core.router, region, out, False)):
            copying.copy(core, queue, out, self, "out", after)
        return out

    def __repr__(self) -> str:
        region = self._region
        strides = "" if region.dense else f" strides {region.strides}"
        return (
            f"<TensorView {dtypes.name_of(region.dtype)} {region.shape}{strides}, "
            f"{region.lease.origin.kind} memory at {region.address:#x} on {self._engine.info.name}>"
        )

    def _spanned(self) -> Span:
        if self._span is None:
            self._span = self._region.span()
        return self._span

    def _same_bytes(self, region: Region) -> TensorView:
        # Inlined for speed.
        view = _new(TensorView)
        view._engine, view._region, view._storage, view._span = (
            self._engine,
            region,
            self._storage,
            self._span,
        )
        return view


def view_of(
    engine: dm.Engine, region: Region, storage: dm.MemoryStorage | None = None, span: Span | None = None
) -> TensorView:
    """`storage` is one over exactly the region's bytes, whose binding was `span`."""
    view = _new(TensorView)
    view._engine, view._region, view._storage, view._span = engine, region, storage, span
    return view
