"""Typed, strided memory under a lease.

Invariants:

- A region is never changed, and lies inside its lease's block.
- Its elements are ordered as NumPy's C order would; with `rows`, the first axis is that array of indices
  into a table of `row_limit` rows.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes, geometry, host, overlap
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, is_packed, packed_strides, reach
from dnnl_mem.layout.host import Array, address_of
from dnnl_mem.layout.indices import BadIndexError, Rows, basic_key
from dnnl_mem.runtime.claims import ByteSet
from dnnl_mem.runtime.lease import Lease, Span

BYTE = np.dtype(np.uint8)
_FEW_ROWS = 64
_new = object.__new__


class Region:
    """The elements of a storage or view: an address in a lease, a dtype, a shape and strides."""

    __slots__ = (
        "_ghost",
        "address",
        "dense",
        "dtype",
        "lease",
        "nbytes",
        "read_only",
        "row_limit",
        "rows",
        "shape",
        "strides",
    )

    _ghost: Array | None
    rows: Rows | None
    row_limit: int

    def __init__(
        self,
        lease: Lease,
        address: int,
        read_only: bool,
        dtype: DType,
        shape: Shape,
        strides: Shape | None = None,
    ) -> None:
        self.lease = lease
        self.address = address
        self.read_only = read_only
        self.dtype = dtype
        self.shape = shape
        self.strides = packed_strides(shape, dtype.itemsize) if strides is None else strides
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.dense = strides is None or is_packed(shape, strides, dtype.itemsize)
        self.rows = self._ghost = None

    @classmethod
    def of_bytes(cls, span: Span) -> Region:
        # Inlined for speed: every copy of a storage starts here.
        region = _new(cls)
        region.lease, region.address, region.nbytes, region.read_only = span
        region.dtype, region.shape, region.strides = BYTE, (span[2],), (1,)
        region.rows = region._ghost = None
        region.dense = True
        return region

    def ghost(self) -> Array:
        """The geometry as an array that must not be read: with `rows`, that of their whole table."""
        if self._ghost is None:
            self._ghost = geometry.ghost(self.address, self.dtype.itemsize, self._table_shape(), self.strides)
        return self._ghost

    def host_array(self) -> Array:
        """An array over host-accessible memory: with `rows`, over their whole table."""
        shape = self._table_shape()
        return host.array_at(self.address, self.dtype, shape, self.strides, self.lease, self.read_only)

    def like(self, ghost: Array) -> Region:
        """The elements of a view of our ghost."""
        # Inlined for speed: every slice comes through here.
        region = _new(Region)
        region.lease = self.lease
        region.read_only = self.read_only
        region.dtype = dtype = self.dtype
        region.shape = ghost.shape
        region.strides = ghost.strides
        region.nbytes = nbytes = ghost.nbytes
        region.address = address_of(ghost) if nbytes else self.address
        region.dense = ghost.flags.c_contiguous
        region.rows = None
        region._ghost = ghost
        if dtype.metadata:
            region.dtype = dtypes.of_part(dtype, region.address - self.address, ghost.shape, ghost.strides)
        return region

    def index(self, key: Any) -> Region:
        """NumPy's basic indexing."""
        ghost = self._ghost
        if type(key) is not slice:
            key = basic_key(key)
        try:
            return self.like((self.ghost() if ghost is None else ghost)[key])
        except (IndexError, OverflowError) as error:
            raise BadIndexError(str(error)) from None
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None

    def reshape(self, shape: tuple[Any, ...]) -> Region:
        ghost = (
            self.ghost()
            if self.dense
            else geometry.ghost(self.address, self.dtype.itemsize, self.shape, None)
        )
        try:
            packed = ghost.reshape(*shape)
        except ValueError as error:
            raise InvalidArgumentError(f"cannot reshape a view of shape {self.shape}: {error}") from None
        try:
            return self.like(packed if self.dense else self.ghost().reshape(packed.shape, copy=False))
        except ValueError:
            raise InvalidArgumentError(
                f"a view of shape {self.shape} and strides {self.strides} cannot become shape {packed.shape} "
                "without moving its elements; reshape its copy()"
            ) from None

    def transpose(self, axes: tuple[Any, ...]) -> Region:
        try:
            return self.like(self.ghost().transpose(*axes))
        except ValueError as error:
            refusal = BadIndexError if isinstance(error, IndexError) else InvalidArgumentError
            raise refusal(f"cannot transpose a view of shape {self.shape}: {error}") from None

    def broadcast(self, shape: Shape) -> Region:
        return self.like(geometry.broadcast(self.ghost(), shape))

    def reinterpret(self, dtype: DType) -> Region:
        """The same bytes as another type. If its size differs, the last axis changes, as in NumPy."""
        if dtype.itemsize == self.dtype.itemsize:
            return self.as_type(dtype)
        try:
            region = self.like(self.ghost().view(geometry.opaque(dtype.itemsize)))
        except ValueError as error:
            raise InvalidArgumentError(
                f"cannot view {self.dtype} {self.shape} of strides {self.strides} as {dtype}: {error}"
            ) from None
        region.dtype = dtype
        return region

    def retyped(self, dtype: DType, shape: Shape) -> Region:
        """The bytes of a dense region as another type and shape."""
        return Region(self.lease, self.address, self.read_only, dtype, shape)

    def select(self, rows: Rows) -> Region:
        """The given rows, which `check_rows` has passed."""
        region = Region(self.lease, self.address, self.read_only, self.dtype, (len(rows), *self.shape[1:]))
        region.strides, region.dense = self.strides, not region.nbytes
        region.rows, region.row_limit, region._ghost = rows, self.shape[0], self._ghost
        return region

    def as_type(self, dtype: DType) -> Region:
        """The same elements as another type of their size."""
        region = _new(Region)
        region.lease, region.address, region.read_only = self.lease, self.address, self.read_only
        region.shape, region.strides, region.nbytes = self.shape, self.strides, self.nbytes
        region.dtype, region.dense, region._ghost = dtype, self.dense, self._ghost
        region.rows = rows = self.rows
        if rows is not None:
            region.row_limit = self.row_limit
        return region

    def runs(self) -> tuple[list[int], int, Shape, Shape]:
        """The bytes as a checker takes them: where each row starts, and what lies from each start."""
        if self.dense:
            return [self.address], self.nbytes, (), ()
        if self.rows is None:
            return [self.address], self.dtype.itemsize, self.shape, self.strides
        starts = [self.address + row * self.strides[0] for row in self.rows.tolist()]
        return starts, self.dtype.itemsize, self.shape[1:], self.strides[1:]

    def check_writable(self, action: str) -> None:
        if self.read_only:
            raise InvalidArgumentError(f"cannot {action} read-only memory; take a copy() and write to that")
        if self.overlaps_itself():
            raise InvalidArgumentError(
                f"cannot {action} a view whose strides {self.strides} make elements overlap; write to a copy"
            )

    def extent(self) -> tuple[int, int]:
        """The lowest address touched and the end of the highest; for many rows, those of their table."""
        address, shape = self.address, self.shape
        if self.dense:
            return address, address + self.nbytes
        if self.rows is not None:
            ends = self.rows.tolist() if len(self.rows) <= _FEW_ROWS else (0, self.row_limit - 1)
            address, shape = address + min(ends) * self.strides[0], (max(ends) - min(ends) + 1, *shape[1:])
        low, high = reach(shape, self.strides, self.dtype.itemsize)
        return address + low, address + high

    def span(self) -> Span:
        start, end = self.extent()
        return self.lease, start, end - start, self.read_only

    def byte_set(self) -> ByteSet:
        start, end = self.extent()
        return ByteSet(start, end, None if self.dense else overlap.ElementSet(self.ghost, self.rows))

    def overlaps(self, other: Region) -> bool:
        mine, theirs = self.lease, other.lease
        if mine is not theirs and mine.origin.pooled and theirs.origin.pooled:
            return False
        (start, end), (other_start, other_end) = self.extent(), other.extent()
        return start < other_end and other_start < end and self.byte_set().overlaps(other.byte_set())

    def overlaps_itself(self) -> bool:
        """Whether two elements share bytes. A row that is listed twice counts once."""
        if self.rows is None or self.dense:
            return not self.dense and overlap.overlaps_itself(self.shape, self.strides, self.dtype.itemsize)
        if not overlap.overlaps_itself(self._table_shape(), self.strides, self.dtype.itemsize):
            return False
        if overlap.overlaps_itself(self.shape[1:], self.strides[1:], self.dtype.itemsize):
            return True
        # The rows of the table overlap, as sliding windows do, but those chosen may lie apart.
        table, rows = self.like(self.ghost()), np.unique(self.rows)
        half = len(rows) // 2
        first, second = table.select(rows[:half]), table.select(rows[half:])
        return half > 0 and (first.overlaps(second) or first.overlaps_itself() or second.overlaps_itself())

    def _table_shape(self) -> Shape:
        return self.shape if self.rows is None else (self.row_limit, *self.shape[1:])
