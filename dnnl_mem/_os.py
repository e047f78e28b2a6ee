"""The operating system's calls that Python does not offer, and what a forked child must put right."""

from __future__ import annotations

import ctypes
import logging  # noqa: F401 (see the last lines)
import os
import threading
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_void_p
from typing import Any, Protocol

from dnnl_mem import _require_linux
from dnnl_mem._interrupts import WeakList

_require_linux()

# A function that takes no address or size as an integer needs no prototype, and is called through these.
libc = ctypes.CDLL(None, use_errno=True)
libc_keeping_gil = ctypes.PyDLL(None)
"""For calls that are so short that giving up the GIL would cost more than they do."""


def _bind(library: ctypes.CDLL, name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


_MMAP = ("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
mmap, mmap_keeping_gil = _bind(libc, *_MMAP), _bind(libc_keeping_gil, *_MMAP)
madvise = _bind(libc, "madvise", c_int, c_void_p, c_size_t, c_int)
msync = _bind(libc, "msync", c_int, c_void_p, c_size_t, c_int)
fallocate = _bind(libc, "fallocate", c_int, c_int, c_int, c_int64, c_int64)
sync_file_range = _bind(libc, "sync_file_range", c_int, c_int, c_int64, c_int64, c_uint)
preadv = _bind(libc, "preadv", c_ssize_t, c_int, c_void_p, c_int, c_int64)
munmap = _bind(libc_keeping_gil, "munmap", c_int, c_void_p, c_size_t)
mincore = _bind(libc_keeping_gil, "mincore", c_int, c_void_p, c_size_t, c_void_p)
calloc = _bind(libc_keeping_gil, "calloc", c_void_p, c_size_t, c_size_t)
free = _bind(libc_keeping_gil, "free", None, c_void_p)
# ctypes converts an integer fastest to `c_void_p`, so the size is declared as one too.
move_keeping_gil = _bind(libc_keeping_gil, "memmove", None, c_void_p, c_void_p, c_void_p)


class Inherited(Protocol):
    def _after_fork(self) -> None: ...


_locks: WeakList[Any] = WeakList()
_objects: WeakList[Inherited] = WeakList()
_handlers: list[Callable[[], object]] = []

watch_forks = _objects.add
"""Have a forked child call the object's `_after_fork`, for as long as the object lives."""
after_fork = _handlers.append
"""Have a forked child call a function, after the `_after_fork` of every object."""
import_lock = threading.RLock()
"""Held around every import on demand. A child that was forked during one would wait for it for ever."""


def new_lock() -> threading.RLock:
    """A re-entrant lock that a forked child finds free, unless the thread that forked holds it."""
    _locks.add(lock := threading.RLock())
    return lock


def _in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    for each in _objects:
        each._after_fork()
    for handler in _handlers:
        handler()


# Before a fork `logging` takes a lock that an import may need. It registered first, so it does that after us.
os.register_at_fork(
    before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release
)
os.register_at_fork(after_in_child=_in_child)
