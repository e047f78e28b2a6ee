"""Element types: NumPy's own, and the narrow floats that it lacks.

Without `ml_dtypes`, a narrow float is an unsigned dtype that carries its real name as metadata.
Floats narrower than a byte stay packed, in a `uint8` that is plain bytes for every purpose but a save.
"""

from __future__ import annotations

import importlib
import math
import re
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from dnnl_mem import _os
from dnnl_mem.errors import InvalidArgumentError


class TorchDType(Protocol):
    """A `torch.dtype`, described without importing torch."""

    @property
    def is_floating_point(self) -> bool:
        """One of its attributes, by which a type checker knows it."""


DType = np.dtype[Any]
"""A NumPy dtype."""
DTypeLike = npt.DTypeLike | TorchDType
"""A NumPy dtype or what NumPy takes for one, a name such as `"bfloat16"`, or a `torch.dtype`."""

NARROW_FLOATS = {
    "bfloat16": 2,
    "float8_e3m4": 1,
    "float8_e4m3": 1,
    "float8_e4m3b11fnuz": 1,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}
_PACKED = re.compile(r"u?int[124]|float[46]_\w+")
_METADATA_KEY = "dnnl_mem"
_PACKING_KEY = "dnnl_mem.packing"
_CACHE_LIMIT = 256

# Keyed by names and scalar types only: dtypes that differ in metadata compare equal.
_resolved: dict[object, DType] = {}


class Packing(NamedTuple):
    """The type, narrower than a byte, whose elements are packed in a `uint8` array."""

    code: str
    """The name that safetensors gives the type."""
    bits: int
    shape: tuple[int, ...] | None
    """The shape in elements, if rows share bytes and the bytes therefore have one axis."""

    def dtype(self) -> DType:
        # A plain tuple, so that a pickled array needs none of our modules.
        return np.dtype(np.uint8, metadata={_PACKING_KEY: tuple(self)})

    def is_whole(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Whether these bytes, `offset` bytes after the start of some element, cut no element apart."""
        group = math.lcm(self.bits, 8) // 8
        if group == 1 or 0 in shape:
            return True
        steps = [stride for extent, stride in zip(shape[:-1], strides[:-1], strict=True) if extent > 1]
        return strides[-1:] == (1,) and math.gcd(offset, shape[-1], *steps) % group == 0


def packing_of(dtype: DType) -> Packing | None:
    fields = None if dtype.metadata is None else dtype.metadata.get(_PACKING_KEY)
    return None if fields is None else Packing(*fields)


def of_part(dtype: DType, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> DType:
    """The dtype of a part that starts `offset` bytes into a tensor.

    A part that cuts packed elements apart is plain bytes, since a copy of it would no longer show the cut.
    """
    packing = packing_of(dtype)
    return np.dtype(np.uint8) if packing and not packing.is_whole(offset, shape, strides) else dtype


def resolve(spec: Any) -> DType:
    """The dtype that `spec` means, if memory can hold it."""
    if type(spec) is type or type(spec) is str:
        dtype = _resolved.get(spec)
        if dtype is None:
            dtype = checked(_from_name(spec) if type(spec) is str else np.dtype(spec))
            if len(_resolved) < _CACHE_LIMIT:
                _resolved[spec] = dtype
        return dtype
    if spec is None:
        raise TypeError("dtype must be a NumPy dtype or a name such as 'float32', not None")
    if (name := torch_name(spec)) is not None:
        return resolve(name)
    return checked(np.dtype(spec))


def torch_name(spec: object) -> str | None:
    """The name of a torch dtype, such as `"bfloat16"`; `None` for anything else."""
    is_torchs = type(spec).__name__ == "dtype" and type(spec).__module__ == "torch"
    return str(spec).removeprefix("torch.") if is_torchs else None


def checked(dtype: DType) -> DType:
    if dtype.isbuiltin == 1 and dtype.kind in "fiubc":
        return dtype
    if dtype.hasobject:
        raise InvalidArgumentError(f"dtype {dtype} holds Python objects, which cannot live in device memory")
    if dtype.itemsize == 0 or dtype.subdtype is not None:
        raise InvalidArgumentError(f"dtype {dtype} is not one item of a fixed size; use a shape instead")
    _refuse_packed(dtype.name)
    return dtype


def name_of(dtype: DType) -> str:
    """The type's name, such as `"bfloat16"` even where unsigned bits stand in for it."""
    metadata: dict[str, str] = dict(dtype.metadata or {})
    return metadata.get(_METADATA_KEY, dtype.name)


def is_stand_in(dtype: DType) -> bool:
    return dtype.metadata is not None and _METADATA_KEY in dtype.metadata


def native(dtype: DType) -> DType:
    # `isnative` does not look into a field that is an array.
    if dtype.isnative and dtype.names is None:
        return dtype
    swapped = dtype.newbyteorder("=")
    return dtype if swapped == dtype else swapped


def has_holes(dtype: DType) -> bool:
    """Whether a record has bytes outside its fields. In an array, those may belong to other data."""
    if dtype.names is None:
        return dtype.subdtype is not None and has_holes(dtype.base)
    fields = [dtype[name] for name in dtype.names]
    return sum(field.itemsize for field in fields) < dtype.itemsize or any(map(has_holes, fields))


def require_same(dst: DType, src: DType) -> None:
    """Raise unless the two are equal, byte order aside. Bare unsigned bits match any that carry a name."""
    differ = dst.metadata and src.metadata and len({_carried(dst), _carried(src)} - {None}) > 1
    if differ or (dst != src and native(dst) != native(src)):
        raise InvalidArgumentError(
            f"cannot copy {_shown(src)} into {_shown(dst)}: a copy never casts; convert the values first, "
            "with an array's astype() or in a framework"
        )


def _carried(dtype: DType) -> str | None:
    if packing := packing_of(dtype):
        return packing.code
    return name_of(dtype) if is_stand_in(dtype) else None


def _shown(dtype: DType) -> str:
    return _carried(dtype) or str(dtype)


def _from_name(name: str) -> DType:
    _refuse_packed(name)
    if name not in NARROW_FLOATS:
        try:
            return np.dtype(name)
        except (TypeError, ValueError, SyntaxError):
            raise InvalidArgumentError(
                f"unknown dtype {name[:80]!r}; use a NumPy name or one of {', '.join(NARROW_FLOATS)}"
            ) from None
    try:
        with _os.import_lock:
            real: DType = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        return np.dtype(f"u{NARROW_FLOATS[name]}", metadata={_METADATA_KEY: name})
    return real


def _refuse_packed(name: str) -> None:
    if _PACKED.fullmatch(name):
        raise InvalidArgumentError(f"{name} is narrower than a byte; pack it and move it as uint8")
