"""Converting the value of a fill to the bytes that are repeated."""

from __future__ import annotations

import datetime
import math
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

from dnnl_mem import _checks
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.dtypes import DType

_ITEM_TYPES: dict[str, Any] = {"S": bytes | str, "U": str, "V": tuple | bytes | numbers.Number}


def storage_pattern(value: object, nbytes: int) -> bytes:
    if isinstance(value, np.generic):
        dtypes.checked(value.dtype)
        pattern = value.tobytes()
    elif isinstance(value, bytes | bytearray | memoryview):
        pattern = bytes(value)
    elif isinstance(value, int):
        if not 0 <= value <= 255:
            raise InvalidArgumentError(
                f"a storage is filled with a byte from 0 to 255, not {_checks.shown(value)}; for a wider "
                "value pass a NumPy scalar, or fill a view"
            )
        pattern = bytes([value])
    else:
        raise TypeError(
            f"a storage is filled with an int, bytes or a NumPy scalar such as np.float32(1), "
            f"not {type(value).__name__}"
        )
    if not pattern or nbytes % len(pattern):
        raise InvalidArgumentError(
            f"a pattern of {len(pattern)} bytes does not divide the storage's {nbytes}"
        )
    return pattern


def view_pattern(value: Any, dtype: DType) -> bytes:
    """The bytes of `value` in `dtype`. Floats round; a value that the type cannot hold is refused."""
    if dtype.isbuiltin == 1 and (type(value) is int or type(value) is float):
        return _remembered(value, not value and math.copysign(1, value), dtype)
    return _converted(value, dtype)


@lru_cache(256, typed=True)
def _remembered(value: float, sign_of_zero: float, dtype: DType) -> bytes:
    """The sign is part of the cache's key, because 0.0 equals -0.0."""
    return _converted(value, dtype)


def _converted(value: Any, dtype: DType) -> bytes:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if _is_numeric(dtype):
        accepted = isinstance(value, numbers.Number | np.generic) and not isinstance(value, str | bytes)
    else:
        accepted = isinstance(value, np.generic | _ITEM_TYPES.get(dtype.kind, object))
    if not accepted:
        name = dtypes.name_of(dtype)
        raise TypeError(f"a view of {name} is filled with one such value, not {type(value).__name__}")
    item = np.zeros((), dtype)
    try:
        with np.errstate(over="raise", invalid="raise"):
            item[()] = _exact(value, dtype)
    except (ArithmeticError, TypeError, ValueError):
        name = dtypes.name_of(dtype) if dtype.names is None else str(dtype)
        raise InvalidArgumentError(
            f"{_checks.shown(value)} cannot be held by {name}; convert it first"
        ) from None
    return item.tobytes()


def _is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtypes.name_of(dtype) in dtypes.NARROW_FLOATS


def _exact(value: Any, dtype: DType, ndim: int = 0) -> Any:
    """The value with each scalar converted to its field's type, ready for NumPy to broadcast and lay out.

    NumPy's own conversion would truncate and wrap silently. This raises `ValueError` if a scalar would change
    by more than rounding. `ndim` is how many levels of sequences the value may have.
    """
    if dtype.subdtype is not None:
        return _exact(value, dtype.base, ndim + dtype.ndim)
    if ndim and isinstance(value, np.ndarray):
        value = list(value) if value.ndim else value[()]
    if ndim and isinstance(value, list if dtype.names else list | tuple):
        return [_exact(each, dtype, ndim - 1) for each in value]
    if dtype.names is not None:
        is_record = isinstance(value, tuple) or (isinstance(value, np.void) and value.dtype.names is not None)
        values = value if is_record else [value] * len(dtype.names)
        return tuple(_exact(each, dtype[name]) for each, name in zip(values, dtype.names, strict=True))
    convert = _number if _is_numeric(dtype) else _time if dtype.kind in "Mm" else _text
    if np.ndim(value) or (item := convert(value, dtype)) is None:
        raise ValueError("the value would change")
    return item


def _number(value: Any, dtype: DType) -> Any:
    if isinstance(value, str | bytes | np.datetime64 | np.timedelta64):
        return None
    if isinstance(value, np.generic):
        if value.dtype == dtype and not dtypes.is_stand_in(dtype):
            return value
        value = value.item()
    if dtype.kind != "c" and np.iscomplexobj(value):
        return None
    if dtypes.is_stand_in(dtype):
        return _stand_in(float(value), dtypes.name_of(dtype))
    item = np.array(value, dtype)
    if dtype.kind in "biu":
        return item if item.item() == value else None
    # The narrow floats overflow without an error, and some of them have no infinity.
    exact = complex(value)
    kept = np.isfinite(item) or (
        np.isnan(item) if np.isnan(exact) else np.isinf(item) and np.isinf(exact) and value == exact
    )
    return item if kept else None


def _time(value: Any, dtype: DType) -> Any:
    if isinstance(value, np.inexact):
        return None
    item = np.array(value, dtype)
    if type(value) is int or (isinstance(value, np.integer) and not isinstance(value, np.timedelta64)):
        return item if item.astype(np.int64) == value else None
    # Convert it back to the value's own unit, and compare.
    given = np.array(value, dtype.kind + "8")
    kept = np.isnat(given) or item.astype(given.dtype) == given
    if isinstance(value, datetime.timedelta):
        kept = kept and given.item() == value
    if kept and isinstance(value, str | bytes) and dtype.kind == "M" and not np.isnat(given):
        # A string with many decimals overflows its own unit as it is parsed, so compare the years too.
        kept = item.astype("M8[Y]") == np.array(value, "M8[Y]")
    return item if kept else None


def _text(value: Any, dtype: DType) -> Any:
    item = np.array(value, dtype)
    if dtype.kind == "V":
        return item if memoryview(value).nbytes <= dtype.itemsize else None
    return item if item == np.array(value, dtype.kind) else None


def _stand_in(value: float, name: str) -> int | None:
    """The bits of a narrow float, for when `ml_dtypes` is not installed."""
    if name == "bfloat16":
        bits = int(np.float32(value).view(np.uint32))
        nearest_even = 0x7FC0 if np.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        overflowed = np.isfinite(value) and nearest_even & 0x7FFF == 0x7F80
        return None if overflowed else nearest_even
    if value == 0 and name != "float8_e8m0fnu":
        return 0
    raise UnsupportedError(f"converting a number to {name} needs ml_dtypes; install it, or fill view.storage")
