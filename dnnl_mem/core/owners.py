"""Borrowing from a PyTorch storage, which can move its bytes while we hold it.

It does so in `share_memory_`, in `resize_` and when it is sent to a worker, and frees the old bytes whoever
refers to the tensor. Each use of ours first checks whether that has happened. Invariants:

- On the host, the right to free the bytes is ours for as long as any loan of them lives. So arrays over them
  stay valid. The last loan gives the right back, or frees the bytes if the storage has left them.
- On a device torch has to keep that right, or it would ignore the user's `record_stream`. Its allocator is
  told to put off reusing the bytes until our work has ended.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from dnnl_mem import _os
from dnnl_mem.drivers import registry
from dnnl_mem.drivers.base import Kind
from dnnl_mem.layout.host import WORDS
from dnnl_mem.runtime.lease import Lease, Movable
from dnnl_mem.runtime.queue import Queue

_VIEWS = (np.ndarray, memoryview)
_DEVICE = Kind.DEVICE
# A `c10::StorageImpl` has a data pointer in its first words, then a deleter, then the deleter's argument.
_FIRST_WORDS = 5
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_NOTE_TIME = ctypes.cast(_os.libc.time, ctypes.c_void_p).value or 0

# Per device, a stream that follows our work on torch's memory. It is never destroyed, as torch may use it.
_followers: dict[Hashable, int] = {}
# Keyed by the index in `WORDS` of a storage's data pointer, and by that pointer's value.
_allocations: dict[tuple[int, int], _Allocation] = {}
_lock = _os.new_lock()


def storage_of(owner: object) -> Any:
    """The torch storage that `owner` is, or lies over; else `None`."""
    while isinstance(owner, _VIEWS):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    method = getattr(owner, "untyped_storage", None) or getattr(owner, "untyped", None)
    return None if method is None else method()


def hold(owner: object, address: int, nbytes: int, kind: Kind) -> Movable | None:
    """If these bytes are in a torch storage of `owner`, a hold on that storage."""
    if (storage := storage_of(owner)) is None:
        return owner.origin.movable if isinstance(owner, Lease) else None
    start, size = storage.data_ptr(), storage.nbytes()
    if not start <= address <= start + size - nbytes:
        return None
    on_host = kind is not _DEVICE and _is_torchs(storage) and storage.device.index is None
    return (_HostHold if on_host else _Hold)(storage, start, size, address + nbytes - start)


class _Hold:
    __slots__ = ("_needed", "_record", "_start", "_storage", "nbytes")

    on_host = False

    def __init__(self, storage: Any, start: int, nbytes: int, needed: int) -> None:
        self._storage, self._start, self.nbytes, self._needed = storage, start, nbytes, needed
        self._record: tuple[int, Callable[[], object]] | None = None

    def in_place(self) -> bool:
        return bool(self._storage.data_ptr() == self._start and self._storage.nbytes() >= self._needed)

    def outlast(self, queue: Queue) -> None:
        if _is_torchs(self._storage) and not self._storage.resizable():
            # torch's allocator does not own these bytes, and may refuse to record a stream for them.
            return
        if (record := self._record or self._find_follower(queue)) is None:
            queue.wait()
        else:
            queue.precede(record[0], queue.context.driver)
            # We tell torch each time, because it may have freed the bytes and taken the same ones again.
            record[1]()

    def _find_follower(self, queue: Queue) -> tuple[int, Callable[[], object]] | None:
        """A native stream and a call that records it with torch's allocator, if torch can use our streams."""
        driver, storage = queue.context.driver, self._storage
        if not (_is_torchs(storage) and registry.shares_streams(driver)):
            return None
        identity, torch = driver.traits.identity, sys.modules["torch"]
        handle = _followers.get(identity) or _followers.setdefault(identity, driver.create_stream())
        stream = torch.get_device_module(storage.device).ExternalStream(handle, storage.device)
        self._record = handle, partial(_tensor_over(storage).record_stream, stream)
        return self._record


class _HostHold(_Hold):
    """While any such hold lives, the storage's deleter is replaced by one that frees nothing.

    torch's own `_swap_data_ptr_` is only in 2.13 and later. It would also make the storage fixed in size, and
    hide pinned memory from the allocator that guards its asynchronous copies.
    """

    __slots__ = ("_place",)

    on_host = True

    def __init__(self, storage: Any, start: int, nbytes: int, needed: int) -> None:
        super().__init__(storage, start, nbytes, needed)
        if storage.is_shared():
            # torch knows shared memory by its deleter, so that must stay. But `numpy` forbids a resize.
            _tensor_over(storage).numpy()
            return
        self._place = place = (storage._cdata >> 3) + _layout()[0]
        with _lock:
            # The collector may end the last other hold at any line.
            allocation = None
            while allocation is None or _allocations.get((place, start)) is not allocation:
                allocation = _allocations.setdefault((place, start), _Allocation())
                allocation.holds.add(id(self))
            if not allocation.deleter and WORDS[place] == start:
                allocation.take(place)

    def outlast(self, queue: Queue) -> None:
        """Nothing is needed: the queue keeps this hold alive, and the hold keeps the bytes."""

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing() or not (place := getattr(self, "_place", 0)):
            return
        with _lock:
            if (allocation := _allocations.get((place, self._start))) is None:
                return
            allocation.holds.discard(id(self))
            if not allocation.holds and _allocations.pop((place, self._start)).deleter:
                allocation.give_back(place, self._start)


class _Allocation:
    """The real deleter of a storage's bytes, which we have taken from it, and the ids of the holds on them.

    torch may pass its pointer to another storage, so it has let go only once it has called our deleter. We
    use C's `time` for that, which marks its argument. Some allocators, such as that of pinned memory, read
    the argument, so we cannot replace it. For them we take a changed pointer to mean that torch has let go.
    """

    __slots__ = ("argument", "deleter", "holds", "stand_in")

    def __init__(self) -> None:
        self.deleter = self.argument = 0
        self.holds: set[int] = set()

    def take(self, place: int) -> None:
        self.argument = argument = WORDS[place + 2]
        self.stand_in = (
            (_NOTE_TIME, _os.calloc(1, 8)) if argument == WORDS[place] else (_layout()[1], argument)
        )
        self.deleter, (WORDS[place + 1], WORDS[place + 2]) = WORDS[place + 1], self.stand_in

    def give_back(self, place: int, start: int) -> None:
        deleter, argument = self.stand_in
        is_noted = deleter == _NOTE_TIME
        if (WORDS[place], WORDS[place + 1], WORDS[place + 2]) == (start, deleter, argument):
            WORDS[place + 1], WORDS[place + 2] = self.deleter, self.argument
        elif WORDS[argument >> 3] if is_noted else WORDS[place] != start and argument:
            _Deleter(self.deleter)(self.argument)
        else:
            return
        if is_noted:
            _os.free(argument)


@functools.cache
def _layout() -> tuple[int, int]:
    """Which word of a storage is its data pointer, and the deleter of a storage that owns nothing."""
    torch, marker = sys.modules["torch"], id(_allocations)
    storage = torch._C._construct_storage_from_data_pointer(marker, torch.UntypedStorage().device, 1)
    words = [WORDS[(storage._cdata >> 3) + index] for index in range(_FIRST_WORDS + 1)]
    return words.index(marker), words[words.index(marker) + 1]


def _is_torchs(storage: object) -> bool:
    return type(storage).__module__ == "torch.storage"


def _tensor_over(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,))
