"""DLPack's capsules and C structures.

Invariants:

- A dying tensor never runs a ctypes callback, which would crash the interpreter while an exception is in
  flight or after it has shut down. So NumPy makes our capsules, with its own deleter, and we relabel them.
- NumPy never reads the memory under such a capsule, and the array that it is made from never escapes.
"""

from __future__ import annotations

import ctypes
import datetime
import functools
import math
import sys
from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p, py_object
from struct import Struct
from typing import TYPE_CHECKING, Any

import numpy as np

from dnnl_mem.drivers.dialect import Device
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.exchange.handover import Export
from dnnl_mem.layout import dtypes, host
from dnnl_mem.layout.dtypes import DType
from dnnl_mem.layout.geometry import Shape, packed_strides, reach
from dnnl_mem.layout.host import MEMORY

if TYPE_CHECKING:
    from typing_extensions import CapsuleType as CapsuleType
else:
    # Python names this type only from 3.13.
    CapsuleType = type(datetime.datetime_CAPI)

VERSION = (1, 1)

Layout = tuple[DType, Shape, Shape | None, int, int]
"""A dtype, a shape, strides in bytes (`None` if packed), the lowest byte's offset, and the bytes spanned."""
Description = tuple[Device, int, Layout]
"""A tensor's device, the address of its element 0, and its layout."""

_READ_ONLY, _COPIED = 1, 2

# The structures of dlpack.h. Each is read in one call, which is quicker than a ctypes field at a time.
_TENSOR = Struct("PiiiBBHPPQ")
"""data, device type, device id, ndim, type code, bits, lanes, shape, strides, byte offset"""
TENSOR_BYTES = _TENSOR.size
_HEADER = Struct("IIPPQ")
"""Before a versioned tensor: major, minor, context, deleter, flags"""
_LEGACY_TRAILER = Struct("PP")
"""After a legacy tensor: context, deleter"""
_MAX_AXES = 64
_AXES = [Struct(f"{ndim}q") for ndim in range(_MAX_AXES + 1)]

_NARROW_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_PLAIN = [np.dtype(char) for char in "?bBhHiIqQlLefdFD"]
_PLAIN_TYPES = {dtype.type for dtype in _PLAIN}
# These are compared by identity, because a stand-in for a narrow float equals its integer type.
_PLAIN_IDS = set(map(id, _PLAIN))
_NAMES = {(_KIND_CODES[dtype.kind], 8 * dtype.itemsize): dtype.name for dtype in _PLAIN} | {
    (code, 8 * dtypes.NARROW_FLOATS[name]): name for name, code in _NARROW_CODES.items()
}
_BITS: dict[int, DType] = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16)}


class ExchangeError(InvalidArgumentError, BufferError):
    """The data cannot be exchanged as asked. DLPack's users catch the one base, ours the other."""


def _python_function(name: str, result: Any) -> Any:
    # A prototype of our own, since the attributes of `pythonapi` are shared with every other library.
    # Each takes a `py_object` and a name. Declaring those would only slow the call.
    return ctypes.PYFUNCTYPE(result)((name, ctypes.pythonapi))


_is_valid = _python_function("PyCapsule_IsValid", c_int)
_pointer_of = _python_function("PyCapsule_GetPointer", c_void_p)
_rename = _python_function("PyCapsule_SetName", c_int)
_deleter_at = functools.lru_cache(64)(ctypes.PYFUNCTYPE(None, c_void_p))


def pointer_in(capsule: object, name: bytes) -> int:
    """The pointer in a capsule of that name, or 0 for any other object."""
    held = py_object(capsule)
    return int(_pointer_of(held, name)) if _is_valid(held, name) else 0


def is_plain(dtype: DType) -> bool:
    """Whether `dtype` is one of NumPy's own numbers, which every protocol can name."""
    return dtype.type in _PLAIN_TYPES and dtype.isnative and not dtypes.is_stand_in(dtype)


def type_code(dtype: DType) -> int | None:
    """The code to label `dtype` with, or `None` if NumPy's label is right. Raises if DLPack has none."""
    if id(dtype) in _PLAIN_IDS or is_plain(dtype):
        return None
    code = _NARROW_CODES.get(dtypes.name_of(dtype) if dtypes.is_stand_in(dtype) else dtype.type.__name__)
    if code is None or not dtype.isnative:
        raise ExchangeError(
            f"DLPack has no type for {dtype}; it takes booleans and numbers in native byte order, "
            "so convert the data or view its storage as one of those"
        )
    return code


def pack(
    export: Export,
    address: int,
    dtype: DType,
    code: int | None,
    shape: Shape,
    strides: Shape | None,
    device: Device,
    versioned: bool,
    read_only: bool,
    copied: bool,
) -> CapsuleType:
    """A capsule that keeps `export` alive. `code` is `type_code`'s; `strides` are bytes, `None` if packed."""
    carried = dtype if code is None else _BITS[dtype.itemsize]
    export.__array_interface__ = host.interface(address, carried, shape, strides, read_only)
    if versioned:
        capsule = np.asarray(export).__dlpack__(max_version=VERSION)
        header = _pointer_of(py_object(capsule), b"dltensor_versioned")
        if copied:
            *fields, flags = _HEADER.unpack_from(MEMORY, header)
            _HEADER.pack_into(MEMORY, header, *fields, flags | _COPIED)
        tensor = header + _HEADER.size
    else:
        capsule = np.asarray(export).__dlpack__()
        tensor = _pointer_of(py_object(capsule), b"dltensor")
    _, _, _, ndim, label, bits, lanes, extents, steps, _ = _TENSOR.unpack_from(MEMORY, tensor)
    if ndim and (strides is not None or not steps):
        # Older NumPy leaves out those of packed elements. That crashes dpnp, and loses a memory format.
        counts = packed_strides(shape, 1) if strides is None else [step // dtype.itemsize for step in strides]
        explicit = (c_int64 * ndim)(*counts)
        export.owner, steps = (export.owner, explicit), ctypes.addressof(explicit)
    family, index = device
    _TENSOR.pack_into(
        MEMORY, tensor, address, family, index, ndim, code or label, bits, lanes, extents, steps, 0
    )
    return capsule


def describe(memory: Any, offset: int) -> Description:
    """Read the `DLTensor` at `offset` in a buffer."""
    data, family, index, ndim, code, bits, lanes, shape, strides, skip = _TENSOR.unpack_from(memory, offset)
    if not 0 <= ndim <= _MAX_AXES or (ndim and not shape):
        raise ExchangeError(f"the tensor has no valid shape: ndim is {ndim}, at most {_MAX_AXES}")
    axes = _AXES[ndim]
    steps = axes.unpack_from(MEMORY, strides) if strides else None
    return (family, index), data + skip, _layout(code, bits, lanes, axes.unpack_from(MEMORY, shape), steps)


@functools.lru_cache(1024)
def _layout(code: int, bits: int, lanes: int, shape: Shape, steps: Shape | None) -> Layout:
    if (code, bits) not in _NAMES or lanes != 1:
        raise ExchangeError(
            f"DLPack type code {code} with {bits} bits and {lanes} lanes has no dtype here; "
            "view the tensor as uint8 first"
        )
    if shape and min(shape) < 0:
        raise ExchangeError(f"the tensor's shape {shape} has a negative extent")
    dtype = dtypes.resolve(_NAMES[code, bits])
    itemsize = dtype.itemsize
    if steps is None or steps == packed_strides(shape, 1):
        return dtype, shape, None, 0, math.prod(shape) * itemsize
    strides = tuple(map(itemsize.__mul__, steps))
    low, high = (0, 0) if 0 in shape else reach(shape, strides, itemsize)
    return dtype, shape, strides, low, high - low


class Received:
    """A producer's tensor, taken out of its capsule. It goes back to the producer when this object dies."""

    __slots__ = ("_deleter", "_pointer", "described", "read_only")

    def __init__(self, capsule: object) -> None:
        # A capsule that we refuse stays unused, so that its own destructor releases the tensor.
        held = py_object(capsule)
        try:
            pointer, used = _pointer_of(held, b"dltensor_versioned"), b"used_dltensor_versioned"
        except ValueError:
            if not _is_valid(held, b"dltensor"):
                raise ExchangeError(
                    f"__dlpack__ must return an unused DLPack capsule, not {capsule!r:.80}"
                ) from None
            pointer, used = _pointer_of(held, b"dltensor"), b"used_dltensor"
            tensor, flags = pointer, 0
            _, deleter = _LEGACY_TRAILER.unpack_from(MEMORY, pointer + _TENSOR.size)
        else:
            tensor = pointer + _HEADER.size
            major, minor, _, deleter, flags = _HEADER.unpack_from(MEMORY, pointer)
            if major != VERSION[0]:
                raise ExchangeError(f"the producer gave DLPack {major}.{minor} when asked for {VERSION[0]}.x")
        self.read_only = flags & _READ_ONLY != 0
        self.described = describe(MEMORY, tensor)
        release = _deleter_at(deleter) if deleter else None
        _rename(held, used)
        self._pointer, self._deleter = pointer, release

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An error or Ctrl-C may have ended `__init__` before it took the tensor.
        if (deleter := getattr(self, "_deleter", None)) and not finalizing():
            deleter(self._pointer)
