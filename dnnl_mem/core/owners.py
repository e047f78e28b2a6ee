"""Borrowing from a PyTorch storage, which can move its bytes while we hold it.

It does so in `share_memory_`, in `resize_` and when it is sent to a worker, and frees the old bytes whoever
refers to the tensor. Each use of ours looks first whether that has happened. Invariants:

- On the host, the right to free the bytes is ours for as long as any loan of them lives. So arrays over them
  stay valid. The storage refers to whatever has that right, so it never loses bytes that it still uses.
- On a device torch has to keep that right, or it would ignore the user's `record_stream`. Its allocator is
  told to put off reusing the bytes until our work has ended.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from dnnl_mem.drivers import registry
from dnnl_mem.layout.host import WORDS
from dnnl_mem.runtime import fork
from dnnl_mem.runtime.lease import Lease, Movable
from dnnl_mem.runtime.queue import Queue

_VIEWS = (np.ndarray, memoryview)
_ATTRIBUTE = "_dnnl_mem_allocation"
# A `c10::StorageImpl` has a data pointer in its first words, then a deleter, then the deleter's argument.
_FIRST_WORDS = 5

# By device, a stream that follows our work on torch's memory. torch may use it at any time, so it never ends.
_followers: dict[Hashable, int] = {}


class _Lock:
    def __init__(self) -> None:
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()


_lending = _Lock()


def storage_of(owner: object) -> Any:
    """The torch storage that `owner` is, or lies over; else `None`."""
    while isinstance(owner, _VIEWS):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    method = getattr(owner, "untyped_storage", None) or getattr(owner, "untyped", None)
    return None if method is None else method()


def hold(owner: object, address: int, nbytes: int) -> Movable | None:
    """If these bytes are in a torch storage of `owner`, a hold on that storage."""
    if (storage := storage_of(owner)) is None:
        return owner.origin.movable if isinstance(owner, Lease) else None
    start, size = storage.data_ptr(), storage.nbytes()
    if not start <= address <= start + size - nbytes:
        return None
    on_host = type(storage).__module__ == "torch.storage" and storage.device.index is None
    return (_HostHold if on_host else _Hold)(storage, start, size, address + nbytes - start)


class _Hold:
    __slots__ = ("_needed", "_record", "_start", "_storage", "nbytes")

    def __init__(self, storage: Any, start: int, nbytes: int, needed: int) -> None:
        self._storage, self._start, self.nbytes, self._needed = storage, start, nbytes, needed
        self._record: tuple[int, Callable[[], object]] | None = None

    def in_place(self) -> bool:
        return bool(self._storage.data_ptr() == self._start and self._storage.nbytes() >= self._needed)

    def outlast(self, queue: Queue) -> None:
        if (record := self._record or self._find_follower(queue)) is None:
            queue.wait()
        else:
            queue.precede(record[0], queue.context.driver)
            # Each time, because torch may have freed the bytes and taken the same ones again.
            record[1]()

    def _find_follower(self, queue: Queue) -> tuple[int, Callable[[], object]] | None:
        """A native stream, and what tells torch's allocator of it; `None` if torch takes no such stream."""
        driver, storage = queue.context.driver, self._storage
        if type(storage).__module__ != "torch.storage" or not registry.shares_streams(driver):
            return None
        identity, torch = driver.traits.identity, sys.modules["torch"]
        handle = _followers.get(identity) or _followers.setdefault(identity, driver.create_stream())
        stream = torch.get_device_module(storage.device).ExternalStream(handle, storage.device)
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,))
        self._record = handle, partial(tensor.record_stream, stream)
        return self._record


class _HostHold(_Hold):
    __slots__ = ("_allocation",)

    def __init__(self, storage: Any, start: int, nbytes: int, needed: int) -> None:
        super().__init__(storage, start, nbytes, needed)
        if storage.is_shared():
            # torch knows shared memory by its deleter. Only a resize moves it, and `numpy` forbids those.
            torch = sys.modules["torch"]
            torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,)).numpy()
            return
        with _lending.lock:
            allocation = vars(storage).get(_ATTRIBUTE)
            if allocation is None or not allocation.join(storage, id(self)):
                vars(storage)[_ATTRIBUTE] = allocation = _Allocation(storage)
                allocation.join(storage, id(self))
            self._allocation = allocation

    def outlast(self, queue: Queue) -> None:
        """The queue keeps this hold, and so the bytes."""

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and (allocation := getattr(self, "_allocation", None)) is not None:
            with _lending.lock:
                allocation.leave(self._storage, id(self))


class _Allocation:
    """A second storage over the same bytes, which has the first one's deleter while there are holds.

    torch's own `_swap_data_ptr_` is only in 2.13 and later. It would also make the storage fixed in size, and
    hide pinned memory from the allocator that guards its asynchronous copies.
    """

    __slots__ = ("_holds", "_idle", "_index", "_start", "_twin")

    def __init__(self, storage: Any) -> None:
        self._holds: set[int] = set()
        self._start = start = storage.data_ptr()
        make = sys.modules["torch"]._C._construct_storage_from_data_pointer
        self._twin = make(start, storage.device, storage.nbytes())
        first = self._twin._cdata >> 3
        self._index = WORDS[first : first + _FIRST_WORDS].tolist().index(start)
        self._idle = WORDS[first + self._index + 1]

    def join(self, storage: Any, hold: int) -> bool:
        """Add a hold, unless the storage has moved to other bytes."""
        self._holds.add(hold)
        theirs, ours = self._words(storage)
        if WORDS[theirs] != self._start or vars(storage).get(_ATTRIBUTE) is not self:
            self._holds.discard(hold)
            return False
        if WORDS[ours + 1] == self._idle:
            _write({ours + 1: WORDS[theirs + 1], ours + 2: WORDS[theirs + 2], theirs + 1: self._idle})
        return True

    def leave(self, storage: Any, hold: int) -> None:
        self._holds.discard(hold)
        if not self._holds and vars(storage).get(_ATTRIBUTE) is self:
            theirs, ours = self._words(storage)
            if (WORDS[theirs], WORDS[theirs + 1]) == (self._start, self._idle):
                _write({theirs + 1: WORDS[ours + 1], ours + 1: self._idle})
            del vars(storage)[_ATTRIBUTE]

    def _words(self, storage: Any) -> tuple[int, int]:
        return (storage._cdata >> 3) + self._index, (self._twin._cdata >> 3) + self._index


def _write(words: dict[int, int]) -> None:
    """All in one built-in call, which Ctrl-C cannot part."""
    list(map(partial(operator.setitem, WORDS), words, words.values()))
