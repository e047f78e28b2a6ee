"""Checking arguments at the public boundary. ctypes would silently wrap an integer that is out of range."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from dnnl_mem.drivers.base import Kind, Priority
from dnnl_mem.errors import InvalidArgumentError

ShapeLike = SupportsIndex | Sequence[SupportsIndex]
"""An integer, or a sequence of integers."""

MAX_SIZE = (1 << 63) - 1
MAX_ALIGNMENT = 64 << 10
ALIGNMENTS = frozenset([0, *(1 << bits for bits in range(MAX_ALIGNMENT.bit_length()))])
_MAX_DIMENSIONS = 64
_NO_BYTES = np.dtype([])
_KINDS: dict[str, Kind] = {kind.value: kind for kind in Kind}


def integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be an integer, not {type(value).__name__}")


def size(value: Any, name: str) -> int:
    number = integer(value, name)
    if not 0 <= number <= MAX_SIZE:
        raise InvalidArgumentError(f"{name} must be from 0 to 2**63 - 1, not {shown(number)}")
    return number


def optional_size(value: Any, name: str) -> int | None:
    return None if value is None else size(value, name)


def handle(value: Any, name: str) -> int:
    number = integer(value, name)
    if not 0 <= number < 1 << 64:
        raise InvalidArgumentError(f"{name} must be from 0 to 2**64 - 1, not {shown(number)}")
    return number


def alignment(value: Any) -> int:
    number = integer(value, "alignment")
    if number not in ALIGNMENTS:
        raise InvalidArgumentError(
            f"alignment must be 0 or a power of two up to {MAX_ALIGNMENT}, not {shown(number)}"
        )
    return number


def kind(value: Any) -> Kind:
    if not isinstance(value, str):
        raise TypeError(f"kind must be a string or a Kind, not {type(value).__name__}")
    try:
        return _KINDS[value]
    except KeyError:
        raise InvalidArgumentError(f"kind must be 'host', 'device' or 'shared', not {value[:80]!r}") from None


def priority(value: Any) -> Priority:
    instance(value, str, "priority")
    try:
        return Priority(value)
    except ValueError:
        raise InvalidArgumentError(
            f"priority must be 'high', 'normal' or 'low', not {value[:80]!r}"
        ) from None


def flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return bool(value)


def instance(value: Any, expected: type, name: str) -> None:
    if not isinstance(value, expected):
        article = "an" if expected.__name__[0] in "AEIOU" else "a"
        raise TypeError(f"{name} must be {article} {expected.__name__}, not {type(value).__name__}")


def shape(value: Any, itemsize: int, nbytes: int) -> tuple[int, ...]:
    """The shape, with any -1 filled in, whose items cover exactly `nbytes`."""
    if value is None:
        if nbytes % itemsize:
            raise InvalidArgumentError(
                f"the storage's {nbytes} bytes are not a whole number of {itemsize}-byte items; "
                "change the dtype, or take a sub_storage"
            )
        return (nbytes // itemsize,)
    if type(value) is tuple and len(value) <= _MAX_DIMENSIONS:
        covered = itemsize
        for extent in value:
            if type(extent) is not int or extent <= 0:
                break
            covered *= extent
        else:
            if covered == nbytes:
                return value
    given = _integers(value, "shape", "dimension of a shape")
    # NumPy would take any negative number for -1.
    if min(given, default=0) < -1 or given.count(-1) > 1:
        raise InvalidArgumentError(f"shape {_listed(given)} may hold one -1 and no other negative number")
    if nbytes % itemsize == 0:
        with contextlib.suppress(ValueError):
            # The array's items have no size, so it takes no memory. `extents` bounds an empty shape.
            found = np.empty(nbytes // itemsize, _NO_BYTES).reshape(given).shape
            return found if nbytes else extents(found, itemsize)
    raise InvalidArgumentError(
        f"shape {_listed(given)} of {itemsize}-byte items does not cover the storage's {nbytes} bytes "
        "exactly; change the shape or dtype, or take a sub_storage"
    )


def extents(value: Any, itemsize: int) -> tuple[int, ...]:
    """A shape with no -1, of an array whose size and strides are within range."""
    if type(value) is tuple and len(value) <= _MAX_DIMENSIONS:
        for extent in value:
            if type(extent) is not int or extent <= 0:
                break
        else:
            if math.prod(value) * itemsize <= MAX_SIZE:
                return value
    given = _integers(value, "shape", "dimension of a shape")
    if min(given, default=0) < 0 or math.prod(filter(None, given)) * itemsize > MAX_SIZE:
        raise InvalidArgumentError(
            f"shape {_listed(given)} must not be negative, nor cover over 2**63 - 1 bytes"
        )
    return tuple(given)


def strides(value: Any, ndim: int) -> tuple[int, ...]:
    given = _integers(value, "strides", "stride")
    if len(given) != ndim or any(abs(stride) > MAX_SIZE for stride in given):
        raise InvalidArgumentError(
            f"strides {_listed(given)} must be {ndim} numbers of bytes, each within 2**63 - 1"
        )
    return tuple(given)


def _integers(value: Any, name: str, each: str) -> list[int]:
    if isinstance(value, str | bytes):
        raise TypeError(f"{name} must be an integer or a sequence of integers, not {type(value).__name__}")
    scalar = not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0
    if not scalar and len(value) > _MAX_DIMENSIONS:
        raise InvalidArgumentError(f"a shape has at most {_MAX_DIMENSIONS} dimensions, not {len(value)}")
    return [integer(number, f"each {each}") for number in ([value] if scalar else value)]


def _listed(numbers: list[int]) -> str:
    return f"({', '.join(map(shown, numbers))})"


def shown(value: object) -> str:
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, int) and value.bit_length() > 128:
        return f"a number of {value.bit_length()} bits"
    return str(value)[:80]
