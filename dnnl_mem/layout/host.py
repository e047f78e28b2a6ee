"""Host memory as NumPy sees it: arrays over addresses, and the addresses of arrays."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dnnl_mem import _os
from dnnl_mem.errors import InvalidArgumentError
from dnnl_mem.layout import dtypes
from dnnl_mem.layout.dtypes import DType

Array = NDArray[Any]
"""A NumPy array of any dtype."""


class Buffer(Protocol):
    """An object with the buffer protocol. This is `collections.abc.Buffer`, which Python 3.11 lacks."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


HostData = Array | np.generic | Buffer
"""A NumPy array or scalar, or a buffer."""
Indices = slice | Sequence[int] | Sequence[Sequence[int]] | Array | int
"""Row numbers, as NumPy takes them for the first axis."""

# A buffer of numbers wider than a byte says what it holds. Any other is just bytes.
_NUMBER_FORMAT = re.compile(r"[@=<>!]?(?:[hHiIlLqQefd]|Z[fd])")
_HEADER_BYTES = object.__basicsize__
_QUICK_BYTES = 64 << 10

_SPACE = (ctypes.c_char * (1 << 62)).from_address(0)
MEMORY = memoryview(_SPACE).cast("B")
"""The whole address space, indexed by address. Never slice it; see `bytes_at`."""
WORDS = MEMORY.cast("Q")
"""The same in 8-byte words, indexed by an eighth of the address."""
# NumPy would take a buffer at the null address for none, and allocate.
_FROM_ONE = type(_SPACE).from_address(1)


class Carrier:
    """The base of an array over memory that NumPy does not own. Slices keep it, and so `owner`, alive."""

    __slots__ = ("__array_interface__", "owner")

    __array_interface__: dict[str, Any]
    owner: object


def interface(
    address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, read_only: bool
) -> dict[str, Any]:
    # A void `typestr` makes NumPy take the type from `descr`, which can carry any dtype whole. And NumPy
    # ignores a null address, which only an empty array has.
    return {
        "version": 3,
        "data": (address or 64, read_only),
        "shape": shape,
        "strides": strides,
        "typestr": "|V1",
        "descr": dtype,
    }


def array_at(
    address: int,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None = None,
    owner: object = None,
    read_only: bool = False,
) -> Array:
    carrier = Carrier()
    carrier.owner = owner
    carrier.__array_interface__ = interface(address, dtype, shape, strides, read_only)
    return np.asarray(carrier)


def elements_at(address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """`array_at` in half the time, for an array that keeps nothing alive."""
    return np.ndarray(shape, dtype, _FROM_ONE, address - 1, strides)  # type: ignore[arg-type]


def bytes_at(address: int, nbytes: int) -> memoryview:
    # Python with no GIL miscounts the slices that threads take of one memoryview, and then releases it.
    return memoryview(_SPACE).cast("B")[address : address + nbytes]


def address_of(array: Array) -> int:
    # The data pointer follows the object header, as NumPy's C ABI fixes; `array.ctypes` takes 1.5 µs.
    return WORDS[(id(array) + _HEADER_BYTES) >> 3]


def move(dst: int, src: int, nbytes: int) -> None:
    # Giving up the GIL costs more than a short copy.
    (_os.move_keeping_gil if nbytes <= _QUICK_BYTES else ctypes.memmove)(dst, src, nbytes)


def as_array(data: object, name: str) -> tuple[Array, bool]:
    """Host data as an array over the same memory, and whether its dtype and shape are meant as a type."""
    if type(data) is np.ndarray and data.dtype.isbuiltin == 1 and not data.dtype.hasobject and data.itemsize:
        return data, True
    if isinstance(data, np.ndarray | np.generic):
        if type(data) is not np.ndarray and _is_masked(data):
            raise InvalidArgumentError(f"{name} has masked elements, which memory cannot hold; use filled()")
        array, typed = np.asarray(data), True
        if array.dtype.metadata and dtypes.packing_of(array.dtype):
            array = array.view(_packed_or_plain(array))
        if isinstance(data, np.generic):
            array.setflags(write=False)
    else:
        try:
            view = memoryview(data)  # type: ignore[arg-type]
        except TypeError:
            raise _not_host_data(data, name) from None
        typed = _NUMBER_FORMAT.fullmatch(view.format) is not None
        plain = view.c_contiguous and not typed and "O" not in view.format
        array = np.frombuffer(view, np.uint8) if plain else np.asarray(view)
    dtypes.checked(array.dtype)
    return array, typed


def converted(data: Any) -> Array:
    """Anything that NumPy can make an array of, and a torch tensor of a narrow float."""
    try:
        if (name := dtypes.torch_name(getattr(data, "dtype", None))) in dtypes.NARROW_FLOATS:
            bits = getattr(sys.modules["torch"], f"int{8 * dtypes.NARROW_FLOATS[name]}")
            data = np.asarray(data.view(bits)).view(dtypes.resolve(name))
        array: Array = np.asanyarray(data)
        return array
    except (TypeError, RuntimeError) as error:
        if not hasattr(data, "__dlpack__"):
            raise
        raise TypeError(
            f"NumPy cannot read this {type(data).__name__} ({error}); take it with engine.from_dlpack(), "
            "and copy that view"
        ) from None


def _not_host_data(data: object, name: str) -> TypeError:
    advice = "; take a framework's tensor with engine.from_dlpack()" if hasattr(data, "__dlpack__") else ""
    return TypeError(f"{name} must be a NumPy array or a buffer, not {type(data).__name__}{advice}")


def keeping_packing(array: Array) -> Array:
    """A new array of ours, with a base by which `as_array` can tell it from NumPy's results if need be."""
    if array.dtype.metadata and dtypes.packing_of(array.dtype):
        return array_at(address_of(array), array.dtype, array.shape, owner=array)
    return array


def _packed_or_plain(array: Array) -> DType:
    """NumPy hands a dtype's metadata on to any slice and to what it computes, such as unpacked elements."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not hasattr(whole.base, "__array_interface__"):
        return np.dtype(np.uint8)
    return dtypes.of_part(array.dtype, address_of(array) - address_of(whole), array.shape, array.strides)


def _is_masked(array: object) -> bool:
    # Looking at `np.ma` would import it.
    return "numpy.ma" in sys.modules and bool(np.ma.is_masked(array))


def contiguous(buffer: object, action: str) -> Array:
    """A buffer as an array, provided that its bytes are one unbroken range."""
    array = as_array(buffer, "the buffer")[0]
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise InvalidArgumentError(
            f"cannot {action} a buffer that is not contiguous (strides {array.strides}); "
            f"{action} its base, or upload() it"
        )
    return array


def holder_of(buffer: Any) -> object:
    """What keeps a buffer's bytes in place. Unlike an array, it hides nothing from the collector."""
    return buffer if isinstance(buffer, np.ndarray | np.generic) else memoryview(buffer)


def is_write_protected(array: Array) -> bool:
    """Whether the memory itself may be read-only, and not merely this view of it."""
    source: Any = array
    while isinstance(source, np.ndarray | memoryview):
        if isinstance(source, np.ndarray) and (source.flags.writeable or source.flags.owndata):
            return False
        source = source.base if isinstance(source, np.ndarray) else source.obj
    try:
        return memoryview(source).readonly
    except TypeError:
        return True
