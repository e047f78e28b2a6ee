"""DLPack's capsules and C structures.

Invariants:

- A dying tensor never runs a ctypes callback, which would crash the interpreter while an exception is in
  flight or after it has shut down. So NumPy makes our capsules, with its own deleter, and we relabel them.
- NumPy never reads the memory under such a capsule, and the array that it is made from never escapes.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from dnnl_mem import _dtypes
from dnnl_mem._dtypes import DType
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.interop.handover import Export
from dnnl_mem.transfer import host
from dnnl_mem.transfer.region import Shape, packed_strides

Device = tuple[int, int]
"""A DLPack device type, and an index among devices of that type."""

CPU, CUDA, CUDA_HOST, CUDA_MANAGED, ONEAPI = 1, 2, 3, 13, 14
HOST: Device = (CPU, 0)
VERSION = (1, 1)

_READ_ONLY, _COPIED = 1, 2
_MAX_DIMENSIONS = 64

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
_NAMES = {(_KIND_CODES[dtype.kind], 8 * dtype.itemsize): dtype.name for dtype in _PLAIN} | {
    (code, 8 * _dtypes.NARROW_FLOATS[name]): name for name, code in _NARROW_CODES.items()
}
_BITS = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16)}


class ExchangeError(InvalidArgumentError, BufferError):
    """The data cannot be exchanged as asked. DLPack's users catch the one base, ours the other."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Legacy(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, since the attributes of `pythonapi` are shared with every other library.
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_is_valid = _python_function("PyCapsule_IsValid", c_int, c_char_p)
_pointer_of = _python_function("PyCapsule_GetPointer", c_void_p, c_char_p)
_rename = _python_function("PyCapsule_SetName", c_int, c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


def is_plain(dtype: DType) -> bool:
    """Whether `dtype` is one of NumPy's own numbers, which every protocol can name."""
    return dtype.type in _PLAIN_TYPES and dtype.isnative and not _dtypes.is_stand_in(dtype)


def type_code(dtype: DType) -> int | None:
    """The code to label `dtype` with, or `None` if NumPy's label is right. Raises if DLPack has none."""
    if is_plain(dtype):
        return None
    code = _NARROW_CODES.get(_dtypes.name_of(dtype) if _dtypes.is_stand_in(dtype) else dtype.type.__name__)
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
    shape: Shape,
    strides: Shape | None,
    device: Device,
    *,
    versioned: bool,
    read_only: bool,
    copied: bool,
) -> object:
    """A capsule that keeps `export` alive. `strides` are in bytes, and `None` for packed elements."""
    code = type_code(dtype)
    carried = dtype if code is None else _BITS[dtype.itemsize]
    export.__array_interface__ = host.interface(address, carried, shape, strides, read_only)
    if versioned:
        capsule = np.asarray(export).__dlpack__(max_version=VERSION)
        managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
        if copied:
            managed.flags |= _COPIED
        tensor = managed.tensor
    else:
        capsule = np.asarray(export).__dlpack__()
        tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    if code is not None:
        tensor.code = code
    if 0 in shape:
        tensor.data = 0
    if shape and not tensor.strides:
        # Older NumPy leaves them out, and that crashes dpnp.
        tensor.strides = explicit = (c_int64 * len(shape))(*packed_strides(shape, 1))
        export.owner = (export.owner, explicit)
    return capsule


class Received:
    """A producer's tensor, taken out of its capsule. It goes back to the producer when this object dies."""

    __slots__ = ("_deleter", "_pointer", "address", "device", "dtype", "read_only", "shape", "strides")

    def __init__(self, capsule: object) -> None:
        # A capsule that we refuse stays unused, so that its own destructor releases the tensor.
        self._deleter = None
        managed: _Versioned | _Legacy
        if _is_valid(capsule, b"dltensor_versioned"):
            pointer, used = _pointer_of(capsule, b"dltensor_versioned"), b"used_dltensor_versioned"
            managed = _Versioned.from_address(pointer)
            if managed.major != VERSION[0]:
                raise ExchangeError(
                    f"the producer gave DLPack {managed.major}.{managed.minor} when asked for {VERSION[0]}.x"
                )
            self.read_only = bool(managed.flags & _READ_ONLY)
        elif _is_valid(capsule, b"dltensor"):
            pointer, used = _pointer_of(capsule, b"dltensor"), b"used_dltensor"
            managed = _Legacy.from_address(pointer)
            self.read_only = False
        else:
            raise ExchangeError(f"__dlpack__ must return an unused DLPack capsule, not {capsule!r:.80}")
        self._describe(managed.tensor)
        _rename(capsule, used)
        self._pointer, self._deleter = pointer, managed.deleter

    def _describe(self, tensor: _Tensor) -> None:
        name, ndim = _NAMES.get((tensor.code, tensor.bits)), tensor.ndim
        if name is None or tensor.lanes != 1:
            raise ExchangeError(
                f"DLPack type code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes has no "
                "dtype here; view the tensor as uint8 first"
            )
        if not 0 <= ndim <= _MAX_DIMENSIONS or (ndim and not tensor.shape):
            raise ExchangeError(f"the tensor has no valid shape: ndim is {ndim}, at most {_MAX_DIMENSIONS}")
        self.address: int = tensor.data + tensor.byte_offset
        self.device: Device = (tensor.device_type, tensor.device_id)
        self.dtype = _dtypes.resolve(name)
        self.shape: Shape = tuple(tensor.shape[:ndim])
        if ndim and min(self.shape) < 0:
            raise ExchangeError(f"the tensor's shape {self.shape} has a negative extent")
        strides, itemsize = tensor.strides, self.dtype.itemsize
        self.strides = tuple([stride * itemsize for stride in strides[:ndim]]) if strides else None

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._deleter and not finalizing():
            _Deleter(self._deleter)(self._pointer)
