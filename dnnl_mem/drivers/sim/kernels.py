"""What a foreign kernel declares, and the arrays that it is given."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from dnnl_mem.drivers import host_memory
from dnnl_mem.drivers.sim.accesses import Access, access
from dnnl_mem.drivers.sim.memory import HOST_BITS, Area


@runtime_checkable
class Operand(Protocol):
    """A storage or a view."""

    @property
    def data_handle(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


def accesses_of(name: str, operands: Iterable[Operand], stream: int, empty: set[int]) -> list[Access]:
    """The accesses of a kernel's operands. An empty operand has none, and its address is added to `empty`."""
    if isinstance(operands, Operand) or not isinstance(operands, Iterable):
        raise TypeError(f"{name} must be a list of storages and views, not {type(operands).__name__}")
    found = []
    for each in operands:
        if not isinstance(each, Operand):
            raise TypeError(f"{name} must hold storages and views, not {type(each).__name__}")
        if each.nbytes:
            shape, strides = getattr(each, "shape", ()), getattr(each, "strides", ())
            found.append(access(stream, each.data_handle, each.nbytes // math.prod(shape), shape, strides))
        else:
            empty.add(each.data_handle)
    return found


def declared_end(address: int, declared: list[Access]) -> int:
    """The furthest end of the declared accesses that include an address, or 0 if none does."""
    return max((start + size for start, size, *_ in declared if start <= address < start + size), default=0)


def argument(area: Area, address: int, end: int) -> NDArray[np.uint8]:
    """The bytes from `address` up to `end`, or if that is 0, to the end of the memory there."""
    nbytes = min(end - address, area.reach(address)) if end else area.reach(address)
    array = host_memory.as_array(address & HOST_BITS, nbytes, area.backing)
    return _bounded(array) if end else array


def no_bytes() -> NDArray[np.uint8]:
    """The argument for an empty operand, whose address may be null."""
    return _bounded(np.empty(0, np.uint8))


def _bounded(array: NDArray[np.uint8]) -> NDArray[np.uint8]:
    bounded = array.view(_Bounded)
    bounded.whole = array
    return bounded


class _Bounded(np.ndarray[Any, Any]):
    """Declared memory, whose slices raise where NumPy would cut them short. So do those of its views."""

    whole: NDArray[np.uint8] | None

    def __array_finalize__(self, source: object) -> None:
        self.whole = source.whole if isinstance(source, _Bounded) else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # What is computed from it is an ordinary array or scalar.
        return array[()] if return_scalar else array

    def __getitem__(self, key: Any) -> Any:
        self._check(key)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check(key)
        super().__setitem__(key, value)

    def _check(self, key: object) -> None:
        parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
        axis = 0
        for number, part in enumerate(parts):
            if part is ...:
                axis = self.ndim - sum(map(_axes_taken, parts[number + 1 :]))
                continue
            if isinstance(part, slice) and 0 <= axis < self.ndim and self._overruns(part, self.shape[axis]):
                raise IndexError(
                    f"the kernel runs past the end of the memory that it declared: {part} on axis {axis}, "
                    f"which has size {self.shape[axis]}"
                )
            axis += _axes_taken(part)

    def _overruns(self, part: slice, extent: int) -> bool:
        """Whether a bound is past the end, so that the slice would pick other elements of a longer axis."""
        highest = max(part.start or 0, part.stop or 0)
        whole = self.whole
        if highest < extent or whole is None or (whole.size and not np.may_share_memory(self, whole)):
            return False
        start, stop, step = part.indices(extent)
        if step > 0 and part.stop is not None and part.stop > extent:
            start, stop = max(start, part.start or 0), part.stop
        elif step < 0 and part.start is not None:
            start = max(start, part.start)
        picked = range(start, stop, step)
        return bool(picked) and max(picked[0], picked[-1]) >= extent


def _axes_taken(part: Any) -> int:
    if isinstance(part, slice) or part is ...:
        return 1
    index = np.asarray(part)
    return index.ndim if index.dtype == bool else 1
