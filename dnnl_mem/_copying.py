"""The rules of `copy` and `fill`: which operands go together, and what a fill's value means.

Everything here raises before anything moves.
"""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from dnnl_mem import _checks, _dtypes
from dnnl_mem._core import Core
from dnnl_mem._dtypes import DType
from dnnl_mem.drivers.base import Direction, Kind
from dnnl_mem.errors import InvalidArgumentError, UnsupportedError
from dnnl_mem.runtime.queue import Queue
from dnnl_mem.transfer import host
from dnnl_mem.transfer.host import Array
from dnnl_mem.transfer.mover import copy_through_host
from dnnl_mem.transfer.region import Region


class Side(NamedTuple):
    """One side of a copy between storages or views, and the queue that works on it."""

    core: Core
    queue: Queue
    region: Region
    typed: bool


def upload(core: Core, queue: Queue, dst: Region, typed: bool, data: object) -> None:
    core.check_access(dst, True, "copy into")
    if _is_clean_match(data, dst, typed):
        core.mover.upload_packed(queue, dst, data)  # type: ignore[arg-type]
        return
    array, array_typed = host.as_array(data, "src")
    require_match(dst, array, typed and array_typed)
    if not typed:
        dst = dst.retyped(_dtypes.native(array.dtype), array.shape)
    elif not array_typed:
        array = _reinterpret(array, dst.dtype, dst.shape)
    core.mover.upload(queue, dst, array)


def download(core: Core, queue: Queue, data: object, src: Region, typed: bool) -> None:
    core.check_access(src, False, "copy from")
    if _is_clean_match(data, src, typed) and data.flags.writeable:  # type: ignore[attr-defined]
        core.mover.download_packed(queue, data, src)  # type: ignore[arg-type]
        return
    array, array_typed = writable_array(data)
    require_match(array, src, typed and array_typed)
    if not typed:
        src = src.retyped(_dtypes.native(array.dtype), array.shape)
    elif not array_typed:
        target = _reinterpret(array, src.dtype, src.shape)
        core.mover.download(queue, target, src)
        if not array.flags.c_contiguous:
            array[...] = _reinterpret(target, array.dtype, array.shape)
        return
    core.mover.download(queue, array, src)


def between_arrays(dst: object, src: object) -> None:
    (target, dst_typed), (source, src_typed) = writable_array(dst), host.as_array(src, "src")
    require_match(target, source, dst_typed and src_typed)
    clean = source.astype(_dtypes.native(source.dtype), copy=False)
    target[...] = _reinterpret(clean, _dtypes.native(target.dtype), target.shape)


def between_regions(caller: Core, dst: Side, src: Side) -> None:
    to, source = dst.region, src.region
    dst.core.check_access(to, True, "copy into")
    src.core.check_access(source, False, "copy from")
    require_match(to, source, dst.typed and src.typed)
    if to.footprint().overlaps(source.footprint()):
        raise InvalidArgumentError(
            f"the source at {source.address:#x} and the destination at {to.address:#x} overlap; "
            "copy through another storage"
        )
    if not dst.typed:
        to = to.retyped(source.dtype, source.shape)
    elif not src.typed:
        source = source.retyped(to.dtype, to.shape)
    if not to.nbytes:
        return
    same_order = to.dtype == source.dtype
    if same_order and dst.core is src.core:
        caller.mover.copy(dst.queue, to, source)
    elif not (same_order and _copy_between_peers(caller, dst, src)):
        copy_through_host(dst.core.mover, dst.queue, to, src.core.mover, src.queue, source)


def _copy_between_peers(caller: Core, dst: Side, src: Side) -> bool:
    near, far = (dst, src) if dst.core is caller else (src, dst)
    plain = all(side.region.dense and side.region.lease.origin.kind is Kind.DEVICE for side in (dst, src))
    if not (plain and caller.driver.can_reach(far.core.driver)):
        return False
    for side in (far, near):
        side.core.mover.wait_for_users(side.region.lease, side.queue, side is far)
    arguments = (dst.region.address, src.region.address, dst.region.nbytes, Direction.DEVICE_TO_DEVICE)
    try:
        near.queue.submit((near.region.lease,), caller.driver.copy, *arguments)
        near.queue.wait()
    except BaseException:
        near.queue.keep(far.region.lease)
        raise
    return True


def _is_clean_match(data: Any, region: Region, typed: bool) -> bool:
    """Whether this is the common case: an array whose bytes can travel to or from staging as they are."""
    if type(data) is not np.ndarray or data.nbytes != region.nbytes or not data.flags.c_contiguous:
        return False
    dtype = data.dtype
    if typed:
        fits = dtype is region.dtype and data.shape == region.shape
    else:
        fits = dtype.isbuiltin == 1 and not dtype.hasobject
    return fits and region.dense and region.nbytes > 0 and not region.lease.origin.maps_directly


def writable_array(data: object) -> tuple[Array, bool]:
    array, typed = host.as_array(data, "dst")
    if not array.flags.writeable:
        raise InvalidArgumentError(
            f"cannot copy into a read-only {type(data).__name__}; give a writable array"
        )
    return array, typed


def require_match(dst: Region | Array, src: Region | Array, typed: bool) -> None:
    if typed:
        _dtypes.require_same(dst.dtype, src.dtype)
        if dst.shape != src.shape:
            raise InvalidArgumentError(
                f"cannot copy shape {src.shape} into shape {dst.shape}; reshape or slice one side"
            )
    elif dst.nbytes != src.nbytes:
        raise InvalidArgumentError(
            f"cannot copy {src.nbytes} bytes into {dst.nbytes}; the sizes must be equal, so take a "
            "sub_storage or a slice"
        )


def _reinterpret(array: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The array's bytes, in C order, as another type; a copy unless it is contiguous."""
    packed = np.ascontiguousarray(array)
    return host.array_at(host.address_of(packed), dtype, shape, owner=packed)


def storage_pattern(value: object, nbytes: int) -> bytes:
    if isinstance(value, np.generic):
        _dtypes.checked(value.dtype)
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
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    numeric = dtype.kind in "biufc" or _dtypes.name_of(dtype) in _dtypes.NARROW_FLOATS
    if isinstance(value, str | bytes) if numeric else isinstance(value, list | np.ndarray):
        raise TypeError(
            f"a {_dtypes.name_of(dtype)} view is filled with one such value, not {type(value).__name__}"
        )
    if numeric and not isinstance(value, numbers.Number | np.generic):
        raise TypeError(f"a view is filled with one number, not {type(value).__name__}")
    if numeric and dtype.kind != "c" and np.iscomplexobj(value):
        raise InvalidArgumentError(f"{value} is complex and the view is {_dtypes.name_of(dtype)}")
    if _dtypes.is_stand_in(dtype):
        return _stand_in_pattern(float(value), _dtypes.name_of(dtype))
    try:
        with np.errstate(over="raise", invalid="raise"):
            item = np.array(
                value.item() if numeric and isinstance(value, np.generic) and value.dtype != dtype else value,
                dtype,
            )
        exact = dtype.kind not in "biu" or item.item() == value
    except (ArithmeticError, ValueError):
        exact = False
    if not exact:
        raise InvalidArgumentError(
            f"{_checks.shown(value)} cannot be held by {_dtypes.name_of(dtype)}; convert it first"
        )
    return item.tobytes()


def _stand_in_pattern(value: float, name: str) -> bytes:
    if name == "bfloat16":
        bits = int(np.float32(value).view(np.uint32))
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.uint16(0x7FC0 if np.isnan(value) else nearest_even).tobytes()
    if value == 0 and name != "float8_e8m0fnu":
        return b"\0"
    raise UnsupportedError(f"converting a number to {name} needs ml_dtypes; install it, or fill view.storage")
