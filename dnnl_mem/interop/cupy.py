"""CuPy: allocating its arrays from our pool."""

from __future__ import annotations

import functools
from collections.abc import Callable

import cupy

import dnnl_mem as dm
from dnnl_mem.interop._requirements import cuda_index

__all__ = ["allocator"]

# cudaMalloc guarantees this alignment, and CUDA's libraries rely on it.
_ALIGNMENT = 256
_PER_THREAD_STREAM = 2
# Borrowing a stream keeps it alive, so only this many stay borrowed.
_STREAMS_KEPT = 32


def allocator(engine: dm.Engine, *, pool: dm.Pool | None = None) -> Callable[[int], cupy.cuda.MemoryPointer]:
    """An allocator for `cupy.cuda.set_allocator` or `using_allocator`, on `pool`, by default the engine's.

    Each array owns a storage, allocated on CuPy's current stream. It blocks only when `Engine.allocate`
    would. Running out raises an error that is both our `OutOfMemoryError` and CuPy's.
    """
    index = cuda_index(engine, pool, "a CuPy allocator")
    borrowed: dict[int, dm.Stream] = {}

    def borrow(current: cupy.cuda.Stream) -> dm.Stream:
        if len(borrowed) >= _STREAMS_KEPT:
            borrowed.clear()
        stream = engine.service_stream
        if stream.native != current.ptr:
            stream = dm.Stream.from_native(engine, current.ptr, owner=current)
        return borrowed.setdefault(current.ptr, stream)

    def allocate_on(current: cupy.cuda.Stream, nbytes: int) -> dm.MemoryStorage:
        # CuPy cannot keep an external stream alive, and the per-thread one has no fixed identity.
        if current.ptr == _PER_THREAD_STREAM or isinstance(current, cupy.cuda.ExternalStream):
            storage = engine.allocate(nbytes, alignment=_ALIGNMENT, pool=pool)
            storage.__dlpack__(stream=current.ptr or None)
            return storage
        stream = borrowed.get(current.ptr) or borrow(current)
        return engine.allocate(nbytes, alignment=_ALIGNMENT, stream=stream, pool=pool)

    def allocate(nbytes: int) -> cupy.cuda.MemoryPointer:
        if (device := cupy.cuda.runtime.getDevice()) != index:
            raise dm.InvalidArgumentError(
                f"this allocator is for cuda:{index}, but CuPy's current device is {device}; "
                "use an allocator on an engine of that device"
            )
        try:
            storage = allocate_on(cupy.cuda.get_current_stream(), nbytes)
        except dm.OutOfMemoryError as error:
            raise _out_of_memory(str(error), vars(error)) from None
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(storage.data_handle, nbytes, storage, index), 0
        )

    return allocate


def _out_of_memory(message: str, figures: dict[str, int]) -> dm.OutOfMemoryError:
    """An error that is ours and CuPy's at once, since CuPy's fallbacks catch only their own."""
    error = _error_class()(message)
    error.__dict__.update(figures)
    return error


@functools.cache
def _error_class() -> type[dm.OutOfMemoryError]:
    # Made on first use, so that tools which mock CuPy can import this module.
    class OutOfMemoryError(dm.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
        # CuPy's constructor would write a message of its own.
        __init__ = MemoryError.__init__

        def __reduce__(self) -> tuple[object, ...]:
            return _out_of_memory, (str(self), vars(self))

    both: type[dm.OutOfMemoryError] = OutOfMemoryError
    both.__qualname__ = both.__name__
    return both
