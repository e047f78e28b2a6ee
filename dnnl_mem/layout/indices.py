"""Indices as NumPy means them: the keys that give a view, and lists of rows."""

from __future__ import annotations

from types import EllipsisType, NoneType
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from dnnl_mem import _checks
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout.geometry import Shape

Index = SupportsIndex | slice | EllipsisType | None
"""An index for one axis that gives a view, not a copy."""
Rows = NDArray[np.int64]
_BASIC = frozenset({int, slice, EllipsisType, NoneType})


class BadIndexError(InvalidArgumentError, IndexError):
    """An index or axis is out of range. NumPy users catch the one base, ours the other."""


def basic_key(key: object) -> tuple[Any, ...]:
    """The key in a form for which NumPy gives a view, and reads no element."""
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if type(part) not in _BASIC:
            parts = tuple(map(_basic_index, parts))
            break
    return parts if ... in parts else (*parts, ...)


def _basic_index(part: Any) -> Any:
    if type(part) in _BASIC:
        return part
    try:
        return _checks.integer(part, "an index")
    except TypeError:
        raise TypeError(
            f"a view takes integers and slices, not {type(part).__name__}; "
            "use map_rows or copy_rows for a list of rows"
        ) from None


def check_rows(indices: Any, shape: Shape, name: str) -> Rows:
    """Row indices as NumPy means them, made non-negative, in an array of our own of any shape."""
    if not shape:
        raise InvalidArgumentError(f"{name} needs at least one dimension to index")
    count = shape[0]
    if isinstance(indices, slice):
        return np.arange(*indices.indices(count), dtype=np.int64)
    if isinstance(indices, tuple) and any(np.ndim(part) for part in indices):
        raise InvalidArgumentError(
            f"{name} is a tuple of arrays, which to NumPy indexes several axes; give one list of rows"
        )
    try:
        given = np.asarray(indices)
    except ValueError:
        raise InvalidArgumentError(f"{name} must form an array, but is ragged") from None
    if given.dtype.kind == "O" and all(type(index) is int for index in given.flat):
        raise _out_of_range(max(given.flat, key=abs), name, count)
    if given.dtype.kind not in "iub" and given.size:
        raise TypeError(f"{name} must be integers or a boolean mask, not {given.dtype}")
    if given.dtype.kind == "b":
        if given.shape != (count,):
            raise BadIndexError(f"{name} is a mask of shape {given.shape} for {count} rows")
        return np.flatnonzero(given)
    if not given.size:
        return np.zeros(given.shape, np.int64)
    rows = given.astype(np.int64, "C").ravel()
    # Read as unsigned, a negative index is huge, so one pass clears the common case.
    if np.maximum.reduce(rows.view(np.uint64)) >= count:
        lowest, highest = int(given.min()), int(given.max())
        if lowest < -count or highest >= count:
            raise _out_of_range(highest if highest >= count else lowest, name, count)
        rows[rows < 0] += count
    return rows.reshape(given.shape)


def last_places(rows: Rows) -> Rows | None:
    """Where in the list each row is named for the last time; `None` if no row is repeated."""
    ordered = np.sort(rows)
    if not np.count_nonzero(ordered[1:] == ordered[:-1]):
        return None
    return np.sort(len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1])


def refuse_repeats(rows: Rows) -> None:
    """For a read-write map, where an edit to one copy of a row would be lost under another."""
    if (places := last_places(rows)) is not None:
        raise InvalidArgumentError(
            f"row {np.delete(rows, places)[0]} is repeated, so a read_write map could lose an edit to it; "
            "map np.unique(indices), or assign with access='discard', where the last copy of a row wins"
        )


def _out_of_range(index: int, name: str, count: int) -> BadIndexError:
    return BadIndexError(f"index {_checks.shown(index)} in {name} is out of range for {count} rows")
