"""A torch MemPool whose segments are ours.

Invariants:

- No Python runs under the lock of torch's allocator. Calls such as `memory_allocated` wait for that lock
  with the GIL held, so a callback that wanted the GIL would deadlock. torch has a setting that lets go of
  the lock around an allocation, and none for a free. So the free callback is a C function that does nothing,
  and we learn from torch's snapshot which segments it has dropped.
- Whatever torch may call is immortal, and so keeps the segments alive, even as the interpreter exits.
- torch's own destructor never runs: it aborts the process while any MemPool is in use or any graph is being
  captured. A dropped MemPool is ended by `_collect` instead.
"""

from __future__ import annotations

import collections
import ctypes
import gc
import logging
import sys
import threading
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p

import torch

import dnnl_mem as dm
from dnnl_mem.drivers.cuda.context import relaxed
from dnnl_mem.interop._callback import address_callback, make_immortal
from dnnl_mem.interop._contents import unsaved_addresses
from dnnl_mem.interop._packing import ALIGNMENT
from dnnl_mem.interop._requirements import cuda_index, require_torch

# Tools that mock torch have every class, but no version.
if not hasattr(torch.cuda, "MemPool"):
    require_torch("2.5", "dnnl_mem.interop.torch")

_RELEASE_LOCK = "release_lock_on_cudamalloc:True"
_FULL_COLLECTION = 2

# The free callback. Any C function will do that ignores its arguments, has no effect and needs no GIL.
_DO_NOTHING = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, c_void_p).value

# The MemPools that were dropped while torch still had some of their segments.
_ending: collections.deque[_MemPool] = collections.deque()


def mem_pool(engine: dm.Engine, *, pool: dm.Pool | None = None) -> torch.cuda.MemPool:
    """A `torch.cuda.MemPool` whose segments come from `pool`, by default the engine's. The caller owns it.

    Use it with `torch.cuda.use_mem_pool`. While it lives, torch keeps every segment. Dropping it empties
    torch's cache, which blocks, and returns the idle segments; each of the others returns at the first full
    garbage collection after its last tensor or graph has gone. This call turns on torch's setting
    `release_lock_on_cudamalloc`, and raises `UnsupportedError` without CUDA, torch 2.10 or later, and its
    native allocator.

    The segments sleep with `pool`, which first waits for the whole device. Until it wakes, torch must neither
    use their tensors nor allocate from this MemPool. `sleep(keep=False)` still saves what any torch module
    holds there and its `state_dict()` lacks.
    """
    index = cuda_index(engine, pool, "a torch MemPool")
    if not torch.version.cuda:
        raise dm.UnsupportedError(f"torch {torch.__version__} was built without CUDA, so it has no MemPool")
    require_torch("2.10", "mem_pool", "_accelerator_setAllocatorSettings")
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise dm.UnsupportedError(f"torch's {backend} allocator has no MemPool; use its native one")
    torch.cuda.init()
    _release_lock_while_allocating()
    with torch.cuda.device(index):
        return _MemPool(_Supplier(engine, pool, index))


def _release_lock_while_allocating() -> None:
    # torch resets several settings whenever a new string leaves them out, so the last string is repeated.
    settings = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"].strip(", ")
    if not settings.endswith(_RELEASE_LOCK):
        torch._C._accelerator_setAllocatorSettings(f"{settings},{_RELEASE_LOCK}".lstrip(","))


class _Supplier:
    """The segments of one MemPool, and the callback that adds to them."""

    def __init__(self, engine: dm.Engine, pool: dm.Pool | None, index: int) -> None:
        self.index = index
        self.id = (0, 0)
        self.segments: dict[int, dm.MemoryStorage] = {}
        self.source: tuple[dm.Engine, dm.Pool | None] | None = engine, pool
        # Each thread's latest segment, which may not show in torch's snapshot yet.
        self._latest: dict[int, int] = {}
        # The callback may outlive this module's globals.
        self._log = logging.getLogger("dnnl_mem")
        self._out_of_memory = dm.OutOfMemoryError

    def allocate(self, nbytes: int, device: int, stream: int | None) -> int | None:
        """The callback. It raises only if interrupted; null makes torch raise its own out-of-memory error."""
        try:
            self._latest.pop(threading.get_ident(), None)
            try:
                return self._add_segment(nbytes, device, stream)
            except self._out_of_memory:
                # Under `max_split_size_mb`, torch drops large idle segments before it asks again.
                if not self.prune():
                    raise
            return self._add_segment(nbytes, device, stream)
        # Log only text. A handler may keep the record, and an error's traceback holds our callers' tensors.
        except self._out_of_memory as error:
            self._log.info("%s", str(error))
        except Exception as error:
            self._log.error("could not allocate %d bytes for torch: %s", nbytes, repr(error))
        return None

    def prune(self) -> bool:
        """Let go of the segments that torch has dropped, and say whether there were any."""
        dropped = set(self.segments)
        dropped -= set(self._latest.copy().values())
        dropped -= {segment["address"] for segment in torch.cuda.memory_snapshot(self.id)}
        for address in dropped:
            self.segments.pop(address, None)
        return bool(dropped)

    def close(self) -> None:
        """Let go of the engine, because torch will ask for no more segments."""
        self.source = None
        self._latest.clear()

    def _add_segment(self, nbytes: int, device: int, stream: int | None) -> int:
        if self.source is None or device != self.index:
            raise dm.InvalidArgumentError(f"this MemPool has ended, or is not for cuda:{device}")
        engine, pool = self.source
        captured = home = None
        if stream and torch.cuda.is_current_stream_capturing():
            # While this object lives, the engine knows of the capture and does not wait for the device.
            captured = dm.Stream.from_native(engine, stream)
            # We cannot wait for a captured stream, so allocate on another to get memory that is idle.
            home = dm.Stream(engine) if captured.native == engine.service_stream.native else None
        segment = engine.allocate(nbytes, alignment=ALIGNMENT, stream=home, pool=pool, tag="torch")
        # torch counts on what cudaMalloc and cudaFree do: the memory is idle, and a free waits for all work.
        segment.give_to_allocator()
        segment.keep_during_sleep(unsaved_addresses)
        self._latest[threading.get_ident()] = address = segment.data_handle
        self.segments[address] = segment
        return address


class _Id(tuple[int, int]):
    """A MemPool's id that keeps the pool alive, because a CUDA graph holds only the id."""

    owner: _MemPool


class _MemPool(torch.cuda.MemPool):  # type: ignore[misc]
    """A MemPool that gives its segments back once it has been dropped."""

    _supplier: _Supplier | None = None

    def __init__(self, supplier: _Supplier) -> None:
        allocate = address_callback(supplier.allocate, c_size_t, c_int, c_void_p)
        allocator = torch._C._cuda_customAllocator(allocate, _DO_NOTHING)
        make_immortal(allocator)
        super().__init__(allocator)
        supplier.id = super().id
        self._supplier = supplier

    @property
    def id(self) -> tuple[int, int]:
        result = _Id(super().id)
        result.owner = self
        return result

    # The functions are default arguments, because this may run after the module's globals are cleared.
    def __del__(
        self,
        make_immortal: Callable[[object], None] = make_immortal,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        make_immortal(self)
        if not is_finalizing():
            _ending.append(self)
            _collect()
            if _ending and _after_collection not in gc.callbacks:
                gc.callbacks.append(_after_collection)

    def _end(self) -> bool:
        """Take back the segments that nothing uses, and say whether that was all of them."""
        supplier = self._supplier
        if supplier is None:
            return True
        if supplier.source is not None:
            # A graph's replays use blocks that torch counts as free.
            if self.use_count() > 1:
                return False
            supplier.close()
            torch._C._cuda_releasePool(supplier.index, supplier.id)
        if any(not segment["allocated_size"] for segment in torch.cuda.memory_snapshot(supplier.id)):
            # Outside CUDA's relaxed capture mode, these frees would break a capture on another thread.
            relaxed(torch.cuda.empty_cache)
        supplier.prune()
        return not supplier.segments


def _collect() -> None:
    # A forked child must not touch CUDA, and emptying the cache would break a capture.
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return
    for _ in range(len(_ending)):
        # Whichever thread takes a pool from the queue has it to itself.
        try:
            pool = _ending.popleft()
        except IndexError:
            return
        ended = False
        try:
            ended = pool._end()
        finally:
            if not ended:
                _ending.append(pool)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """End dropped pools after a full collection, which an engine also runs when it is out of memory."""
    if _ending and phase == "stop" and info["generation"] == _FULL_COLLECTION and not sys.is_finalizing():
        _collect()
